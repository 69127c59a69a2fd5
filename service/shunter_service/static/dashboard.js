// Fills the dashboard, and keeps it up to date while it can be seen.

import { showDevices, showProfile, showTensors } from "./reports.js";
import { setUpRun } from "./run.js";
import { getJson } from "./service.js";
import { byId, offer } from "./view.js";
import { setUpWinners, showWinners } from "./winners.js";

const REFRESH_MILLISECONDS = 2000;
let formIsReady = false;

async function loadForm() {
  if (formIsReady) return;
  setUpRun(await getJson("openapi.json"), refresh);
  formIsReady = true;
  document.querySelector("main").hidden = false;
}

async function loadHardware() {
  const [report, tuning] = await Promise.all([getJson("devices"), getJson("tuning")]);
  const backends = report.devices.flatMap((device) => device.backends);
  showDevices(report);
  offer(byId("backend"), ["auto", ...backends]);
  showWinners(tuning, backends);
}

async function refresh() {
  let problem = "";
  try {
    await loadForm();
    await Promise.all([loadHardware(), getJson("profile").then(showProfile), getJson("tensors").then(showTensors)]);
  } catch (error) {
    problem = `Not up to date: ${error.message}`;
  }
  if (byId("status").textContent !== problem) byId("status").textContent = problem;
}

setUpWinners();
offer(byId("backend"), ["auto"]);
await refresh();
for (;;) {
  await new Promise((resolve) => setTimeout(resolve, REFRESH_MILLISECONDS));
  if (byId("live").checked && !document.hidden) await refresh();
}
