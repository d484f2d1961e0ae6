// The review page: the list of workspaces, the buttons that act on one, and the keys.

import { confirmApply, load, notice, showChanges, tree } from "./changes.js";
import { call, Refusal, signIn } from "./client.js";
import { showConsole, startConsole } from "./console.js";
import { ask, byId, commandLine, count, make, offerThemes, pathList, tell, visible } from "./dom.js";
import { followEvents } from "./events.js";

const LOOK_AGAIN = 2000;
let workspaces = [];
let current, drawn, isBusy;
let asked = 0;

const wanted = () => new URLSearchParams(location.hash.slice(1)).get("workspace");
const choose = (id) => (location.hash = `workspace=${id}`);
const titleOf = (workspace) => workspace.name ?? workspace.id;
const commandOf = ({ command }) => (String(command) === "(serve)" ? "" : commandLine(command));

function age(created) {
  const seconds = Date.now() / 1000 - created;
  const [unit, length] = [["d", 86400], ["h", 3600], ["m", 60]].find((each) => seconds >= each[1]) ?? [];
  return unit ? `${Math.floor(seconds / length)}${unit}` : "now";
}

function entry(workspace) {
  const { id, running, project } = workspace;
  return make("a", { href: `#workspace=${id}`, id: `link-${id}`, ariaCurrent: id === current?.id },
    make(running ? "span.title.running" : "span.title", {}, titleOf(workspace)),
    make("span.quiet", {}, age(workspace.created)),
    make("span.what", {}, commandOf(workspace) || visible(project?.split("/").pop() ?? "")));
}

function drawList() {
  const key = JSON.stringify([current?.id, workspaces, workspaces.map((each) => age(each.created))]);
  if (key === drawn) return;
  drawn = key;
  const focused = document.activeElement.id;
  const section = (title, some) => (some.length ? [make("h2", {}, title), ...some.map(entry)] : []);
  byId("workspaces").replaceChildren(
    ...section("Running", workspaces.filter((each) => each.running)),
    ...section("Kept", workspaces.filter((each) => !each.running)));
  if (focused.startsWith("link-")) byId(focused)?.focus();
}

function draw() {
  const before = current?.id;
  const find = (id) => workspaces.find((each) => each.id === id);
  current = find(wanted()) ?? find(before) ?? workspaces[0];
  byId("workspace").hidden = !current;
  byId("nothing").hidden = Boolean(current);
  document.title = current ? `${titleOf(current)} · Chimera` : "Chimera";
  drawList();
  if (current?.id !== before) {
    showChanges(current);
    follow();
  }
  if (!current) return;
  if (current.id !== before) showConsole(current.id);
  const { id, name, project, running, held } = current;
  const place = project?.startsWith(`${session.home}/`) ? `~${project.slice(session.home.length)}` : project;
  byId("name").textContent = titleOf(current);
  byId("state").textContent = running ? "running" : "kept";
  byId("state").classList.toggle("live", running);
  byId("origin").textContent = [name && id, visible(place ?? ""), commandOf(current)].filter(Boolean).join("  ·  ");
  byId("stop").hidden = !held;
}

// A browser allows a host only six connections, so a tab that is out of sight holds none.
const follow = () => followEvents(!document.hidden && current?.id, notice);

async function look() {
  const turn = ++asked;
  const found = (await call("GET", "/api/workspaces")).reverse();
  if (turn !== asked) return;
  workspaces = found.sort((a, b) => b.running - a.running);
  draw();
}

async function keepLooking() {
  try {
    if (!document.hidden) await look();
  } catch (error) {
    if (!(error instanceof Refusal) || error.status === 401) {
      const words = "Start it again, and open the address that it prints. Your workspaces are kept.";
      byId("app").hidden = true;
      document.body.append(make("div.gate", {}, make("h1", {}, "The gateway has stopped"), make("p", {}, words)));
      return;
    }
    tell(error.message);
  }
  setTimeout(keepLooking, LOOK_AGAIN);
}

function onClick(id, failure, action) {
  byId(id).onclick = async () => {
    if (isBusy) return;
    isBusy = true;
    try {
      await action(current);
    } catch (error) {
      const paths = Object.entries(error.paths ?? {});
      await ask(failure, [make("p", {}, visible(error.message)), pathList(paths)], "", { cancel: "Close" });
    }
    isBusy = false;
    await look();
  };
}

async function change(id, doing, path, request, done) {
  tell(doing);
  try {
    const reply = await call("POST", path, request);
    tell([done(reply), ...reply.notes.map((note) => `${note[0].toUpperCase()}${note.slice(1)}.`)].join(" "));
  } catch (error) {
    tell("");
    throw error;
  } finally {
    if (id === current?.id) load();
  }
}

