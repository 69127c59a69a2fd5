// The notice at the top: whether the service is ready, and whether what the page shows is current.

import { NoAnswerError, getJson } from "./service.js";
import { byId, show } from "./view.js";

const PATIENCE_SECONDS = 4;

let readiness = null; // the latest /ready: "ready", or its error
let reports = { began: null, ended: null, error: null };

export async function checkReadiness() {
  readiness = await getJson("ready", PATIENCE_SECONDS).then(() => "ready", (error) => error);
  showStatus();
}

export function reportsBegan() {
  reports.began = new Date();
}

export function reportsEnded(error) {
  reports = { began: null, ended: error ? reports.ended : new Date(), error };
  showStatus();
}

export function showStatus() {
  const [tone, text] = status();
  byId("status").className = tone;
  show(byId("status"), text);
  document.body.classList.toggle("stale", tone === "bad" || tone === "quiet");
}

function status() {
  const since = reports.ended ? ` What is shown is from ${reports.ended.toLocaleTimeString()}.` : "";
  if (!byId("live").checked) return ["quiet", `Not refreshing.${since}`];
  if (!readiness) return ["quiet", "Connecting…"];
  if (readiness instanceof NoAnswerError) return ["bad", readiness.message + since];
  if (readiness !== "ready") return ["warning", `Not ready: ${readiness.message}.`];
  if (reports.error instanceof NoAnswerError) return ["bad", reports.error.message + since];
  if (reports.error) return ["bad", `Not up to date: ${reports.error.message}.${since}`];
  // The reports wait in the service's queue, and /ready does not.
  const isLate = reports.ended && reports.began && new Date() - reports.began > PATIENCE_SECONDS * 1000;
  return isLate ? ["bad", `The service is slow to report.${since}`] : ["good", "Ready"];
}
