// An agent's HTML is shown only in a frame with an opaque origin, no script and no network.

import { post } from "./api.js";
import { failure, fill, h } from "./dom.js";

const strings = (value) =>
  typeof value === "string" ? [value] : Object.values(value ?? {}).flatMap(strings);

async function frame(html) {
  // A browser may connect ahead for these, whatever the frame's policy says.
  const quiet = html
    .replace(/<(?=link|meta|base|i?frame|object|embed)/gi, "<x-")
    .replace(/href\s*=/gi, "data-href=");
  const src = await (await post("preview", quiet)).text();
  return h("iframe.preview", { sandbox: "", src, title: "Preview of the agent's HTML" });
}

/** A button for each string in `value` that looks like a page. */
export function previews(value) {
  const offer = (html) => {
    const show = async () => fill(place, await frame(html).catch(failure));
    const place = h("div", h("button", { type: "button", onclick: show }, "Preview its HTML"));
    return place;
  };
  return strings(value)
    .filter((it) => /<\/[a-z][a-z0-9]*>/i.test(it))
    .slice(0, 4)
    .map(offer);
}
