// The changes as a tree of directories, with what is ticked. It knows nothing of the document.

const MAX_UNFOLDED = 200;
const FOLDED_GROUPS = ["dependencies", "scratch"];

export function itemsOf(listing) {
  return listing.items.map(([group, path, kind, ticked, more], index) =>
    ({ index, group, path, kind, ticked: Boolean(ticked), ...more }));
}

export const isFlagged = (item) => Boolean(item.risk || item.obstacle);
export const canTick = (item) => !item.obstacle || Boolean(item.forceable);

function directory(name, key, parent) {
  const made = { name, key, parent, children: [], total: 0, ticked: 0, risky: 0, conflicts: 0 };
  parent?.children.push(made);
  return made;
}

// `groups` maps each group to its title, in order. Returns one directory for each that has items.
export function build(items, groups) {
  const tops = Object.entries(groups).map(([key, title]) => directory(title, key));
  const directories = new Map(tops.map((top) => [top.key, top]));
  const reach = (key) => {
    const missing = [];
    for (; !directories.has(key); key = key.slice(0, key.lastIndexOf("/"))) missing.push(key);
    let above = directories.get(key);
    for (const each of missing.reverse()) {
      above = directory(each.slice(each.lastIndexOf("/") + 1), each, above);
      directories.set(each, above);
    }
    return above;
  };
  for (const item of items) {
    const key = `${item.group}/${item.path}`;
    const cut = key.lastIndexOf("/");
    const parent = reach(key.slice(0, cut));
    parent.children.push({ name: item.label ?? key.slice(cut + 1), key: `${key}\0`, parent, item });
    for (let above = parent; above; above = above.parent) {
      above.total++;
      above.ticked += item.ticked;
      above.risky += Boolean(item.risk);
      above.conflicts += Boolean(item.obstacle);
    }
  }
  for (const each of directories.values()) tidy(each);
  return tops.filter((top) => top.total);
}

// A directory that holds only one directory shares its row. Directories come before files.
function tidy(node) {
  while (node.parent && node.children.length === 1 && !node.children[0].item) {
    const [only] = node.children;
    Object.assign(node, { name: `${node.name}/${only.name}`, children: only.children });
    for (const child of node.children) child.parent = node;
    only.children = [];
  }
  node.children.sort((a, b) => Boolean(a.item) - Boolean(b.item));
}

export function startsOpen(node) {
  if (node.risky || node.conflicts) return true;
  return node.parent ? node.total <= MAX_UNFOLDED : !FOLDED_GROUPS.includes(node.key);
}

// The nodes in the order of their rows, going into the directories that `isOpen` says.
export function flatten(tops, isOpen) {
  const found = [];
  const pending = [...tops].reverse();
  for (let node; (node = pending.pop()); ) {
    node.depth = node.parent ? node.parent.depth + 1 : 0;
    found.push(node);
    if (node.item || !isOpen(node)) continue;
    for (let at = node.children.length; at--; ) pending.push(node.children[at]);
  }
  return found;
}

// A directory ticks nothing that is risky or in conflict: each of those takes a tick of its own.
// One that holds changes to the project ticks nothing outside it.
export function toggle(node) {
  const leaves = flatten([node], () => true).filter((each) => each.item);
  const hasOwn = leaves.some(({ item }) => !item.outside);
  const plain = leaves.filter(({ item }) =>
    node.item ? canTick(item) : !isFlagged(item) && !(hasOwn && item.outside));
  const ticks = plain.some(({ item }) => !item.ticked);
  for (const leaf of ticks ? plain : leaves) {
    if (leaf.item.ticked === ticks) continue;
    Object.assign(leaf.item, { ticked: ticks, isChosen: true });
    for (let above = leaf.parent; above; above = above.parent) above.ticked += ticks ? 1 : -1;
  }
}
