// The plot of the tuner's measurements: each backend's speed at each size, as a share of the fastest.

import { getJson, request } from "./service.js";
import { byId, element, offer, percent, quiet, shape, show, sizes, table } from "./view.js";

const HEIGHT = 300;
const MARGIN = { left: 46, right: 10, top: 30, bottom: 76 };
const LABEL_PIXELS = 24;
const COLOURS = 8;
const DASHES = ["none", "7 3", "2 3", "9 3 2 3"];
const MEASURED_SIDES = [8, 16, 32, 64, 128, 256, 512, 1024];
const MOST_POLLS = 3;
const POLL_MILLISECONDS = 350;

let entries = [];
let backendOrder = [];

const seriesOf = (entry) => `${entry.op} ${entry.dtypes.replace("->", " → ")} ${entry.layout}`.trim();
const product = (numbers) => numbers.reduce((a, b) => a * b, 1);

function commonest(names) {
  const counts = new Map();
  for (const name of names) counts.set(name, (counts.get(name) ?? 0) + 1);
  return [...counts].sort((a, b) => b[1] - a[1])[0]?.[0];
}

export function showWinners(tuning, backends = backendOrder) {
  [entries, backendOrder] = [tuning.entries, backends];
  const all = entries.map(seriesOf);
  const wasEmpty = !byId("series").value;
  offer(byId("series"), [...new Set(all)]);
  if (wasEmpty) byId("series").value = commonest(all);
  byId("series").disabled = byId("plot-details").hidden = !entries.length;
  byId("measure").hidden = tuning.mode !== "online";
  if (entries.length) draw();
  else if (tuning.mode !== "online") show(byId("plot"), quiet(`Tuning is ${tuning.mode}, so nothing is measured.`));
  else show(byId("plot"), quiet("Nothing has been measured yet. The tuner measures the calls that the service gets."));
}

// For each size, smallest first: each backend's share of the best speed, and the backend with the best.
function columnsOf(series) {
  const columns = new Map();
  for (const entry of entries.filter((each) => seriesOf(each) === series)) {
    const label = sizes(entry.sizes_up_to);
    if (!columns.has(label)) columns.set(label, { label, size: product(entry.sizes_up_to), speeds: new Map() });
    const { speeds } = columns.get(label);
    for (const { backend, work, seconds } of entry.candidates.filter((each) => !each.rejected)) {
      speeds.set(backend, Math.max(work / seconds, speeds.get(backend) ?? 0));
    }
  }
  return [...columns.values()]
    .filter(({ speeds }) => speeds.size)
    .sort((a, b) => a.size - b.size)
    .map(({ label, speeds }) => {
      const ranked = [...speeds].sort((a, b) => b[1] - a[1]);
      const shares = new Map(ranked.map(([backend, speed]) => [backend, speed / ranked[0][1] || 0]));
      return { label, shares, winner: ranked[0][0] };
    });
}

function draw() {
  const series = byId("series").value;
  const columns = columnsOf(series);
  const backends = [...new Set(columns.flatMap(({ shares }) => [...shares.keys()]))].sort();
  const sizeNames = Object.keys(entries.find((entry) => seriesOf(entry) === series)?.sizes ?? {}).join("×");
  const legend = backends.map((backend) =>
    element("li", {}, shape("svg", { width: 28, height: 10 }, line(backend, "0,5 28,5")), backend),
  );
  show(
    byId("plot"),
    plot(series, columns, backends, byId("plot").clientWidth),
    element("ul", { class: "legend" }, legend),
    sizeNames && quiet(`Each size is the upper end of a range of ${sizeNames}.`),
    quiet("Kernel speed as a share of the fastest, without transfers. A backend with no chance is not measured."),
  );
  const shares = backends.map((backend) => [
    backend,
    (column) => (column.shares.has(backend) ? percent(column.shares.get(backend)) : ""),
    "number",
  ]);
  const named = [[`Sizes up to ${sizeNames}`, (column) => column.label], ["Winner", (column) => column.winner], ...shares];
  show(byId("plot-table"), table(series, named, columns, { name: "winners" }));
}

