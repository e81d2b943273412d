// The ledger as it grows, with search and filters.

import { ask, live } from "../api.js";
import { card, h } from "../dom.js";
import { records } from "../records.js";

const PAGE = 100;
const KINDS = [
  "egress",
  "tool",
  "ingress",
  "run",
  "files",
  "workspace",
  "approval",
  "alert",
  "release",
  "emergency_freeze",
  "outcome",
];

/** Records, newest first, a page at a time. `terms` gives the filters as they stand. */
export function pages(terms, none, ...without) {
  let before;
  const turn = (label, to) =>
    h("button", { type: "button", "data-key": label, onclick: () => node.restart(to) }, label);
  const load = async () => {
    const { search = "", ...filters } = terms();
    return {
      search: search.toLowerCase(),
      before,
      rows: await ask("log", { ...filters, before, latest: PAGE }),
    };
  };
  const draw = ({ search, rows }) => [
    records(
      rows.filter((it) => JSON.stringify(it).toLowerCase().includes(search)).reverse(),
      none,
      ...without,
    ),
    h(
      "div.row",
      before && turn("Back to live", undefined),
      rows.length === PAGE && rows[0].index > 0 && turn("Older", rows[0].index),
    ),
  ];
  const node = live(load, draw, 1500);
  node.restart = (to) => {
    before = to;
    node.refresh();
  };
  return node;
}

export function crossings() {
  const field = (label, name, placeholder) => h("label", label, h("input", { name, placeholder }));
  const choice = (label, name, all) =>
    h(
      "label",
      label,
      h(
        "select",
        { name },
        h("option", { value: "" }, "any"),
        all.map((it) => h("option", it)),
      ),
    );
  const form = h(
    "form.filters",
    { role: "search", onchange: () => list.restart(), onsubmit: (event) => event.preventDefault() },
    field("Search this page", "search", "any text"),
    choice("Kind", "kind", KINDS),
    choice("Decision", "decision", ["allow", "deny", "pending"]),
    field("Scope", "scope", "acme/payments"),
    field("Host or tool", "target", "api.example.com"),
    field("Since", "since", "2h"),
  );
  const list = pages(() => Object.fromEntries(new FormData(form)), "No record matches.");
  return [form, card("Newest first", list)];
}
