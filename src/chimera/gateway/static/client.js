// Calls to the gateway, and getting the token for them.
//
// It is kept in the tab's session storage. A cookie would go to every port of this host, and so
// to any server that a guest starts.

import { byId, make } from "./dom.js";

export class Refusal extends Error {
  constructor(status, { error, paths }) {
    super(error);
    Object.assign(this, { status, paths: paths ?? {} });
  }
}

export function send(method, path, { body, signal, token = sessionStorage.getItem("token") } = {}) {
  return fetch(path, { method, body, signal, headers: { Authorization: `Bearer ${token}` } });
}

async function checked(method, path, content, options) {
  const reply = await send(method, path, { ...options, body: JSON.stringify(content) });
  if (reply.ok) return reply;
  throw new Refusal(reply.status, await reply.json().catch(() => ({ error: reply.statusText })));
}

export async function call(method, path, content, options) {
  const reply = await checked(method, path, content, options);
  return reply.status === 204 ? null : reply.json();
}

// Yields the objects of a streamed reply, in lists as they arrive.
export async function* batches(method, path, content, options) {
  const reply = await checked(method, path, content, options);
  const reader = reply.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = "", read; !(read = await reader.read()).done; ) {
    const lines = (rest + read.value).split("\n");
    rest = lines.pop();
    yield lines.filter(Boolean).map((line) => JSON.parse(line));
  }
}

async function exchange(token) {
  const session = await call("POST", "/page/session", undefined, { token });
  sessionStorage.setItem("token", session.token);
  byId("app").hidden = false;
  return session;
}

function askForToken() {
  const input = make("input", { id: "token", type: "password", autocomplete: "off", required: true });
  const problem = make("p.problem", { role: "alert" });
  const form = make("form.gate", {},
    make("img", { src: "/static/icon.svg", alt: "", width: 40, height: 40 }),
    make("h1", {}, "Chimera"),
    make("label", { htmlFor: "token" }, "Enter the token that the gateway printed, or your CHIMERA_TOKEN."),
    input, make("button.primary", {}, "Open"), problem);
  document.body.append(form);
  input.focus();
  return new Promise((resolve) => {
    form.onsubmit = async (event) => {
      event.preventDefault();
      try {
        resolve(await exchange(input.value.trim()));
        form.remove();
      } catch (error) {
        problem.textContent = error.status === 401 ? "That is not the token." : error.message;
      }
    };
  });
}

export async function signIn() {
  const given = new URLSearchParams(location.hash.slice(1));
  const token = given.get("token") ?? sessionStorage.getItem("token");
  given.delete("token");
  history.replaceState(null, "", location.pathname + (String(given) && `#${given}`));
  addEventListener("hashchange", () => location.hash.includes("token=") && location.reload());
  return token ? exchange(token).catch(askForToken) : askForToken();
}
