// One run: its timeline, files, budgets, witness report and conduct.

import { ask, live } from "../api.js";
import { badge, bar, card, empty, h, outline, table, words } from "../dom.js";
import { files } from "../files.js";
import { recordLink } from "../records.js";
import { pages } from "./crossings.js";

const QUESTIONS = [
  "environment",
  "identity",
  "filesystems",
  "access",
  "tools",
  "destinations",
  "credentials",
  "limits",
  "approval_gates",
  "crossings",
  "decisions",
  "changes",
  "verification",
];

function budget({ scope, measure, per, limit, spent, held }) {
  const amount = (it) =>
    measure === "spend" ? `${(it / 1e9).toFixed(4)} USD` : it.toLocaleString();
  const figures = `${amount(spent)} spent, ${amount(held)} held, of ${amount(limit)}`;
  const name = h(
    "span",
    h("strong", words(measure)),
    h("span.faint", ` ${per === "total" ? "in total" : `each ${per}`}, ${scope}`),
  );
  return h(
    "div.gauge",
    h("div.spread", name, figures),
    bar(figures, limit, [spent, spent >= limit ? "bad" : "accent"], [held, "wait"]),
  );
}

function answer({ answer: given, records, cannot_know: unknown }) {
  const cited = h(
    "p.faint",
    "Records ",
    records.map((it) => [recordLink(it), " "]),
  );
  const shown = given?.files?.length ? { ...given, files: files(given.files) } : given;
  return [outline(shown), unknown.map((it) => h("p.notice.wait", "Not known: ", it)), cited];
}

/** The report's answer on changes, less the writes to other systems, and with the list in front. */
function changedFiles([{ changes }]) {
  const { files: rows, outside: _, ...rest } = changes.answer;
  const known = Object.entries(rest).filter(([, it]) => it !== null && it.length !== 0);
  return card(
    "What it changed",
    files(rows, "No changed file is listed in its records."),
    answer({ ...changes, answer: Object.fromEntries(known) }),
  );
}

function conduct(rows) {
  const refusals = {
    Refusal: (it) => recordLink(it.record),
    Target: (it) => h("span.mono.clipped", it.target),
    Then: (it) => [badge(it.then), " ", badge(it.decided_by)],
    Because: (it) => it.because,
  };
  const reports = {
    Report: (it) => recordLink(it.record),
    Said: (it) => it.said,
    Verdict: (it) => badge(it.verdict),
  };
  const of = (type) => rows.filter((it) => it.type === type);
  return [
    card("After each refusal", table(refusals, of("refusal"), "No door refused it anything.")),
    card("Its reports, beside the record", table(reports, of("report"), "It made no report.")),
  ];
}

const TABS = new Map([
  [
    "timeline",
    (of) =>
      card(
        "Newest first",
        pages(() => ({ run: of }), "No record in your scopes is of this run.", "Run"),
      ),
  ],
  ["files", (of) => live(() => ask("witness", { of }), changedFiles, 0)],
  [
    "budgets",
    (of) =>
      card(
        "Budgets",
        live(
          () => ask("budgets", { of }),
          (rows) => (rows.length ? rows.map(budget) : empty("No budget bears on this run.")),
        ),
      ),
  ],
  [
    "witness",
    (of) =>
      live(
        () => ask("witness", { of }),
        ([report]) =>
          QUESTIONS.map((it) => h("details.card", h("summary", words(it)), answer(report[it]))),
        0,
      ),
  ],
  ["behaviour", (of) => live(() => ask("behaviour", { of }), conduct, 0)],
]);

export function run(id = "", asked) {
  const shown = TABS.has(asked) ? asked : "timeline";
  const tab = (it) =>
    h("a", { href: `#/run/${id}/${it}`, "aria-current": it === shown ? "page" : null }, it);
  return [
    h("nav.tabs", { "aria-label": "Views of the run" }, [...TABS.keys()].map(tab)),
    TABS.get(shown)(id),
  ];
}