onClick("apply", "Cannot apply", async ({ id, running }) => {
  const request = await confirmApply(running);
  const done = () => `Applied ${count(request.picked.length, "change")}.`;
  if (request) await change(id, "Applying…", `/page/${id}/apply`, request, done);
});
onClick("undo", "Cannot undo", async ({ id, running }) => {
  const words = ["The host gets back what the last apply replaced, and the changes return to the workspace.",
    running && " The sandbox is stopped and started again, which ends its processes."];
  if (!(await ask("Undo the last apply?", make("p", {}, words), "Undo"))) return;
  await change(id, "Undoing…", `/api/sandboxes/${id}/undo`, undefined, () => "The apply was undone.");
});
onClick("discard", "The workspace was not discarded", async (workspace) => {
  const words = workspace.rm
    ? "All its changes are deleted for good. The host stays as it is."
    : "The host stays as it is. A workspace with unapplied changes goes to the trash, and for seven days " +
      `"chimera workspace restore ${workspace.id}" brings it back. Any other is deleted, with its undo record.`;
  if (!(await ask(`Discard ${titleOf(workspace)}?`, make("p", {}, words), "Discard", { careful: true }))) return;
  await call("DELETE", `/api/workspaces/${workspace.id}`);
  tell(`Discarded ${titleOf(workspace)}.`);
});
onClick("stop", "The sandbox was not stopped", async ({ id, rm }) => {
  const words = make("p", {}, "This sandbox discards its workspace when it ends.");
  if (rm && !(await ask("Stop and discard?", words, "Stop", { careful: true }))) return;
  await call("DELETE", `/api/sandboxes/${id}`);
  await look();
  if (current?.id === id && current.running) tell(`It was started elsewhere. End it with: chimera stop ${id}`);
});
onClick("new", "No sandbox was started", async () => {
  choose((await call("POST", "/api/sandboxes", {})).id);
  await look();
  showPanel("console");
});

function showPanel(name, focus = name === "console" ? "command" : name) {
  for (const each of ["console", "events"]) {
    byId(each).hidden = each !== name;
    byId(`${each}-tab`).ariaSelected = each === name;
  }
  for (const log of ["events", "outputs"].map(byId)) log.scrollTop = log.scrollHeight;
  byId(focus).focus();
}

function step(by) {
  const next = workspaces[workspaces.indexOf(current) + by];
  if (next) choose(next.id);
}

const inTree = (action) => () => (tree.element.focus(), action?.());
const KEYS = [
  ["↑ ↓ j k", "move in the tree"],
  ["← →", "fold and unfold"],
  ["Space", "tick or untick"],
  ["Enter", "go to the diff"],
  ["Escape", "go to the tree", inTree()],
  ["n", "next risky change or conflict", inTree(() => tree.nextFlagged())],
  ["/", "filter", () => byId("filter").focus()],
  ["r", "refresh", load],
  ["a", "apply what is ticked", () => byId("apply").click()],
  ["c", "console", () => showPanel("console")],
  ["e", "events", () => showPanel("events")],
  ["[", "previous workspace", () => step(-1)],
  ["]", "next workspace", () => step(1)],
  ["?", "this list", showKeys],
];

function showKeys() {
  const rows = KEYS.flatMap(([keys, about]) =>
    [make("dt", {}, keys.split(" ").map((key) => make("kbd", {}, key))), make("dd", {}, about)]);
  ask("Keys", make("dl", {}, rows), "", { cancel: "Close" });
}

function press(event) {
  const isTyping = event.target.matches("input") && event.key !== "Escape";
  const isModified = event.metaKey || event.ctrlKey !== event.altKey; // Both together are AltGr.
  if (!current || isTyping || isModified || document.querySelector("dialog")) return;
  const action = KEYS.find(([key]) => key === event.key)?.[2];
  if (action) event.preventDefault();
  action?.();
}

const session = await signIn();
byId("new").hidden = !session.creates;
byId("help").onclick = showKeys;
for (const [name, other] of [["console", "events"], ["events", "console"]]) {
  byId(`${name}-tab`).onclick = () => showPanel(name);
  byId(`${name}-tab`).onkeydown = ({ key }) => {
    if (key === "ArrowLeft" || key === "ArrowRight") showPanel(other, `${other}-tab`);
  };
}
offerThemes(byId("theme"));
startConsole((id) => id === current?.id && load());
addEventListener("keydown", press);
addEventListener("hashchange", draw);
document.addEventListener("visibilitychange", follow);
await keepLooking();
tree.element.focus();
