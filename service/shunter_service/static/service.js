// Requests to the service. The key is asked for when one is refused, and is kept until the tab closes.

import { element } from "./view.js";

const STORED_AS = "shunter-key";
let asking = null;

export const storedKey = () => sessionStorage.getItem(STORED_AS);

// A header holds bytes, and the service takes the key as UTF-8.
const asBytes = (text) => String.fromCharCode(...new TextEncoder().encode(text));

export async function request(path, options = {}) {
  for (;;) {
    const key = storedKey();
    const headers = { ...options.headers, ...(key && { Authorization: `Bearer ${asBytes(key)}` }) };
    const answer = await fetch(path, { ...options, headers, cache: "no-store" });
    if (answer.ok) return answer;
    if (answer.status !== 401) {
      const body = await answer.json().catch(() => ({}));
      throw new Error(body.error ?? `the service answered ${answer.status}`);
    }
    if (key === storedKey()) await (asking ??= askForKey(Boolean(key)));
  }
}

export const getJson = async (path) => (await request(path)).json();

function askForKey(wasWrong) {
  const input = element("input", { type: "password", required: "", autocomplete: "off" });
  const form = element(
    "form",
    { class: "key" },
    element("p", { role: "alert" }, wasWrong ? "That key was refused." : "This service needs its key."),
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
