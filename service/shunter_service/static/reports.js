// The devices, the profile and the resident tensors.

import { byId, bytes, count, duration, element, quiet, show, sizes, table } from "./view.js";

const PHASES = ["queue", "decode", "compute", "encode"];

export function showDevices(report) {
  const workers = (report.workers ?? []).map(workerCard);
  show(byId("devices"), report.devices.map(deviceCard), workers, report.unavailable.map(missingCard));
}

function card(title, badge, tone, ...content) {
  const heading = element("h3", {}, title, " ", element("span", { class: `badge ${tone}` }, badge));
  return element("article", {}, heading, ...content);
}

function memory(used, most) {
  const meter = element("meter", { value: used, max: most });
  return element("label", { class: "quiet" }, `${bytes(used)} of ${bytes(most)} in use`, meter);
}

function deviceCard(device) {
  const [badge, tone] =
    device.state !== "ready" ? [device.state, "bad"] : device.kind === "software" ? ["software", ""] : ["ready", "good"];
  return card(
    device.id,
    badge,
    tone,
    element("p", {}, device.name),
    device.reason && element("p", { class: "error" }, device.reason),
    ...(device.set_aside ?? []).map(setAsideLine),
    device.kind === "software" && quiet("It runs only what is pinned to it."),
    quiet(device.backends.join(", ")),
    memory(device.memory_used_bytes, device.memory_limit_bytes ?? device.memory_bytes),
  );
}

const setAsideLine = (entry) =>
  element("p", { class: "error" }, `The kernel ${entry.kernel} is set aside, because ${entry.reason}.`);

function workerCard(worker) {
  const address = element("p", {}, worker.address);
  if (worker.state !== "ready") {
    return card("worker", worker.state, "bad", address, element("p", { class: "error" }, worker.reason));
  }
  const devices = quiet(worker.devices.map((device) => device.id).join(", "));
  return card(worker.id, "ready", "good", address, devices, memory(worker.held_bytes, worker.capacity_bytes));
}

const missingCard = (entry) =>
  card(entry.api, "missing", "bad", element("p", {}, entry.reason), quiet(`To fix: ${entry.fix}`));

export function showProfile(profile) {
  const totals = [
    ["Calls", (row) => count(row.calls), "number"],
    ["Time", (row) => duration(row.seconds), "number"],
  ];
  const ops = [
    ["Op", (row) => row.op],
    ["Backend", (row) => row.backend],
    ["Operands", (row) => `${row.dtype} ${row.shapes.map(sizes).join(", ")}`],
    ...totals,
    ["Cycles", (row) => count(row.cycles), "number"],
    ["p50", (row) => duration(row.p50_seconds), "number"],
    ["p99", (row) => duration(row.p99_seconds), "number"],
    ["GFLOPS", (row) => row.gflops.toFixed(1), "number"],
    ["Why there", (row) => row.reason, "prose"],
  ];
  const transfers = [
    ["From", (row) => row.source],
    ["To", (row) => row.target],
    ...totals,
    ["Bytes", (row) => bytes(row.bytes), "number"],
  ];
  const requests = [
    ["Route", (row) => row.route],
    totals[0],
    ["Errors", (row) => count(row.errors), "number"],
    ...PHASES.map((phase) => [phase, (row) => duration(row[`${phase}_seconds`] / row.calls), "number"]),
  ];
  // Without the reports that this page itself keeps asking for.
  const routes = profile.requests.filter((row) => !/^GET \/(devices|tuning|tensors)$/.test(row.route));
  show(byId("ops"), profile.ops.length ? table("Ops, by total time", ops, profile.ops) : quiet("No op is in the profile."));
  show(byId("transfers"), profile.transfers.length > 0 && table("Transfers", transfers, profile.transfers));
  show(byId("requests"), routes.length > 0 && table("Requests, and their mean time in each phase", requests, routes));
}

export function showTensors({ tensors, not_loaded: notLoaded = [] }) {
  const columns = [
    ["Name", (row) => row.name],
    ["Lives on", (row) => row.location.join(", ")],
    ["Shape", (row) => sizes(row.shape)],
    ["Dtype", (row) => row.dtype],
    ["Size", (row) => bytes(row.bytes), "number"],
    ["Version", (row) => row.version, "number"],
  ];
  const total = tensors.reduce((sum, row) => sum + row.bytes, 0);
  const largestFirst = [...tensors].sort((a, b) => b.bytes - a.bytes);
  show(
    byId("tensors"),
    tensors.length
      ? table(`${count(tensors.length)} in all, of ${bytes(total)}`, columns, largestFirst)
      : quiet("There are none. PUT /tensors/NAME stores one."),
    notLoaded.map((row) => element("p", { class: "error" }, `${row.name} is not loaded: ${row.error}`)),
  );
}
