// Requests to the service. The key is asked for when one is refused, and is kept until the tab closes.

import { element } from "./view.js";

const STORED_AS = "shunter-key";
let asking = null;

export const storedKey = () => sessionStorage.getItem(STORED_AS);

// A header holds bytes, and the service takes the key as UTF-8.
export const asBytes = (text) => String.fromCharCode(...new TextEncoder().encode(text));

// The service is stopped, suspended or out of reach.
export class NoAnswerError extends Error {
  message = "The service does not answer.";
}

// Gives the answer's body as a Blob. `seconds` bounds the wait for the service, but not the wait for a key.
export async function request(path, { seconds, ...options } = {}) {
  for (;;) {
    const key = storedKey();
    const headers = { ...options.headers, ...(key && { Authorization: `Bearer ${asBytes(key)}` }) };
    const signal = seconds ? AbortSignal.timeout(seconds * 1000) : options.signal;
    const { ok, status, body } = await exchange(path, { ...options, headers, signal, cache: "no-store" });
    if (ok) return body;
    if (status !== 401) throw new Error(await reasonFor(status, body));
    if (key === storedKey()) await askForKey(key ? "That key was refused." : "This service needs its key.");
  }
}

export const getJson = async (path, seconds = 60) => JSON.parse(await (await request(path, { seconds })).text());

async function exchange(path, options) {
  try {
    const answer = await fetch(path, options);
    return { ok: answer.ok, status: answer.status, body: await answer.blob() };
  } catch {
    throw new NoAnswerError();
  }
}

async function reasonFor(status, body) {
  // A service that has keys forbids only one thing: a change with a read key.
  if (status === 403 && storedKey()) return "This is a read key, which cannot change anything. Choose “Change key” to give another.";
  const { error } = await body.text().then(JSON.parse).catch(() => ({}));
  return error ?? `the service answered ${status}`;
}

export const askForKey = (why) => (asking ??= keyForm(why));

function keyForm(why) {
  const input = element("input", { type: "password", required: "", autocomplete: "off" });
  const form = element(
    "form",
    { class: "key" },
    element("p", { role: "alert" }, why),
    element("label", {}, "API key ", input),
    element("button", { class: "primary" }, "Use this key"),
  );
  document.querySelector("main").before(form);
  input.focus();
  return new Promise((resolve) => {
    form.addEventListener("submit", (event) => {
      event.preventDefault();
      sessionStorage.setItem(STORED_AS, input.value.trim());
      form.remove();
      asking = null;
      resolve();
    });
  });
}
