// The latest events of a workspace, as they happen.

import { batches } from "./client.js";
import { appending, byId, commandLine, make, visible } from "./dom.js";

const MOST = 500;
const ALARMING = ["denied", "limit", "dropped"];
const log = byId("events");
let following;

function spelled(value) {
  if (Array.isArray(value)) return commandLine(value);
  return visible(typeof value === "string" ? value : JSON.stringify(value));
}

function row({ time, kind, ...details }) {
  const facts = Object.entries(details).filter(([, value]) => value !== null && value !== false);
  const isAlarming = ALARMING.includes(kind) || (kind === "exit" && details.status);
  return make("div.event", {},
    make("time.quiet", {}, new Date(time * 1000).toLocaleTimeString("en-GB")),
    make(isAlarming ? "strong.D" : "strong", {}, visible(kind)),
    make("span", {}, facts.flatMap(([name, value]) =>
      [make("span.quiet", {}, `${visible(name)} `), `${spelled(value).slice(0, 2000)}  `])));
}

// With no id, it only stops following.
export async function followEvents(id, onEvent) {
  following?.abort();
  const { signal } = (following = new AbortController());
  log.replaceChildren();
  if (!id) return;
  const address = `/api/sandboxes/${id}/events?follow=true&last=${MOST}`;
  try {
    for await (const batch of batches("GET", address, undefined, { signal })) {
      appending(log, () => {
        log.append(...batch.slice(-MOST).map(row));
        while (log.childElementCount > MOST) log.firstChild.remove();
      });
      batch.forEach(onEvent);
    }
  } catch (error) {
    if (!signal.aborted) log.append(make("p.quiet", {}, visible(error.message)));
  }
}
