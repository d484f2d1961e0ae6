// Shows /openapi.json, with a form that tries each call.

import { call, send, signIn } from "./client.js";
import { byId, make, visible } from "./dom.js";

const MAX_SHOWN = 100_000;

await signIn();
const api = await call("GET", "/openapi.json");

const resolved = (schema) => (schema?.$ref ? api.components.schemas[schema.$ref.split("/").pop()] : schema);
const prose = (text = "") => text.split("`").map((piece, at) => (at % 2 ? make("code", {}, piece) : piece));
const paragraphs = (text = "") => text.split("\n\n").map((each) => make("p", {}, prose(each)));

function typeOf(given) {
  const schema = resolved(given);
  if (schema.anyOf) return schema.anyOf.map(typeOf).join(" | ");
  const values = schema.enum ?? ("const" in schema && [schema.const]);
  if (values) return values.map((value) => JSON.stringify(value)).join(" | ");
  if (schema.items) return `[${typeOf(schema.items)}]`;
  return schema.properties ? `{${Object.keys(schema.properties).join(", ")}}` : (schema.type ?? "any");
}

function table(title, rows) {
  const cells = ([name, schema, about, isNeeded]) => make("tr", {},
    make("th", {}, make("code", {}, name), isNeeded && make("span.quiet", {}, " required")),
    make("td.type", {}, typeOf(schema)), make("td", {}, prose(about)));
  return rows.length > 0 && make("table", {}, make("caption", {}, title), rows.map(cells));
}

function fields(title, content, { isRequest = false } = {}) {
  const whole = resolved(content?.["application/json"]?.schema);
  const { properties = {}, required = [] } = resolved(whole?.items ?? whole?.anyOf?.[0] ?? whole) ?? {};
  return table(whole?.items ? `${title}: a list of` : title, Object.entries(properties).map(
    ([name, schema]) => [name, schema, schema.description, isRequest && required.includes(name)]));
}

function trial(method, path, { parameters = [], requestBody }) {
  const inputs = parameters.map(({ name, required }) => make("input", { name, required }));
  const schema = resolved(requestBody?.content["application/json"]?.schema);
  const example = schema ? JSON.stringify(schema.examples?.[0] ?? {}) : "";
  const body = requestBody && make("textarea", { value: example, rows: 3, spellcheck: false });
  const answer = make("pre", { role: "status" });
  let sending;
  async function onsubmit(event) {
    event.preventDefault();
    sending?.abort();
    const { signal } = (sending = new AbortController());
    const [query, inPath] = [new URLSearchParams(), {}];
    inputs.forEach(({ name, value }, at) => {
      if (parameters[at].in === "path") inPath[name] = encodeURIComponent(value);
      else if (value) query.set(name, value);
    });
    const address = `${path.replace(/{(\w+)}/g, (_, name) => inPath[name])}?${query}`;
    try {
      const reply = await send(method, address, { body: body?.value, signal });
      const reader = reply.body.pipeThrough(new TextDecoderStream()).getReader();
      answer.textContent = `${reply.status} ${reply.statusText}\n`;
      for (let read, room = MAX_SHOWN; room > 0 && !(read = await reader.read()).done; ) {
        answer.append(visible(read.value.slice(0, room), "\n\t"));
        room -= read.value.length;
      }
      reader.cancel();
    } catch (error) {
      if (!signal.aborted) answer.textContent = error.message;
    }
  }
  return make("form", { onsubmit }, inputs.map((input) => make("label", {}, input.name, input)),
    body && make("label.wide", {}, "body", body), make("button.primary", {}, "Send"), answer);
}

function operation(method, path, about) {
  const reply = Object.entries(about.responses).find(([status]) => status.startsWith("2"))[1];
  const parameters = (about.parameters ?? []).map((each) => [each.name, each.schema, each.description, each.required]);
  return make("details", {},
    make("summary", {}, make(`span.method.${method}`, {}, method), make("code", {}, path), make("span.quiet", {}, about.summary)),
    paragraphs(about.description), table("Parameters", parameters),
    fields("Body", about.requestBody?.content, { isRequest: true }), fields("Reply", reply.content),
    trial(method, path, about));
}

const file = URL.createObjectURL(new Blob([JSON.stringify(api, null, 2)], { type: "application/json" }));
byId("app").append(
  make("header", {}, make("h1", {}, api.info.title), make("a", { href: "/" }, "Review page"),
    make("a", { href: file, download: "openapi.json" }, "openapi.json")),
  ...paragraphs(api.info.description),
  ...Object.entries(api.paths).flatMap(([path, methods]) =>
    Object.entries(methods).map(([method, about]) => operation(method.toUpperCase(), path, about))),
);
