// The files that a run changed, with their digests.

import { badge, count, empty, h, table } from "./dom.js";

const MAX_SHOWN = 200;
const SHORT_DIGEST = 12;

const digest = (it) =>
  typeof it === "string"
    ? h("span.mono", { title: it }, `${it.slice(0, SHORT_DIGEST)}…`)
    : h("span.faint", "none");

const COLUMNS = {
  Path: (it) => h("span.mono", it.path),
  Change: (it) => [badge(it.change), " ", it.held === true && badge("held back", "wait")],
  "SHA-256 before": (it) => digest(it.before),
  "SHA-256 after": (it) => digest(it.after),
};

export function files(rows, none) {
  const more = rows.length - MAX_SHOWN;
  return h(
    "div",
    table(COLUMNS, rows.slice(0, MAX_SHOWN), none),
    more > 0 && empty(`And ${count(more, "more file")}, which \`redoubt audit show\` lists.`),
  );
}

/** A few words for a list of records, from details that outlast an erasure. */
export function inBrief({ kind, detail }) {
  if (kind === "files") return `${detail.changed ?? 0} changed, ${detail.held ?? 0} held back`;
  if (kind === "workspace" && detail.action === "undo") return `undo: ${detail.changes} put back`;
  return null;
}
