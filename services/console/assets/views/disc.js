// The disc and its trails, in units of the radius. Drag, scroll, or use the arrows, + and -.
import { fill, h, shape } from "../dom.js";

const WHOLE = { x: 0, y: 0, size: 2.5 };
const MOVES = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };
const ZOOMS = { "+": 0.8, "=": 0.8, "-": 1.25 };
const KEPT_TRAILS = 40;

export function disc() {
  const [past, present] = [shape("g", { class: "past" }), shape("g", {})];
  const label = "The disc. The arrow keys pan, and + and - zoom.";
  const svg = shape(
    "svg",
    { class: "disc", role: "img", tabindex: 0, "aria-label": label },
    shape("circle", { class: "edge", r: 1 }),
    past,
    present,
  );
  let view;
  const look = (change) => {
    view = { ...view, ...change };
    svg.setAttribute(
      "viewBox",
      `${view.x - view.size / 2} ${view.y - view.size / 2} ${view.size} ${view.size}`,
    );
  };
  const pan = (x, y) => look({ x: view.x + x * view.size, y: view.y + y * view.size });
  const zoom = (factor) => look({ size: Math.min(8, Math.max(0.1, view.size * factor)) });
  look(WHOLE);

  let held;
  svg.addEventListener("pointerdown", (event) => {
    held = event;
    svg.setPointerCapture(event.pointerId);
  });
  svg.addEventListener("lostpointercapture", () => {
    held = undefined;
  });
  svg.addEventListener("pointermove", (event) => {
    if (!held) return;
    const side = Math.min(svg.clientWidth, svg.clientHeight);
    pan((held.clientX - event.clientX) / side, (held.clientY - event.clientY) / side);
    held = event;
  });
  svg.addEventListener("wheel", (event) => {
    event.preventDefault();
    zoom(event.deltaY < 0 ? 0.9 : 1 / 0.9);
  });
  svg.addEventListener("keydown", (event) => {
    if (event.key in MOVES) pan(...MOVES[event.key].map((it) => it / 10));
    else if (event.key in ZOOMS) zoom(ZOOMS[event.key]);
    else return;
    event.preventDefault();
  });

  const trail = (points, radius, tone) => {
    const places = points.map((it) => it.position.map((part) => part / radius));
    return shape(
      "g",
      { class: `trail ${tone}` },
      shape("polyline", { points: places.join(" ") }),
      shape("path", { class: "dot", d: `M${places.at(-1)}h0` }),
    );
  };
  const button = (text, onclick) => h("button", { type: "button", onclick }, text);
  return {
    node: [
      svg,
      h(
        "div.spread",
        h("div.row", h("span.badge.good", "contained"), h("span.badge.bad", "escaped")),
        h(
          "div.row",
          button("Zoom in", () => zoom(0.8)),
          button("Zoom out", () => zoom(1.25)),
          button("Whole disc", () => look(WHOLE)),
        ),
      ),
    ],
    walk: (points, radius, tone) => fill(present, trail(points, radius, tone)),
    keep({ points, contained }, radius) {
      past.append(trail(points, radius, contained ? "good" : "bad"));
      if (past.children.length > KEPT_TRAILS) past.firstChild.remove();
    },
    clear: () => [past, present].map((it) => fill(it)),
  };
}
