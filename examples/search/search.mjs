// Searches each tenant's documents by meaning, through a Shunter service. docs/guides/search.md is its guide.

import { createWriteStream } from "node:fs";
import { readFile, rename } from "node:fs/promises";
import { pipeline } from "node:stream/promises";
import { Tokenizer } from "@huggingface/tokenizers";

const { SHUNTER_URL = "http://127.0.0.1:8000", SHUNTER_API_KEY } = process.env;
const WIDTH = 384;
const MOST_TOKENS = 256; // The model is meant for texts no longer than this.
const NONE = -1; // the id and the tenant of a deleted row, and the id of a place that no row fills

const USAGE = `Usage: node search.mjs COMMAND
  setup                    stores the pipelines, and makes the tables that are not there
  put TENANT ID TEXT       adds a document, or replaces it
  delete TENANT ID
  find TENANT QUERY [K]    prints the id and the score of each hit
  snapshot FILE`;

const beside = (name) => readFile(new URL(name, import.meta.url));

async function send(method, path, body, headers = {}) {
  const answer = await fetch(SHUNTER_URL + path, {
    method,
    body: body === undefined || Buffer.isBuffer(body) ? body : JSON.stringify(body),
    headers: { ...headers, ...(SHUNTER_API_KEY && { Authorization: `Bearer ${SHUNTER_API_KEY}` }) },
  });
  if (answer.ok) return answer;
  throw Object.assign(new Error(`${method} ${path}: ${(await answer.json()).error}`), { status: answer.status });
}

async function run(name, inputs, sizes = {}) {
  const answer = await send("POST", `/pipelines/${name}/run`, { inputs, sizes });
  return (await answer.json()).outputs;
}

async function tokenize(text) {
  const { ids } = new Tokenizer(JSON.parse(await beside("tokenizer.json")), {}).encode(text);
  return ids.length > MOST_TOKENS ? [...ids.slice(0, MOST_TOKENS - 1), ids.at(-1)] : ids; // The last one ends the text.
}

async function setup() {
  const tables = { vectors: ["float32", [0, WIDTH]], ids: ["int64", [0]], tenants: ["int64", [0]] };
  for (const [name, [dtype, shape]] of Object.entries(tables)) {
    await send("PUT", `/tensors/${name}`, { dtype, shape, data: [] }, { "If-None-Match": "*" }).catch((error) => {
      if (error.status !== 412) throw error; // A table that exists keeps its rows.
    });
  }
  await send("PUT", "/pipelines/encoder", await beside("model.onnx"));
  for (const name of ["embed", "search", "locate"]) await send("PUT", `/pipelines/${name}`, await beside(`${name}.json`));
}

// Without a row, it appends. One request changes all three tables, so no search sees half of it.
const write = (row, vector, id, tenant) =>
  send("PATCH", row === undefined ? "/tensors" : `/tensors?row=${row}`, { vectors: [vector], ids: [id], tenants: [tenant] });

async function put(tenant, id, text) {
  const { vectors } = await run("embed", { tokens: [await tokenize(text)] });
  const { rows } = await run("locate", { tenant, id });
  await write(rows[0], vectors[0], id, tenant);
}

async function remove(tenant, id) {
  const { rows } = await run("locate", { tenant, id });
  if (!rows.length) throw new Error(`tenant ${tenant} has no document ${id}`);
  for (const row of rows) await write(row, Array(WIDTH).fill(0), NONE, NONE);
}

async function find(tenant, query, k) {
  const { hits, scores } = await run("search", { tokens: [await tokenize(query)], tenant: [[tenant]] }, { k });
  return hits[0].map((id, place) => ({ id, score: scores[0][place] })).filter(({ id }) => id !== NONE);
}

// A download that is cut does not replace the last snapshot.
async function snapshot(file) {
  await pipeline((await send("GET", "/snapshot")).body, createWriteStream(`${file}.part`));
  await rename(`${file}.part`, file);
}

// JavaScript would round a larger one.
function whole(text) {
  if (/^\d+$/.test(text) && Number.isSafeInteger(Number(text))) return Number(text);
  throw new Error(`${text} is not a whole number below 2^53`);
}

const COMMANDS = {
  setup,
  put: (tenant, id, text) => put(whole(tenant), whole(id), text),
  delete: (tenant, id) => remove(whole(tenant), whole(id)),
  async find(tenant, query, k = "10") {
    for (const { id, score } of await find(whole(tenant), query, whole(k))) console.log(id, score.toFixed(4));
  },
  snapshot,
};

try {
  const [name, ...words] = process.argv.slice(2);
  if (!Object.hasOwn(COMMANDS, name) || words.length < COMMANDS[name].length) throw new Error(USAGE);
  await COMMANDS[name](...words);
} catch (error) {
  console.error(error.cause ? `${SHUNTER_URL}: ${error.cause.message}` : error.message);
  process.exitCode = 1;
}
