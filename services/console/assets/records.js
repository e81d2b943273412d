// Records as a table, each of which opens with its approval and its outcome.

import { ask, live } from "./api.js";
import { badge, clock, h, outline, runLink, table, words } from "./dom.js";
import { files, inBrief } from "./files.js";
import { previews } from "./preview.js";

function part(title, { content, content_text: exact, detail, ...record }) {
  const known = Object.entries({ ...record, ...detail }).filter(([, it]) => it !== null);
  const head = [h("h3", title), outline(Object.fromEntries(known))];
  if (record.kind === "files" && Array.isArray(content?.files)) {
    const { files: rows, ...rest } = content;
    return [head, files(rows, "It lists no file."), outline(rest)];
  }
  const text = content !== null && [
    h("pre", exact ?? JSON.stringify(content, null, 2)),
    previews(content),
  ];
  return [head, text];
}

function open(index) {
  const draw = ([{ request, approval, outcome }]) => [
    part("Request", request),
    approval.map((it) => part("Approval", it)),
    outcome && part("Outcome", outcome),
  ];
  const close = h("button", { type: "button", onclick: () => dialog.close() }, "Close");
  const dialog = h(
    "dialog",
    { "aria-label": `Record ${index}`, onclose: () => dialog.remove() },
    h("div.spread", h("h2", `Record ${index}`), close),
    live(() => ask("record", { of: index }), draw, 0),
  );
  document.body.append(dialog);
  dialog.showModal();
}

export const recordLink = (index) =>
  h(
    "button.link.mono",
    { type: "button", "data-key": `record-${index}`, onclick: () => open(index) },
    `#${index}`,
  );

const why = (it) => (it.approved_by ? `approved by ${it.approved_by}` : (inBrief(it) ?? it.rule));

const COLUMNS = {
  Record: (it) => recordLink(it.index),
  Time: (it) => clock(it.time),
  Kind: (it) => words(it.kind),
  Run: (it) => runLink(it.run),
  Target: (it) => h("span.mono.clipped", it.target),
  Result: (it) => badge(it.decision ?? it.detail.result),
  Why: (it) => h("span.faint.clipped", why(it)),
};

export function records(rows, none, ...without) {
  const columns = Object.entries(COLUMNS).filter(([name]) => !without.includes(name));
  return table(Object.fromEntries(columns), rows, none);
}
