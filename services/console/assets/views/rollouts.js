// Each name's releases, and the evidence on the one that is being rolled out.

import { ask, live } from "../api.js";
import { badge, bar, card, command, empty, h, table } from "../dom.js";

function progress(name, it) {
  const share = ({ bad, tasks }) => `${bad} bad of ${tasks}`;
  const gates = {
    Gate: (gate) => gate.metric,
    Verdict: (gate) => badge(gate.verdict),
    New: (gate) => share(gate.canary),
    Stable: (gate) => share(gate.stable),
  };
  const step = `${it.version} is at step ${it.step} of ${it.steps}, ${it.shadow ? "as a shadow of" : "with"} ${it.weight}% of the tasks`;
  const used = `${it.tasks} of a cap of ${it.cap}`;
  return [
    h(
      "div.gauge",
      h("div.spread", h("strong", step), used),
      bar(used, it.cap, [it.tasks, "accent"]),
    ),
    table(gates, it.gates, "Its evidence is being read."),
    h("p", `Waiting for ${it.waits_for}.`),
    command("release", "rollback", name),
  ];
}

function alias(it) {
  const releases = {
    Version: (row) => h("span.mono", row.version),
    Stage: (row) => [
      badge(row.stage),
      " ",
      row.revoked && badge("revoked", "bad"),
      row.awaits_approval && badge("permissions grew", "wait"),
      row.version === it.safe && badge("safe"),
    ],
    "Signed by": (row) => row.signed_by,
    Note: (row) => h("span.faint", row.reason ?? row.growth.join("; ")),
  };
  const title = [it.name, " ", h("span.faint", it.scope), " ", it.frozen && badge("frozen")];
  return card(
    title,
    it.rollout && progress(it.name, it.rollout),
    table(releases, it.releases.toReversed().slice(0, 10)),
  );
}

export const rollouts = () =>
  live(
    () => ask("rollouts"),
    (rows) =>
      rows.length
        ? rows.map(alias)
        : card("Releases", empty("There are none. `redoubt release sign` and `submit` make one.")),
  );
