// Fills the dashboard, and keeps it up to date while it can be seen.

import { showDevices } from "./devices.js";
import { loadPipelines, setUpPipelines } from "./pipelines.js";
import { setUpProfile, showProfile } from "./profile.js";
import { setUpRun } from "./run.js";
import { NoAnswerError, askForKey, getJson, storedKey } from "./service.js";
import { checkReadiness, reportsBegan, reportsEnded, showStatus } from "./status.js";
import { showTensors } from "./tensors.js";
import { byId, offer } from "./view.js";
import { setUpWinners, showWinners } from "./winners.js";

const REFRESH_MILLISECONDS = 2000;
const main = document.querySelector("main");
let refreshing = Promise.resolve();

async function loadForm() {
  if (main.hidden) setUpRun(await getJson("openapi.json"), refresh);
  main.hidden = false;
  byId("change-key").hidden = !storedKey();
}

async function loadHardware() {
  const report = await getJson("devices");
  const backends = report.devices.flatMap((device) => device.backends);
  showDevices(report);
  offer(byId("backend"), ["auto", ...backends]);
  showWinners(await getJson("tuning"), backends);
}

const loadProfile = () => getJson("profile").then(showProfile);
const loadTensors = () => getJson("tensors").then(showTensors);

// One at a time, since a browser opens few connections to a host, and /ready must always get one.
async function loadReports() {
  let failure = null;
  reportsBegan();
  for (const load of [loadForm, loadHardware, loadProfile, loadTensors, loadPipelines]) {
    await load().catch((error) => (failure ??= error));
    if (failure instanceof NoAnswerError) break;
  }
  reportsEnded(failure);
}

// Each waits for the one before, so that an older report never replaces a newer one.
const refresh = () => (refreshing = refreshing.then(loadReports));

async function keepDoing(task) {
  await task();
  for (;;) {
    await new Promise((resolve) => setTimeout(resolve, REFRESH_MILLISECONDS));
    if (byId("live").checked && !document.hidden) await task();
  }
}

setUpWinners();
setUpProfile(refresh);
setUpPipelines(refresh);
offer(byId("backend"), ["auto"]);
byId("live").addEventListener("change", showStatus);
byId("change-key").addEventListener("click", () => askForKey("Give the key to use from now on.").then(refresh));
keepDoing(checkReadiness);
keepDoing(refresh);
