// The pane that shows the current change.

import { call } from "./client.js";
import { byId, count, make, visible } from "./dom.js";
import { KINDS } from "./tree.js";

const STYLES = { "+": "added", "-": "removed", " ": "same", "@": "hunk", "!": "remark" };
// The browser lays out only the blocks in sight.
const BLOCK = 100;
const pane = byId("diff");
let loading;

export function showMessage(title, words = "") {
  loading?.abort();
  pane.replaceChildren(make("div.empty", {}, make("h2", {}, title), make("p", {}, visible(words))));
}

function line([mark, old, fresh, pieces]) {
  const text = pieces.map(([style, piece]) => (style ? make(`span.${style}`, {}, piece) : piece));
  const element = make(`div.line.${STYLES[mark]}`, {}, make("span.number-of", {}, old || ""),
    make("span.number-of", {}, fresh || ""), make("span.mark", {}, "+-".includes(mark) && mark));
  const code = element.appendChild(make("code"));
  for (const piece of text) code.append(piece);
  return element;
}

function blocks(rows) {
  return Array.from({ length: Math.ceil(rows.length / BLOCK) }, (_, at) => {
    const some = rows.slice(at * BLOCK, (at + 1) * BLOCK);
    const block = make("div.block", {}, some.map(line));
    block.style.containIntrinsicHeight = `auto ${some.length * 20}px`;
    return block;
  });
}

function notes(item) {
  const note = (style, title, words) => make(`div.note.${style}`, {}, make("strong", {}, title), " ", words);
  const wayOut = item.forceable ? " Tick it to overwrite the host's version." : "";
  return [
    item.risk && note("risky", "Risky:", `${item.risk}. Once applied, it acts outside the sandbox.`),
    item.obstacle && note("conflict", item.forceable ? "Conflict:" : "Cannot be applied:", `${item.obstacle}.${wayOut}`),
    item.lost && note("conflict", "The host's work in these goes:", item.lost.join(", ")),
    ...(item.switches ?? []).map((words) => note("", "Branch:", `${words}.`)),
    item.committed && note("", "Committed:", "unless this is ticked, the commits arrive without it."),
    item.stays && note("", "Stays in the workspace:", `${item.stays}.`),
    item.merged && note("", "Merge:", "the host has edited this too, and both edits will be kept."),
  ];
}

// `address` is that of the listing which the node came from. Resolves to false if that is gone.
export async function showNode(node, address) {
  const { item } = node;
  if (!item) {
    showMessage(node.name, count(node.total, "change"));
    return true;
  }
  loading?.abort();
  const { signal } = (loading = new AbortController());
  const tally = make("span.tally");
  const heading = make("header", {},
    make("h2", {}, item.from ? `${item.from} → ${item.path}` : item.label ?? item.path),
    make("span.quiet", {}, [!item.label && KINDS[item.kind], item.remark].filter(Boolean).join(", ")), tally);
  pane.replaceChildren(heading, ...notes(item).filter(Boolean));
  pane.scrollTop = 0;
  try {
    await new Promise((resolve) => setTimeout(resolve, 30)); // A held key asks for no diffs.
    const { files, is_cut: isCut } = await call("GET", `${address}/${item.index}`, undefined, { signal });
    const marked = (mark) => files.flatMap(({ rows }) => rows).filter((row) => row[0] === mark).length;
    const [added, removed] = [marked("+"), marked("-")];
    if (isCut) tally.append(make("span.M", {}, "only the start is shown"));
    else if (added || removed) tally.append(make("span.A", {}, `+${added}`), " ", make("span.D", {}, `−${removed}`));
    for (const { title, rows } of files) pane.append(title && make("h3", {}, title), ...blocks(rows));
  } catch (error) {
    if (error.status === 410) return false;
    if (!signal.aborted) pane.append(make("div.note.conflict", {}, visible(error.message)));
  }
  return true;
}
