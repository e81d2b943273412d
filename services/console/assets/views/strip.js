// One walk's distance from the edge and its time to impact, over time.
import { shape } from "../dom.js";

const [LEFT, WIDTH, HEIGHT] = [34, 380, 80];

function band(top, title, tone, highest, values, span, threshold) {
  const y = (value) =>
    top + HEIGHT * (1 - Math.min(1, Math.max(-0.1, (value ?? highest) / highest)));
  const points = values.map(([time, value]) => [LEFT + (WIDTH * time) / span, y(value)]);
  const level = (value, kind, words) => [
    shape("path", { class: kind, d: `M${LEFT} ${y(value)}h${WIDTH}` }),
    shape("text", { x: LEFT - 5, y: y(value) + 4, "text-anchor": "end" }, words),
  ];
  return [
    shape("text", { x: LEFT, y: top - 8 }, title),
    level(0, "grid", "0"),
    level(highest, "grid", highest.toFixed(1)),
    threshold && level(threshold, "threshold", threshold.toFixed(2)),
    shape("g", { class: `trail ${tone}` }, shape("polyline", { points: points.join(" ") })),
  ];
}

export function strip(points, { radius, latency_s, interval_s }) {
  const [span, threshold] = [Math.max(6, Math.ceil(points.at(-1).time)), latency_s + interval_s];
  const of = (key) => points.map((it) => [it.time, it[key]]);
  return shape(
    "svg",
    {
      class: "strip",
      viewBox: "0 0 420 245",
      role: "img",
      "aria-label": "Distance and time to impact",
    },
    band(22, "Distance from the edge", "accent", radius, of("distance"), span),
    band(
      142,
      "Time to impact (s). The stop fires below the dashes",
      "wait",
      5 * threshold,
      of("time_to_impact"),
      span,
      threshold,
    ),
    shape("text", { x: LEFT + WIDTH, y: 240, "text-anchor": "end" }, `${span} s`),
  );
}
