// Whether the record verifies, and what left on a day.

import { ask, live } from "../api.js";
import { badge, card, clock, command, count, empty, fill, h, table, words } from "../dom.js";

function verdict([it]) {
  if (!it.ok) {
    const what =
      it.fault === "tampered"
        ? `Tampered with, from record ${it.first_bad_index}`
        : "In a format that is too new";
    return h("div.notice.bad", { role: "alert" }, h("strong", what), h("p", it.reason));
  }
  const erased = it.erased > 0 && ` The content of ${it.erased} is erased, on the record.`;
  const when = h(
    "p",
    "Every hash and signature was checked on this machine at ",
    clock(new Date().toISOString()),
    ".",
    erased,
  );
  return [
    h("div.notice.good", h("strong", `${count(it.records, "record")}, all intact`), when),
    it.checkpoint && h("pre", it.checkpoint),
  ];
}

function verification() {
  const place = h("div");
  const check = () =>
    fill(
      place,
      live(() => ask("verify"), verdict, 0),
    );
  check();
  return card(
    "Verification",
    place,
    h("div.row", h("button", { type: "button", onclick: check }, "Verify again")),
    command("audit", "export", "-o", "ledger.jsonl"),
  );
}

function outbound() {
  const zone = Intl.DateTimeFormat().resolvedOptions().timeZone;
  const day = h("input", {
    type: "date",
    value: new Date().toLocaleDateString("sv"),
    onchange: () => list.refresh(),
  });
  const columns = {
    Destination: (it) => h("span.mono", it.destination),
    By: (it) => words(it.via),
    "Approved by": (it) => it.approved_by,
    Crossings: (it) => it.crossings.toLocaleString(),
    "Bytes sent": (it) => it.bytes_sent.toLocaleString(),
    Flags: (it) => it.flags.map((flag) => [badge(flag, "wait"), " "]),
  };
  const list = live(
    () => ask("outbound", { day: day.value, "time-zone": zone }),
    (rows) => table(columns, rows, "The doors let nothing out on that day."),
    0,
  );
  return card("What was sent outside", h("label", `Day, in ${zone}`, day), list);
}

export function ledger() {
  const state = (it) =>
    h(
      "p",
      badge(it.detail.state, it.detail.state === "agrees" ? "good" : "bad"),
      ` ${it.target}, at `,
      clock(it.time),
      ` ${it.detail.reason}`,
    );
  const latest = (rows) => [...new Map(rows.map((it) => [it.target, it])).values()].map(state);
  const witnesses = live(
    () => ask("log", { kind: "witness", latest: 50 }),
    (rows) =>
      rows.length
        ? latest(rows)
        : empty(
            "None is recorded in your scopes. Without one, a history that was signed anew can pass.",
          ),
    5000,
  );
  return [h("div.columns", verification(), card("Outside witnesses", witnesses)), outbound()];
}
