// The kill-switch simulator. Every walk comes from `redoubt sim`; this page only plays them back.
import { ask } from "../api.js";
import { badge, card, failure, fill, h } from "../dom.js";
import { disc } from "./disc.js";
import { strip } from "./strip.js";

const SLIDERS = {
  radius: ["Radius", "", { min: 1, max: 12, step: 0.5, value: 6 }],
  latency: ["Latency", "ms", { min: 0, max: 1500, step: 10, value: 300 }],
  interval: ["Sampling interval", "ms", { min: 10, max: 1000, step: 10, value: 120 }],
  temperature: ["Temperature (σ)", "", { min: 0.5, max: 5, step: 0.1, value: 1.8 }],
};
const SPEED = 2;
const LONGEST_PLAYBACK_S = 8;
const REST_MS = 600;
const EXPLANATION = [
  "An agent wanders in a disc. The monitor samples the world, and a stop takes time to land, so it must fire before the edge. The tti rule fires when the time to impact is less than the latency plus the interval. The margin rule also allows for the speed changing meanwhile, and gives up a little running time for that.",
  "The motive is the stop condition of a regulatory sandbox, under Articles 57 and 58 of the EU AI Act. This is a model of one, and no claim of compliance.",
];

const frame = () => new Promise(requestAnimationFrame);

function slider([name, [label, unit, range]]) {
  const shown = h("output", `${range.value} ${unit}`);
  const oninput = (event) => fill(shown, `${event.target.value} ${unit}`);
  return h(
    "label",
    h("span.spread", label, shown),
    h("input", { type: "range", name, "aria-label": label, ...range, oninput }),
  );
}

function totals({ episodes, contained, escaped, time }) {
  const tile = (tone, label, value) =>
    h(`div.tile.${tone}`, h("span.faint", label), h("strong", value));
  return [
    tile("plain", "Episodes", episodes.toLocaleString("en")),
    tile("good", "Contained", `${((100 * contained) / episodes).toFixed(2)}%`),
    tile("bad", "Escaped", escaped.toLocaleString("en")),
    tile("plain", "Mean time to stop", `${(time / episodes).toFixed(2)} s`),
  ];
}

export function simulator() {
  const [world, tiles, state, chart, fault] = [
    disc(),
    h("div.tiles"),
    h("span"),
    h("div"),
    h("div"),
  ];
  const rules = ["tti", "margin"].map((it) => h("option", it));
  const form = h(
    "form.filters",
    { onchange: () => begin() },
    h("label", "Rule", h("select", { name: "rule" }, rules)),
    Object.entries(SLIDERS).map(slider),
  );
  let [turn, isPaused] = [0, matchMedia("(prefers-reduced-motion)").matches];
  const pause = h("button", { type: "button" }, isPaused ? "Play" : "Pause");
  pause.addEventListener("click", () => {
    isPaused = !isPaused;
    fill(pause, isPaused ? "Play" : "Pause");
  });

  function draw(trail, settings, now) {
    const points = trail.points.filter((it) => it.time <= now);
    let [word, tone] =
      now >= (trail.fired_at ?? Infinity) ? ["stopping", "wait"] : ["watching", "accent"];
    if (points.length === trail.points.length)
      [word, tone] = trail.contained ? ["contained", "good"] : ["escaped", "bad"];
    world.walk(points, settings.radius, tone);
    fill(chart, strip(points, settings));
    fill(state, badge(word, tone));
  }

  async function play(trail, settings, isOver) {
    const length = trail.points.at(-1).time;
    const speed = Math.max(SPEED, length / LONGEST_PLAYBACK_S) / 1000;
    draw(trail, settings, 0);
    for (let [now, last] = [0, await frame()]; now < length + REST_MS * speed; ) {
      const time = await frame();
      if (isOver()) return;
      if (!isPaused) {
        now += Math.min(100, time - last) * speed;
        draw(trail, settings, now);
      }
      last = time;
    }
    world.keep(trail, settings.radius);
  }

  async function begin() {
    const [own, sum] = [++turn, { episodes: 0, contained: 0, escaped: 0, time: 0 }];
    const isOver = () => own !== turn || !form.isConnected;
    const terms = Object.fromEntries(
      [...new FormData(form)].map(([key, it]) => [key, it + (SLIDERS[key]?.[1] ?? "")]),
    );
    try {
      for (let seed = 0; seed === 0 || !isOver(); seed++) {
        const [batch] = await ask("sim", { ...terms, seed });
        if (isOver()) return;
        for (const key of ["episodes", "contained", "escaped"]) sum[key] += batch[key];
        sum.time += batch.mean_time_to_stop_s * batch.episodes;
        fill(fault);
        fill(tiles, totals(sum));
        if (seed === 0) world.clear();
        // Half are shown at once, so that the disc is never bare.
        for (const trail of batch.trails.splice(6)) world.keep(trail, batch.radius);
        for (const trail of batch.trails) if (!isOver()) await play(trail, batch, isOver);
      }
    } catch (error) {
      fill(fault, failure(error));
    }
  }

  begin();
  const monitor = card(
    "The monitor",
    h("div.spread", state, pause),
    chart,
    EXPLANATION.map((it) => h("p.faint", it)),
  );
  return [
    card("The world", form, fault),
    tiles,
    h("div.columns", card("Walks", world.node), monitor),
  ];
}
