// A card for each device, worker and missing API.

import { badge, byId, bytes, element, problem, quiet, show } from "./view.js";

export function showDevices(report) {
  const workers = (report.workers ?? []).map(workerCard);
  show(byId("devices"), report.devices.map(deviceCard), workers, report.unavailable.map(missingCard));
}

function card(title, state, tone, ...content) {
  const heading = element("h3", {}, title, " ", badge(state, tone));
  return element("article", {}, heading, ...content);
}

function memory(used, most) {
  const meter = element("meter", { value: used, max: most });
  return element("label", { class: "quiet" }, `${bytes(used)} of ${bytes(most)} in use`, meter);
}

function deviceCard(device) {
  const [state, tone] =
    device.state !== "ready" ? [device.state, "bad"] : device.kind === "software" ? ["software", ""] : ["ready", "good"];
  return card(
    device.id,
    state,
    tone,
    element("p", {}, device.name),
    device.reason && problem(device.reason),
    ...(device.set_aside ?? []).map(setAsideLine),
    device.kind === "software" && quiet("It runs only what is pinned to it."),
    quiet(device.backends.join(", ")),
    memory(device.memory_used_bytes, device.memory_limit_bytes ?? device.memory_bytes),
  );
}

const setAsideLine = (entry) => problem(`The kernel ${entry.kernel} is set aside, because ${entry.reason}.`);

function workerCard(worker) {
  const address = element("p", {}, worker.address);
  if (worker.state !== "ready") {
    return card("worker", worker.state, "bad", address, problem(worker.reason));
  }
  const devices = quiet(worker.devices.map((device) => device.id).join(", "));
  return card(worker.id, "ready", "good", address, devices, memory(worker.held_bytes, worker.capacity_bytes));
}

const missingCard = (entry) =>
  card(entry.api, "missing", "bad", element("p", {}, entry.reason), quiet(`To fix: ${entry.fix}`));
