// The form that runs an op and shows the decision.

import { request } from "./service.js";
import { byId, count, duration, element, problem, quiet, show, sizes, table } from "./view.js";

const MOST_CHARACTERS = 2000;
let latest = null;

export function setUpRun(description, afterRun) {
  const examples = new Map();
  const families = new Map();
  for (const [path, { post }] of Object.entries(description.paths)) {
    const [, op] = path.match(/^\/tensor\/(\w+)$/) ?? [];
    if (!op) continue;
    examples.set(op, post.requestBody.content["application/json"].example);
    const [family] = post.tags;
    if (!families.has(family)) families.set(family, element("optgroup", { label: family }));
    families.get(family).append(element("option", { value: op, title: post.summary }, op));
  }
  const showExample = () => {
    const fields = Object.entries(examples.get(byId("op").value));
    byId("arguments").value = `{${fields.map(([name, value]) => `"${name}": ${JSON.stringify(value)}`).join(",\n ")}}`;
  };
  byId("op").replaceChildren(...families.values());
  showExample();
  byId("op").addEventListener("change", showExample);
  byId("run").addEventListener("submit", async (event) => {
    event.preventDefault();
    const [op, body] = [byId("op").value, byId("arguments").value];
    // Nobody will see the earlier answer, so its work is stopped, unless its result is to be stored.
    if (latest && !latest.body.includes('"store"')) latest.control.abort();
    const call = (latest = { op, body, control: new AbortController() });
    const showOutcome = (content) => call === latest && show(byId("outcome"), element("h3", {}, op), content);
    showOutcome(quiet("Running…"));
    showOutcome(await run(call).catch((error) => problem(error.message)));
    afterRun();
  });
}

async function run({ op, body, control }) {
  const query = new URLSearchParams({ explain: true, backend: byId("backend").value });
  const options = { method: "POST", body, headers: { "Content-Type": "application/json" }, signal: control.signal };
  const text = await (await request(`tensor/${op}?${query}`, options)).text();
  const answer = JSON.parse(text);
  const columns = [
    ["Backend", (row) => (row.backend === answer.decision.backend ? element("strong", {}, row.backend) : row.backend)],
    ["Kernel", (row) => duration(row.kernel_seconds), "number"],
    ["Transfer", (row) => duration(row.transfer_seconds), "number"],
    ["Basis", (row) => row.evidence],
    ["Variant", (row) => row.variant],
  ];
  // The values come first. They are shown as they were sent, since JavaScript would round a large int64.
  const values = text.slice(1, text.indexOf('"shape"')).replace(/,\s*$/, "") || JSON.stringify(answer.stored);
  return [
    element("p", {}, `Ran on ${answer.backend} in ${duration(answer.seconds)} (${count(answer.cycles)} cycles)`),
    element("p", {}, answer.decision.reason),
    answer.decision.candidates.length > 0 && table("Candidates", columns, answer.decision.candidates),
    quiet(`${answer.dtype}, ${sizes(answer.shape)}`),
    element("pre", {}, values.slice(0, MOST_CHARACTERS), values.length > MOST_CHARACTERS && "…"),
  ];
}
