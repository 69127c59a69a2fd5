// Elements, tables and units. Text only ever becomes a text node, so none of it is read as markup.

const FIRST_ROWS = 200;
const shownWhole = new Set(); // the names of tables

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
export const problem = (text) => element("p", { class: "error" }, text);
export const badge = (text, tone) => element("span", { class: `badge ${tone}` }, text);

// Changes only what differs, so that a refresh leaves the focus, the selection and the scrolling alone.
export function show(place, ...children) {
  patchChildren(place, element("div", {}, ...children));
}

// A node is matched by its data-key, or else by its place among the nodes of its tag.
function byIdentity(parent) {
  const seen = new Map();
  return new Map(
    [...parent.childNodes].map((node) => {
      const kind = `${node.nodeName} ${node.dataset?.key}`;
      seen.set(kind, (seen.get(kind) ?? 0) + 1);
      return [`${kind} ${seen.get(kind)}`, node];
    }),
  );
}

function patchChildren(old, fresh) {
  const [present, wanted] = [byIdentity(old), byIdentity(fresh)];
  for (const [identity, node] of present) if (!wanted.has(identity)) node.remove();
  let next = old.firstChild;
  for (const [identity, node] of wanted) {
    const kept = present.get(identity);
    if (kept) patch(kept, node);
    if (kept === next) next = next.nextSibling;
    else old.insertBefore(kept ?? node, next);
  }
}

function patch(old, fresh) {
  if (old.nodeType === Node.TEXT_NODE) {
    if (old.data !== fresh.data) old.data = fresh.data;
    return;
  }
  // Whether a <details> is open is the reader's choice.
  for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
    if (name === "open" || old.getAttribute(name) === fresh.getAttribute(name)) continue;
    if (fresh.hasAttribute(name)) old.setAttribute(name, fresh.getAttribute(name));
    else old.removeAttribute(name);
  }
  old.onclick = fresh.onclick;
  patchChildren(old, fresh);
}

export function offer(select, values) {
  const chosen = select.value;
  show(select, values.map((value) => element("option", { value }, value)));
  if (values.includes(chosen)) select.value = chosen;
}

// A column is [title, what gives a row's cell, and optionally its class]. `name` tells the table from others, and `key`
// a row from others, while their contents change.
export function table(caption, columns, rows, { name = caption, key = () => "" } = {}) {
  const cells = (tag, text) => columns.map((column) => element(tag, { class: column[2] ?? "" }, text(column)));
  const shown = shownWhole.has(name) ? rows : rows.slice(0, FIRST_ROWS);
  const body = shown.map((row) => element("tr", { "data-key": key(row) }, cells("td", (column) => column[1](row))));
  const head = element("thead", {}, element("tr", {}, cells("th", (column) => column[0])));
  const showAll = element("button", { type: "button" }, `Show all ${count(rows.length)}`);
  showAll.onclick = ({ currentTarget: { parentNode: box } }) => {
    shownWhole.add(name);
    patch(box, table(caption, columns, rows, { name, key }));
    box.firstChild.focus();
  };
  const region = { class: "scrolls", role: "region", tabindex: 0, "aria-label": caption };
  return element(
    "div",
    { "data-key": name },
    element("div", region, element("table", {}, element("caption", {}, caption), head, element("tbody", {}, body))),
    shown.length < rows.length && showAll,
  );
}

export const count = (number) => number.toLocaleString("en");
export const counted = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
export const percent = (share) => `${Math.round(share * 100)}%`;
export const sizes = (dimensions) => dimensions.join("×") || "scalar";

function scaled(value, base, units) {
  const step = Math.min(units.length - 1, Math.max(0, Math.floor(Math.log(value) / Math.log(base))));
  const number = value / base ** step;
  return `${number < 100 ? Number(number.toPrecision(3)) : Math.round(number)} ${units[step]}`;
}

export const bytes = (size) => scaled(size, 1024, ["B", "KiB", "MiB", "GiB", "TiB"]);
export const duration = (seconds) => (seconds ? scaled(seconds * 1e9, 1000, ["ns", "µs", "ms", "s"]) : "0");
