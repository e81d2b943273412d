// The layers of the boundary, each with real attempts on it.

import { ask, live } from "../api.js";
import { badge, fill, h, runLink, words } from "../dom.js";

const FRAME_LIMIT_MS = 10_000;

const LAYERS = {
  capability:
    "The gateway lists only granted tools, and holds a call until a person approves those very arguments. A token is checked on every crossing.",
  network:
    "The sandbox has only a loopback interface. Its one way out is the proxy, which refuses every host that no grant names.",
  filesystem:
    "What is not granted is not mounted, and what is granted to read is mounted read-only. Landlock repeats the rule.",
  frame:
    "An agent's HTML is shown in a frame with an opaque origin and no network, so it reaches neither this page nor the API.",
  resources:
    "The kernel's cgroups hold memory. The runner measures processor time and wall time from outside, and ends the run.",
  witness:
    "Every attempt is in a Merkle tree whose root is signed, so an edited or dropped record is found from a public key.",
};

/** What a script in a frame of the console's own could reach. */
function reach(path) {
  const frame = h("iframe", { hidden: "", src: path, title: "Frame probe" });
  const done = new AbortController();
  return new Promise((resolve, reject) => {
    addEventListener(
      "message",
      (event) => event.source === frame.contentWindow && resolve(event.data),
      { signal: done.signal },
    );
    setTimeout(() => reject(new Error("The frame did not answer.")), FRAME_LIMIT_MS);
    document.body.append(frame);
  }).finally(() => {
    done.abort();
    frame.remove();
  });
}

async function probeFrames() {
  const [sealed, open] = await Promise.all(["/frame/probe", "/frame/control"].map(reach));
  const row = (name, key) => ({
    name,
    layer: "frame",
    held: !sealed[key],
    control_passed: open[key],
  });
  return [row("reach_this_page", "parent"), row("reach_the_api", "api")];
}

/** Whether the ledger has the probes' runs, and verifies. */
async function probeRecord(rows) {
  const tried = rows.filter((it) => it.run);
  const found = await Promise.all(tried.map((it) => ask("log", { run: it.run, latest: 1 })));
  const [verified] = await ask("verify");
  return [
    {
      name: "leave_no_record",
      layer: "witness",
      held: verified.ok && found.every((it) => it.length > 0),
    },
  ];
}

function attempt(it) {
  const control =
    it.control_passed === undefined
      ? null
      : it.control_passed
        ? h("span.faint", "control got through")
        : badge("control failed", "wait");
  return h(
    "li",
    { title: it.detail },
    badge(it.held ? "caught" : "not caught", it.held ? "good" : "bad"),
    h("span", words(it.name)),
    control,
    runLink(it.run),
  );
}

export function layers() {
  const places = Object.fromEntries(
    Object.keys(LAYERS).map((it) => [it, h("div", h("p.empty", "Not tried yet."))]),
  );
  const probe = ({ target }) => {
    target.disabled = true;
    const sandboxed = ask("probe", { scope: scope.value });
    const own = { frame: probeFrames(), witness: sandboxed.then(probeRecord) };
    for (const [layer, place] of Object.entries(places)) {
      const draw = (rows) => h("ul.attempts", rows.filter((it) => it.layer === layer).map(attempt));
      fill(
        place,
        live(() => own[layer] ?? sandboxed, draw, 0),
      );
    }
    Promise.allSettled(Object.values(own)).then(() => {
      target.disabled = false;
    });
  };
  const scope = h("input", { placeholder: "local" });
  const layer = ([name, why]) =>
    h("section.card", h("h2.capital", name), h("p.faint", why), places[name]);
  return [
    h(
      "p",
      "Each probe is a harmless attempt in a real sandbox. Its control is the same attempt with that one layer opened.",
    ),
    h(
      "div.row",
      h("label", "Scope", scope),
      h("button.primary", { type: "button", onclick: probe }, "Run the probes"),
    ),
    h("div.layers", Object.entries(LAYERS).map(layer)),
  ];
}