const placeOf = (backend) => Math.max(0, backendOrder.indexOf(backend));
const colour = (backend) => `colour-${placeOf(backend) % COLOURS}`;
const line = (backend, points) =>
  shape("polyline", { points, class: colour(backend), "stroke-dasharray": DASHES[placeOf(backend) % DASHES.length] });

function plot(series, columns, backends, width) {
  const step = (width - MARGIN.left - MARGIN.right) / Math.max(1, columns.length);
  const x = (position) => MARGIN.left + (position + 0.5) * step;
  const y = (share) => MARGIN.top + (1 - share) * (HEIGHT - MARGIN.top - MARGIN.bottom);
  const atLeft = (height, text) => shape("text", { x: MARGIN.left - 6, y: height + 4, "text-anchor": "end" }, text);

  const grid = [0, 0.25, 0.5, 0.75, 1].flatMap((share) => [
    shape("line", { x1: MARGIN.left, x2: width - MARGIN.right, y1: y(share), y2: y(share) }),
    atLeft(y(share), percent(share)),
  ]);
  const winners = columns.map(({ label, winner }, position) => {
    const box = { x: x(position) - step / 2, y: 4, width: Math.max(1, step - 1), height: 12, class: colour(winner) };
    return shape("rect", box, shape("title", {}, `${winner} wins at ${label}`));
  });
  const labels = columns.map(({ label }, position) => {
    const transform = `translate(${x(position) + 4} ${y(0) + 12}) rotate(-38)`;
    return position % Math.ceil(LABEL_PIXELS / step) === 0 && shape("text", { transform, "text-anchor": "end" }, label);
  });
  const lines = backends.flatMap((backend) => {
    const points = columns.flatMap(({ label, shares }, position) =>
      shares.has(backend) ? [{ label, share: shares.get(backend), position }] : [],
    );
    const dots = points.map(({ label, share, position }) => {
      const title = shape("title", {}, `${backend} at ${label}: ${percent(share)}`);
      return shape("circle", { cx: x(position), cy: y(share), r: 3.5, class: colour(backend) }, title);
    });
    return [line(backend, points.map(({ share, position }) => `${x(position)},${y(share)}`).join(" ")), ...dots];
  });
  const attributes = { viewBox: `0 0 ${width} ${HEIGHT}`, role: "img", "aria-label": `Speed by size for ${series}` };
  return shape("svg", attributes, grid, atLeft(10, "winner"), winners, labels, lines);
}

function squareNpy(side) {
  const header = `{'descr': '<f4', 'fortran_order': False, 'shape': (${side}, ${side})}`.padEnd(117) + "\n";
  const start = new Uint8Array([0x93, ...new TextEncoder().encode("NUMPY"), 1, 0, header.length, 0]);
  return new Blob([start, header, new Float32Array(side * side).fill(0.5)]);
}

// Ordinary calls, with a pause after each, in which the tuner tries the backends.
async function measure() {
  for (const side of MEASURED_SIDES) {
    byId("measuring").textContent = `Running matmul on ${side}×${side}…`;
    const body = new FormData();
    for (const name of ["a", "b"]) body.append(name, squareNpy(side), `${name}.npy`);
    await request("tensor/matmul", { method: "POST", body, headers: { Accept: "application/x-npy" } });
    for (let polls = 0, pending = 1; pending && polls < MOST_POLLS; polls++) {
      await new Promise((resolve) => setTimeout(resolve, POLL_MILLISECONDS));
      const tuning = await getJson("tuning");
      pending = tuning.pending;
      showWinners(tuning);
    }
  }
  const measured = entries.find((entry) => entry.op === "matmul" && entry.dtypes.startsWith("float32,float32"));
  if (measured) {
    byId("series").value = seriesOf(measured);
    draw();
  }
}

export function setUpWinners() {
  const redraw = () => entries.length && draw();
  byId("series").addEventListener("change", redraw);
  addEventListener("resize", redraw);
  let measuring = null;
  byId("measure").addEventListener("click", () => {
    measuring ??= measure()
      .then(() => "", (error) => error.message)
      .then((message) => {
        byId("measuring").textContent = message;
        measuring = null;
      });
  });
}
