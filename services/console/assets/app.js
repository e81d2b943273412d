// Signs in, and shows the page that the address names.

import { signIn } from "./api.js";
import { empty, fill, h } from "./dom.js";
import { crossings } from "./views/crossings.js";
import { layers } from "./views/layers.js";
import { ledger } from "./views/ledger.js";
import { overview } from "./views/overview.js";
import { queues } from "./views/queues.js";
import { rollouts } from "./views/rollouts.js";
import { run } from "./views/run.js";
import { simulator } from "./views/simulator.js";

const PAGES = new Map([
  ["", ["Overview", overview]],
  ["crossings", ["Crossings", crossings]],
  ["waiting", ["Waiting", queues]],
  ["rollouts", ["Rollouts", rollouts]],
  ["ledger", ["Ledger", ledger]],
  ["layers", ["Layers", layers]],
  ["simulator", ["Simulator", simulator]],
  ["run", ["Run", run]],
]);

async function show(event) {
  if (location.hash.startsWith("#sign-in=")) {
    const secret = location.hash.split("=")[1];
    history.replaceState(null, "", "#/");
    await signIn(secret);
  }
  const [name, ...rest] = location.hash.slice(2).split("/");
  const [title, view] = PAGES.get(name) ?? ["Not found", () => empty("There is no such page.")];
  const link = ([path, [label]]) =>
    h("a", { href: `#/${path}`, "aria-current": path === name ? "page" : null }, label);
  fill(document.querySelector("nav"), [...PAGES].filter(([path]) => path !== "run").map(link));
  const main = fill(
    document.querySelector("main"),
    h("h1", title, rest[0] && h("span.mono", rest[0])),
    view(...rest),
  );
  document.title = `${title} · Redoubt`;
  if (event) main.focus({ preventScroll: true });
}

const root = document.documentElement;
root.dataset.theme = localStorage.getItem("theme") ?? "";
document.querySelector("#theme").addEventListener("click", () => {
  const isDark = root.dataset.theme
    ? root.dataset.theme === "dark"
    : matchMedia("(prefers-color-scheme: dark)").matches;
  root.dataset.theme = isDark ? "light" : "dark";
  localStorage.setItem("theme", root.dataset.theme);
});
addEventListener("hashchange", show);
show();
