// What waits for a person: held calls, and alerts to review.

import { ask, live } from "../api.js";
import { badge, card, clock, command, empty, failure, fill, h, runLink } from "../dom.js";
import { previews } from "../preview.js";

/** A click that lands sooner was meant for whatever was there before. */
const SETTLING_MS = 600;

/** Each item keeps its node, and so its note and its preview, while others come and go. */
function queue(name, key, draw, none) {
  const items = new Map();
  let changed = 0;
  const decide = (of, ...choices) => {
    const [note, said] = [h("input", { "data-key": `note-${of}` }), h("div")];
    const act = (verb) => {
      if (Date.now() - changed < SETTLING_MS)
        return fill(said, h("p.faint", "The list has just changed. Look again, and then decide."));
      return ask(verb, { of, note: note.value }).then(list.refresh, (error) =>
        fill(said, failure(error)),
      );
    };
    const button = ([label, verb, tone]) =>
      h(
        `button.${tone}`,
        { type: "button", "data-key": `${verb}-${of}`, onclick: () => act(verb) },
        label,
      );
    return [h("div.row", h("label", "Note, for the record", note), choices.map(button)), said];
  };
  const drawAll = (rows) => {
    // What is only added at the end moves nothing.
    if ([...items.keys()].some((id, place) => rows[place]?.[key] !== id)) changed = Date.now();
    const known = new Map(items);
    items.clear();
    for (const row of rows) items.set(row[key], known.get(row[key]) ?? draw(row, decide));
    return rows.length ? [...items.values()] : empty(none);
  };
  const list = live(() => ask(name), drawAll, 1000);
  return list;
}

function approval(it, decide) {
  return h(
    "article.item",
    h("div.spread", h("h3.mono", it.target), h("span.faint", "expires at ", clock(it.expires))),
    h(
      "p",
      runLink(it.run),
      ` in ${it.scope.replace(/\/[^/]*$/, "")}, launched by ${it.launched_by}. Held since ${it.reason}.`,
    ),
    it.repeats && h("p.notice.wait", `The same call was made already, under ${it.repeats}.`),
    it.args === null
      ? [h("p", "Its arguments are too large to show here."), command("approvals", "show", it.id)]
      : [h("pre", it.args_text), previews(it.args)],
    decide(it.id, ...(it.args === null ? [] : [["Approve", "approve", "primary"]]), [
      "Deny",
      "deny",
      "danger",
    ]),
  );
}

function alert(it, decide) {
  return h(
    "article.item",
    h("div.spread", h("h3", it.tripwire, " ", badge(it.state)), clock(it.time)),
    h("p", runLink(it.run), " ", it.reason),
    decide(it.index, ["Mark as reviewed", "review", "primary"]),
  );
}

export const queues = () => [
  card("Approvals", queue("approvals", "id", approval, "No call waits for approval.")),
  card("Alerts to review", queue("alerts", "index", alert, "No alert waits for review.")),
];
