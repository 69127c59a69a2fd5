// Each stored pipeline: its state, what it takes and gives, and its plan.

import { NoAnswerError, getJson } from "./service.js";
import { badge, byId, bytes, counted, duration, element, problem, quiet, show, sizes, table } from "./view.js";

const OPEN_AT_FIRST = 4; // Only the plans that are open are asked for.
const PLAN_MILLISECONDS = 10_000; // A model's plan is long, so it is asked for less often than the other reports.
const LONGEST_KERNELS = 3;
const plans = new Map(); // by the pipeline's name: `plan`, or the error that came in its place, and when it is `due`

export function setUpPipelines(afterOpening) {
  // The event does not bubble, so it is caught on its way down.
  byId("pipelines").addEventListener("toggle", ({ target }) => target.open && afterOpening(), { capture: true });
}

export async function loadPipelines() {
  const { pipelines, not_loaded: notLoaded = [] } = await getJson("pipelines");
  const draw = () =>
    show(
      byId("pipelines"),
      notLoaded.map(({ name, error }) => card(name, badge("not loaded", "bad"), problem(error))),
      pipelines.map(pipelineCard),
      pipelines.length + notLoaded.length === 0 && quiet("There are none. PUT /pipelines/NAME stores one."),
    );
  draw();
  const open = [...byId("pipelines").querySelectorAll("details[open]")].map((details) => details.dataset.key);
  for (const name of plans.keys()) if (!open.includes(name)) plans.delete(name);
  for (const name of open) {
    if (plans.get(name)?.due > Date.now()) continue;
    const plan = await getJson(`pipelines/${name}/plan`).catch((error) => error);
    if (plan instanceof NoAnswerError) throw plan;
    plans.set(name, { plan, due: Date.now() + PLAN_MILLISECONDS });
  }
  draw();
}

const card = (name, state, ...content) =>
  element("article", { "data-key": name, "aria-label": name }, element("h3", {}, name, " ", state), ...content);

const typed = (types) =>
  Object.entries(types).map(([name, { dtype, shape }]) => `${name}: ${dtype} [${shape.join(", ")}]`);

function pipelineCard(pipeline, position) {
  const isReady = pipeline.state === "ready";
  const facts = [
    ["Inputs", typed(pipeline.inputs)],
    ["Sizes", Object.entries(pipeline.sizes ?? {}).map(([name, size]) => `${name} = ${size}`)],
    ["Outputs", typed(pipeline.output_types)],
    ["Resident tensors", pipeline.refs],
    ["Pipelines", pipeline.pipelines],
    ["Weights", pipeline.bytes ? [bytes(pipeline.bytes)] : []],
  ];
  const listed = facts
    .filter(([, items]) => items.length)
    .map(([term, items]) => element("div", {}, element("dt", {}, term), items.map((item) => element("dd", {}, item))));
  const details = { "data-key": pipeline.name, ...(position < OPEN_AT_FIRST && { open: "" }) };
  return card(
    pipeline.name,
    badge(pipeline.state, isReady ? "good" : "bad"),
    pipeline.reason && problem(pipeline.reason),
    element("dl", {}, listed),
    isReady && element("details", details, element("summary", {}, "Plan"), planOf(pipeline.name)),
  );
}

const figure = ({ predicted_seconds: seconds, basis }) => `${duration(seconds)} (${basis})`;
const alternative = (kernel, other) => `${other.backend === kernel.backend ? other.variant : other.backend}: ${figure(other)}`;

function planOf(name) {
  const plan = plans.get(name)?.plan;
  if (!plan) return quiet("Loading…");
  if (plan instanceof Error) return problem(plan.message);
  const columns = [
    ["Kernel", (row) => row.group ?? "transfer"],
    ["Runs on", (row) => row.backend ?? `${row.source} to ${row.target}`],
    ["Time", (row) => duration(row.predicted_seconds), "number"],
    ["Basis", (row) => row.basis],
    ["Result", (row) => (row.group ? `${row.dtype} ${sizes(row.shape)}` : bytes(row.bytes))],
    ["Alternatives", (row) => row.alternatives?.map((other) => alternative(row, other)).join(", ")],
    ["Why there", (row) => row.reason],
  ];
  const kernels = plan.actions.filter((action) => action.group);
  // A model's layers repeat, and so do their notes.
  const notes = new Set(kernels.flatMap((kernel) => kernel.notes.map((note) => `${kernel.group}: ${note}`)));
  return [
    element("p", {}, `${figure(plan)}; ${plan.reason}.`, kernels.length > LONGEST_KERNELS && longest(kernels)),
    ...[...(plan.notes ?? []), ...notes].map((note) => element("p", { class: "warning" }, note)),
    table(`${counted(kernels.length, "kernel")}, in order`, columns, plan.actions, { name: `plan ${name}` }),
  ];
}

function longest(kernels) {
  const totals = new Map();
  for (const { group, predicted_seconds: seconds } of kernels) totals.set(group, (totals.get(group) ?? 0) + seconds);
  const first = [...totals].sort((a, b) => b[1] - a[1]).slice(0, LONGEST_KERNELS);
  return ` The most time goes to ${first.map(([group, seconds]) => `${group} (${duration(seconds)})`).join(", ")}.`;
}
