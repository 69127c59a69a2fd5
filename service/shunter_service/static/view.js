// Elements, tables and units. Text only ever becomes a text node, so none of it is read as markup.

const MOST_ROWS = 200;

function filled(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children.flat().filter((child) => child || child === 0));
  return node;
}

export const element = (tag, attributes = {}, ...children) => filled(document.createElement(tag), attributes, children);

export const shape = (tag, attributes = {}, ...children) =>
  filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

export const byId = (id) => document.getElementById(id);
export const quiet = (text) => element("p", { class: "quiet" }, text);

// Changes only what differs, so that a refresh leaves the focus, the selection and the scrolling alone.
export function show(place, ...children) {
  patchChildren(place, element("div", {}, ...children));
}

function patchChildren(old, fresh) {
  const wanted = [...fresh.childNodes];
  while (old.childNodes.length > wanted.length) old.lastChild.remove();
  wanted.forEach((node, position) => {
    const present = old.childNodes[position];
    if (!present) old.append(node);
    else if (present.cloneNode().isEqualNode(node.cloneNode())) patchChildren(present, node);
    else present.replaceWith(node);
  });
}

export function offer(select, values) {
  const chosen = select.value;
  show(select, values.map((value) => element("option", { value }, value)));
  if (values.includes(chosen)) select.value = chosen;
}

// A column is [title, what gives a row's cell, and optionally its class].
export function table(caption, columns, rows) {
  const cells = (tag, text) => columns.map((column) => element(tag, { class: column[2] ?? "" }, text(column)));
  const body = rows.slice(0, MOST_ROWS).map((row) => element("tr", {}, cells("td", (column) => column[1](row))));
  const head = element("thead", {}, element("tr", {}, cells("th", (column) => column[0])));
  return element(
    "div",
    { class: "scrolls", role: "region", tabindex: 0, "aria-label": caption },
    element("table", {}, element("caption", {}, caption), head, element("tbody", {}, body)),
    rows.length > MOST_ROWS && quiet(`And ${count(rows.length - MOST_ROWS)} more.`),
  );
}

export const count = (number) => number.toLocaleString("en");
export const sizes = (dimensions) => dimensions.join("×") || "scalar";

function scaled(value, base, units) {
  const step = Math.min(units.length - 1, Math.max(0, Math.floor(Math.log(value) / Math.log(base))));
  const number = value / base ** step;
  return `${number < 100 ? Number(number.toPrecision(3)) : Math.round(number)} ${units[step]}`;
}

export const bytes = (size) => scaled(size, 1024, ["B", "KiB", "MiB", "GiB", "TiB"]);
export const duration = (seconds) => (seconds ? scaled(seconds * 1e9, 1000, ["ns", "µs", "ms", "s"]) : "0");
