// The profile's tables, and the buttons that reset it and save a trace.

import { request } from "./service.js";
import { byId, bytes, count, duration, element, percent, problem, quiet, show, sizes, table } from "./view.js";

const PHASES = ["queue", "decode", "compute", "encode"];
// What this page itself keeps asking for.
const OWN_ROUTES = /^GET \/(ready|devices|tuning|tensors|pipelines|pipelines\/[^/]+\/plan)$/;

export function setUpProfile(afterReset) {
  onClick("reset-profile", async () => {
    await request("profile", { method: "DELETE" });
    await afterReset();
    return "The profile was reset.";
  });
  onClick("save-trace", async () => {
    const href = URL.createObjectURL(await request("profile?format=trace"));
    element("a", { href, download: "shunter-trace.json" }).click();
    URL.revokeObjectURL(href);
    return "Open shunter-trace.json in Perfetto.";
  });
}

function onClick(id, action) {
  byId(id).addEventListener("click", async () => {
    show(byId("profile-outcome"), await action().then(quiet, (error) => problem(error.message)));
  });
}

function limitsLine([device, limits]) {
  const peaks = Object.entries(limits.gflops).map(([dtype, rate]) => `${count(Math.round(rate))} GFLOPS in ${dtype}`);
  const caveat = limits.under_load ? " They were measured while other work ran, so shares may be too high." : "";
  return quiet(`Limits of ${device}: FMA ${peaks.join(" and ")}, memory ${bytes(limits.bytes_per_second)}/s.${caveat}`);
}

export function showProfile(profile) {
  const totals = [
    ["Calls", (row) => count(row.calls), "number"],
    ["Time", (row) => duration(row.seconds), "number"],
  ];
  const limit = [
    "Of the limit",
    (row) => row.bound && `${percent(row.share_of_limit)} of ${row.bound === "fma" ? "FMA" : row.bound}`,
    "number",
  ];
  const kernels = [
    ["Kernel", (row) => row.op],
    ["Backend", (row) => row.backend],
    ["Dtype", (row) => row.dtype],
    ...totals,
    ["Share", (row) => percent(row.share_of_time), "number"],
    limit,
    ["Why there", (row) => row.reason, "prose"],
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
    limit,
    ["Why there", (row) => row.reason],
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
  const routes = profile.requests.filter((row) => !OWN_ROUTES.test(row.route));
  const isOff = profile.profiling === false;
  const kind = (row) => [row.op, row.backend, row.dtype];
  byId("profiling-off").hidden = !isOff;
  byId("save-trace").disabled = isOff;
  show(
    byId("profile"),
    routes.length > 0 && table("Requests, and their mean time in each phase", requests, routes, { key: (row) => row.route }),
    profile.ops.length === 0 && !isOff && quiet("No op is in the profile."),
    profile.ops.length > 0 && [
      table("Kernels, over all shapes", kernels, profile.kernels, { key: (row) => kind(row).join() }),
      Object.entries(profile.limits).map(limitsLine),
      table("Ops, by total time", ops, profile.ops, { key: (row) => JSON.stringify([kind(row), row.shapes]) }),
    ].flat(),
    profile.transfers.length > 0 && table("Transfers", transfers, profile.transfers),
  );
}
