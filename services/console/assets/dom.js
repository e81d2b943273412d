// Builds the page. Every string becomes a text node, so nothing that an agent wrote is ever markup.

const UNSEEN = /(?![\n ])[\p{C}\p{Z}\p{Default_Ignorable_Code_Point}]/gu;

/** Shows each character that would hide, or reorder its neighbours, by its number. */
const inert = (text) => text.replace(UNSEEN, (it) => `\\u{${it.codePointAt(0).toString(16)}}`);

const nodes = (children) =>
  children
    .flat(Infinity)
    .filter((it) => it !== null && it !== undefined && it !== false)
    .map((it) => (it instanceof Node ? it : inert(String(it))));

/** `h("p.note", { onclick }, "text")`: a tag with its classes, any attributes, and children. */
export function h(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const node = document.createElement(tag);
  node.classList.add(...classes);
  const attributes = children[0]?.constructor === Object ? children.shift() : {};
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) node.addEventListener(name.slice(2), value);
    else if (value !== null && value !== undefined) node.setAttribute(name, value);
  }
  return fill(node, children);
}

/** A shape of an SVG drawing. */
export function shape(tag, attributes, ...children) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  return fill(node, children);
}

export function fill(node, ...children) {
  node.replaceChildren(...nodes(children));
  return node;
}

const TONES = {
  good: ["allow", "running", "completed", "pass", "stable", "consistent", "used", "exited"],
  bad: [
    "deny",
    "fail",
    "failed",
    "stopped",
    "refusing",
    "rolled_back",
    "frozen",
    "freeze",
    "inaccurate",
  ],
  wait: [
    "pending",
    "paused",
    "held",
    "waiting",
    "unresponsive",
    "unknown",
    "inconclusive",
    "canary",
    "shadow",
  ],
};

export const words = (key) => key.replaceAll("_", " ");

export function badge(word, tone = Object.keys(TONES).find((it) => TONES[it].includes(word))) {
  return word ? h(`span.badge.${tone ?? "plain"}`, words(word)) : null;
}

export const card = (title, ...children) => h("section.card", h("h2", title), children);
export const empty = (text) => h("p.empty", text);
export const failure = (error) => h("p.failure", { role: "alert" }, error.message);
export const runLink = (run) =>
  run && h("a.mono", { href: `#/run/${encodeURIComponent(run)}` }, run);
export const count = (number, noun) =>
  `${number.toLocaleString()} ${noun}${number === 1 ? "" : "s"}`;

export function clock(time) {
  const moment = new Date(time);
  const isToday = moment.toDateString() === new Date().toDateString();
  const style = { timeStyle: "medium", dateStyle: isToday ? undefined : "short", hourCycle: "h23" };
  return h(
    "time",
    { datetime: time, title: time },
    moment.toLocaleString([], style).replace(/\s/g, " "),
  );
}

/** `columns` maps each heading to what gives a row's cell. */
export function table(columns, rows, none) {
  if (rows.length === 0) return empty(none);
  const head = h(
    "tr",
    Object.keys(columns).map((it) => h("th", { scope: "col" }, it)),
  );
  const body = rows.map((row) =>
    h(
      "tr",
      Object.values(columns).map((cell) => h("td", cell(row))),
    ),
  );
  return h("div.wide", { tabindex: 0 }, h("table", h("thead", head), h("tbody", body)));
}

/** A bar of `parts`, each an amount and a tone, out of `whole`. */
export function bar(label, whole, ...parts) {
  const piece = ([amount, tone]) => {
    const node = h(`span.${tone}`);
    node.style.width = `${Math.min(100, (100 * amount) / (whole || 1))}%`;
    return node;
  };
  return h("div.bar", { role: "img", "aria-label": label }, parts.map(piece));
}

/** A command for a person to run. The console itself never freezes or thaws. */
export function command(...parts) {
  const quoted = (it) => (/^[\w./@:=-]+$/.test(it) ? it : `'${it.replaceAll("'", "'\\''")}'`);
  const text = ["redoubt", ...parts].map(quoted).join(" ");
  const copy = (event) =>
    navigator.clipboard.writeText(text).then(() => fill(event.target, "Copied"));
  return h("div.command", h("code", text), h("button", { type: "button", onclick: copy }, "Copy"));
}

/** Any JSON, as lists and tables. A part that is drawn already stays as it is. */
export function outline(value) {
  if (value instanceof Node) return value;
  if (value === null || value === undefined || value.length === 0) return h("span.faint", "none");
  if (typeof value !== "object") return String(value);
  if (!Array.isArray(value)) {
    return h(
      "dl",
      Object.entries(value).map(([key, it]) => [h("dt", words(key)), h("dd", outline(it))]),
    );
  }
  if (value[0]?.constructor !== Object)
    return value.map((it) => [h("code.chip", outline(it)), " "]);
  const column = (key) => [words(key), (row) => outline(row[key])];
  return table(Object.fromEntries(Object.keys(value[0]).map(column)), value);
}
