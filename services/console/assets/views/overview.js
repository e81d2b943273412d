// What is running, frozen, waiting and armed.

import { ask, live } from "../api.js";
import { badge, card, clock, command, count, empty, fill, h, runLink, table } from "../dom.js";
import { records } from "../records.js";

const UNKNOWN = ["wait", "Unknown"];

function tile(label, [tone, value], note, href) {
  return h(
    `${href ? "a" : "div"}.tile.${tone}`,
    { href },
    h("span", label),
    h("strong", value),
    h("span.faint", note),
  );
}

function tiles({ status: { stop, freezes, freezes_known: isKnown }, runs, approvals, alerts }) {
  const active = runs?.filter((it) => it.state === "running").length;
  const waiting = (approvals?.length ?? 0) + (alerts?.length ?? 0);
  const drill =
    stop.last_drill &&
    `Last drill ${stop.last_drill.passed ? "passed" : "FAILED"} in ${Math.round(stop.last_drill.ms)} ms`;
  const counted = (rows, noun) => (rows ? count(rows.length, noun) : `${noun}s unknown`);
  return h(
    "div.tiles",
    tile(
      "Running",
      runs ? ["plain", active] : UNKNOWN,
      runs ? `${runs.length - active} paused, held or starting` : "No runner answers",
    ),
    tile(
      "Frozen",
      isKnown ? [freezes.length ? "bad" : "plain", freezes.length] : UNKNOWN,
      freezes.map((it) => it.scope).join(", ") || (isKnown ? "No freeze stands" : "freeze is away"),
    ),
    tile(
      "Waiting for a person",
      approvals || alerts ? [waiting ? "wait" : "plain", waiting] : UNKNOWN,
      `${counted(approvals, "approval")}, ${counted(alerts, "alert")}`,
      "#/waiting",
    ),
    tile(
      "Emergency stop",
      stop.armed ? ["good", "Armed"] : ["bad", "Not armed"],
      stop.faults[0] ?? drill ?? "Never drilled",
    ),
  );
}

function standing(freeze) {
  const why = [
    " by ",
    freeze.by,
    " at ",
    clock(freeze.time),
    freeze.reason && `: ${freeze.reason}`,
  ];
  return h(
    "div.notice.bad",
    h("p", h("strong", `${freeze.scope} is frozen`), why),
    command("thaw", freeze.id),
  );
}

function draw(state) {
  const runs = {
    Run: (it) => runLink(it.run),
    Scope: (it) => it.scope.replace(/\/[^/]*$/, ""),
    State: (it) => badge(it.state),
    Command: (it) => h("span.mono.clipped", it.command.join(" ").replaceAll("\n", " ")),
    By: (it) => it.launched_by,
    Started: (it) => clock(it.started),
  };
  const service = (it) =>
    h(
      "li",
      badge(it.name, it.state === "running" ? "good" : "bad"),
      it.state !== "running" && ` ${it.state}`,
    );
  return [
    tiles(state),
    state.status.freezes.map(standing),
    h("ul.services", { "aria-label": "Services" }, state.status.services.map(service)),
    card(
      "Runs",
      state.runs
        ? table(runs, state.runs, "Nothing is running. `redoubt run -- COMMAND` starts something.")
        : empty("No runner answers."),
    ),
  ];
}

async function load() {
  const [[status], ...rest] = await Promise.all([
    ask("status"),
    ...["runs", "approvals", "alerts"].map((it) => ask(it).catch(() => null)),
  ]);
  const [runs, approvals, alerts] = rest;
  return { status, runs: runs?.filter((it) => it.state !== "ended"), approvals, alerts };
}

function freezer() {
  const place = h("div", command("emergency_freeze", "--all"));
  const oninput = (event) =>
    fill(place, command("emergency_freeze", event.target.value.trim() || "--all"));
  const note = h(
    "p.faint",
    "The console holds no emergency key. Run this in a terminal; it works with everything else down.",
  );
  return card(
    "To freeze",
    h("label", "Scope or run", h("input", { oninput, placeholder: "everything" })),
    place,
    note,
  );
}

export function overview() {
  const refusals = live(
    () => ask("log", { decision: "deny", latest: 6 }),
    (rows) => records(rows.toReversed(), "Nothing has been refused.", "Kind", "Result"),
  );
  return [live(load, draw), h("div.columns", card("Latest refusals", refusals), freezer())];
}
