// One workspace's changes: loading, filtering, and applying what is ticked.

import { call } from "./client.js";
import { showMessage, showNode } from "./diff.js";
import { ask, byId, count, make, number, pathList, tell } from "./dom.js";
import { canTick, isFlagged, itemsOf } from "./model.js";
import { Tree } from "./tree.js";

const FLAGS = { risky: (item) => item.risk, conflict: (item) => item.obstacle };
const filter = byId("filter");
let id, listing, loading, only;
let items = [];

export const tree = new Tree(byId("tree"), {
  async onSelect(node) {
    if (!node) return;
    if (!(await showNode(node, `/page/${id}/changes/${listing.revision}`))) load();
  },
  onTick({ item }) {
    if (item && !canTick(item)) tell(`This cannot be applied: ${item.obstacle}.`);
    sumUp();
  },
  onEnter: () => byId("diff").focus(),
});

function sumUp() {
  const ticked = items.filter((item) => item.ticked).length;
  byId("counts").textContent = listing ? `${number(ticked)} of ${number(items.length)} ticked` : "";
  byId("apply").textContent = ticked ? `Apply ${count(ticked, "change")}` : "Apply";
  byId("apply").disabled = !ticked;
  byId("undo").hidden = !listing?.can_undo;
  for (const [flag, has] of Object.entries(FLAGS)) {
    const amount = items.filter(has).length;
    const textContent = flag === "risky" ? `${number(amount)} risky` : count(amount, flag);
    Object.assign(byId(`only-${flag}`), { textContent, hidden: !amount, ariaPressed: only === flag });
  }
}

function narrow() {
  if (!listing) return;
  if (only && !items.some(FLAGS[only])) only = null;
  const wanted = filter.value.toLowerCase();
  const shown = items.filter((item) =>
    (!only || FLAGS[only](item)) && (!wanted || item.path.toLowerCase().includes(wanted)));
  tree.show(shown, listing.groups, { isFiltered: Boolean(only || wanted) });
  if (!items.length) showMessage("No changes", "This workspace holds nothing that differs from what it started with.");
  else if (!shown.length) showMessage("No path matches");
  sumUp();
}

export function showChanges(workspace) {
  loading?.abort();
  [id, listing, only, items, filter.value] = [workspace?.id, null, null, [], ""];
  byId("stale").hidden = byId("warning").hidden = true;
  tree.clear();
  sumUp();
  showMessage("Comparing…");
  if (id) load();
}

export async function load() {
  loading?.abort();
  const { signal } = (loading = new AbortController());
  try {
    listing = await call("GET", `/page/${id}/changes`, undefined, { signal });
  } catch (error) {
    if (!signal.aborted) showMessage("This workspace cannot be shown", error.message);
    return;
  }
  // A tick on something flagged was for the version that was read, so it does not carry over.
  const keyOf = ({ group, path }) => `${group} ${path}`;
  const chosen = new Map(items.filter((item) => item.isChosen).map((item) => [keyOf(item), item.ticked]));
  items = itemsOf(listing);
  for (const item of items) {
    if (!chosen.has(keyOf(item)) || isFlagged(item)) continue;
    Object.assign(item, { ticked: chosen.get(keyOf(item)), isChosen: true });
  }
  byId("stale").hidden = true;
  Object.assign(byId("warning"), { hidden: !listing.warning, textContent: listing.warning });
  narrow();
}

// The list stays as it was read, so that nothing changes unseen under a reviewer's ticks.
export function notice({ kind, time }) {
  if (!listing || time < listing.time || !["exit", "apply", "undo", "rollback"].includes(kind)) return;
  if (items.length) byId("stale").hidden = false;
  else load();
}

// Resolves to the request, or to null if the reviewer thinks better of it.
export async function confirmApply(isRunning) {
  const ticked = items.filter((item) => item.ticked);
  const request = { revision: listing.revision, picked: ticked.map((item) => item.index) };
  const section = (title, some, reason) => some.length > 0 &&
    make("div", {}, make("h3", {}, title), pathList(some.map((item) => [item.path, reason(item)])));
  const left = items.filter((item) => item.outside && !item.ticked).length;
  const commits = ticked.filter((item) => item.label);
  const rejected = commits.length ? items.filter((item) => item.committed && !item.ticked) : [];
  const lost = ticked.flatMap((item) => item.lost ?? []).map((path) => [path, ""]);
  const body = [
    make("p", {}, "Undo takes this back.", isRunning && " The sandbox is stopped and started again, which ends its processes."),
    listing.warning && make("p.problem", {}, listing.warning),
    left > 0 && make("p", {}, `The workspace keeps ${count(left, "change")} outside the project.`),
    section("These act outside the sandbox later", ticked.filter(FLAGS.risky), FLAGS.risky),
    section("These lie outside the project", ticked.filter((item) => item.outside && !item.risk), () => ""),
    section("These overwrite work done on the host", ticked.filter(FLAGS.conflict), FLAGS.conflict),
    lost.length > 0 && make("div", {}, make("h3", {}, "The host's version of these files goes"), pathList(lost, Infinity)),
    section("These arrive in git", commits, (item) => [item.label, ...(item.switches ?? [])].join("; ")),
    section("These are left out of the commits", rejected, () => ""),
    section("These stay in the workspace", ticked.filter((item) => item.stays), (item) => item.stays),
    section("These are deleted", ticked.filter((item) => item.kind === "D"), (item) => item.remark ?? ""),
  ];
  const careful = ticked.some(isFlagged) || Boolean(listing.warning);
  const title = `Apply ${count(ticked.length, "change")} to the host?`;
  return (await ask(title, body, "Apply", { careful })) ? request : null;
}

filter.oninput = narrow;
filter.onkeydown = (event) => {
  if (!["Enter", "ArrowDown"].includes(event.key)) return;
  event.preventDefault();
  tree.element.focus();
};
byId("refresh").onclick = byId("refresh-now").onclick = load;
for (const flag of Object.keys(FLAGS)) {
  byId(`only-${flag}`).onclick = () => {
    only = only === flag ? null : flag;
    narrow();
  };
}
