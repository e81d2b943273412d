// Asks the console's server, and keeps parts of the page up to date.

import { failure, fill, h } from "./dom.js";

const SESSION = "redoubt-session";
const SIGNED_OUT = "This browser is not signed in. A link works once: run `redoubt console` again.";

export async function signIn(secret) {
  const response = await fetch("/sign-in", { method: "POST", body: secret });
  if (response.ok) localStorage.setItem(SESSION, await response.text());
}

export async function post(name, body) {
  const headers = { [SESSION]: localStorage.getItem(SESSION) ?? "" };
  const response = await fetch(`/api/${name}`, { method: "POST", headers, body }).catch(() => {
    throw new Error(
      "The console has closed, so nothing here is current. Run `redoubt console` again.",
    );
  });
  if (!response.ok) throw new Error(response.status === 401 ? SIGNED_OUT : response.statusText);
  return response;
}

/** The rows that a command prints. One that fails and prints none is an error, in its own words. */
export async function ask(name, terms = {}) {
  const given = Object.entries(terms).filter(([, it]) => it !== "" && it !== undefined);
  const body = JSON.stringify(Object.fromEntries(given.map(([key, it]) => [key, String(it)])));
  const { code, rows, said } = await (await post(name, body)).json();
  if (code !== 0 && rows.length === 0) throw new Error(said || "There was no answer.");
  return rows;
}

/**
 * Shows what `load` gives, and again every `interval` ms while it is on the page. It is drawn anew only
 * when that has changed, and an error takes its place, so that what is stale never looks current.
 */
export function live(load, draw, interval = 2000) {
  const node = h("div.live", h("p.empty", "Loading…"));
  let [shown, timer, turn] = [undefined, undefined, 0];
  node.refresh = async () => {
    clearTimeout(timer);
    const own = ++turn;
    const [data, error] = await load().then(
      (it) => [it],
      (it) => [undefined, it],
    );
    if (own !== turn) return;
    const state = JSON.stringify([data, error?.message]);
    if (state !== shown) {
      const focus = node.contains(document.activeElement) && document.activeElement.dataset.key;
      fill(node, error ? failure(error) : draw(data));
      if (focus) node.querySelector(`[data-key="${CSS.escape(focus)}"]`)?.focus();
    }
    shown = state;
    if (interval) timer = setTimeout(again, interval);
  };
  const again = () => {
    if (!node.isConnected) return;
    if (document.hidden) timer = setTimeout(again, interval);
    else node.refresh();
  };
  node.refresh();
  return node;
}
