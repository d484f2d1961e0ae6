// The file tree. Only the rows in sight exist as elements, so its size does not matter.

import { make, number } from "./dom.js";
import { build, canTick, flatten, isFlagged, startsOpen, toggle } from "./model.js";

const ROW = 26;
const SPARE_ROWS = 8;
export const KINDS = { A: "added", M: "modified", D: "deleted", R: "renamed", T: "replaced" };

export class Tree {
  constructor(element, { onSelect, onTick, onEnter }) {
    Object.assign(this, { element, onSelect, onTick, onEnter, tops: [], rows: [], at: -1 });
    this.opened = new Map();
    this.sheet = element.appendChild(make("div.sheet", { role: "none" }));
    element.onscroll = () => this.draw();
    element.onkeydown = (event) => this.press(event);
    element.onclick = (event) => this.click(event);
    new ResizeObserver(() => this.draw()).observe(element);
  }

  get current() {
    return this.rows[this.at];
  }

  clear() {
    this.opened.clear();
    this.at = -1;
    this.show([], {});
  }

  show(items, groups, { isFiltered = false } = {}) {
    const before = this.current?.key;
    // What a search finds is in sight, whatever was folded before.
    this.folds = isFiltered ? new Map() : this.opened;
    this.isOpen = (node) => this.folds.get(node.key) ?? (isFiltered || startsOpen(node));
    this.tops = build(items, groups);
    this.arrange();
    const same = this.rows.findIndex((node) => node.key === before);
    this.select(same >= 0 ? same : this.rows.findIndex((node) => node.item));
  }

  arrange() {
    this.rows = flatten(this.tops, this.isOpen);
    this.sheet.style.height = `${this.rows.length * ROW}px`;
  }

  select(at, { reveal = true } = {}) {
    const { element } = this;
    this.at = Math.min(Math.max(at, 0), this.rows.length - 1);
    const top = this.at * ROW;
    if (reveal) {
      element.scrollTop = Math.max(Math.min(element.scrollTop, top), top + ROW - element.clientHeight);
    }
    this.draw();
    if (this.selected !== this.current || !this.current) this.onSelect((this.selected = this.current));
  }

  fold(node, isOpen) {
    this.folds.set(node.key, isOpen);
    this.arrange();
    this.draw();
  }

  tick(node) {
    toggle(node);
    this.draw();
    this.onTick(node);
  }

  nextFlagged() {
    const all = flatten(this.tops, () => true);
    const from = all.indexOf(this.current) + 1;
    const next = [...all.slice(from), ...all].find((node) => node.item && isFlagged(node.item));
    if (!next) return;
    for (let above = next.parent; above; above = above.parent) this.folds.set(above.key, true);
    this.arrange();
    this.select(this.rows.indexOf(next));
  }

  click({ target }) {
    const row = target.closest(".row");
    if (!row) return;
    this.select(Number(row.dataset.at), { reveal: false });
    const node = this.current;
    if (target.closest(".tick")) this.tick(node);
    else if (!node.item) this.fold(node, !this.isOpen(node));
  }

  press(event) {
    const node = this.current;
    if (!node || event.ctrlKey || event.metaKey || event.altKey) return;
    const page = Math.floor(this.element.clientHeight / ROW) - 1;
    const isOpen = !node.item && this.isOpen(node);
    const by = (steps) => () => this.select(this.at + steps);
    const up = () => node.parent && this.select(this.rows.indexOf(node.parent));
    const action = {
      ArrowDown: by(1), j: by(1), ArrowUp: by(-1), k: by(-1),
      PageDown: by(page), PageUp: by(-page), End: by(Infinity), Home: by(-Infinity),
      ArrowRight: isOpen ? by(1) : () => node.item || this.fold(node, true),
      ArrowLeft: isOpen ? () => this.fold(node, false) : up,
      Enter: node.item ? this.onEnter : () => this.fold(node, !isOpen),
      " ": () => this.tick(node),
    }[event.key];
    if (action) event.preventDefault();
    action?.();
  }

  draw() {
    const { scrollTop, clientHeight } = this.element;
    const first = Math.max(Math.floor(scrollTop / ROW) - SPARE_ROWS, 0);
    const nodes = this.rows.slice(first, Math.ceil((scrollTop + clientHeight) / ROW) + SPARE_ROWS);
    this.sheet.replaceChildren(...nodes.map((node, offset) => this.row(node, first + offset)));
    this.element.setAttribute("aria-activedescendant", this.current ? `row-${this.at}` : "");
  }

  row(node, at) {
    const { item } = node;
    const partly = node.ticked === node.total || (node.ticked > 0 && "mixed");
    const badge = (style, amount) =>
      amount > 0 && make(`span.badge.${style}`, {}, item ? style : number(amount));
    const isOpen = !item && this.isOpen(node);
    const marks = item
      ? [badge("risky", Boolean(item.risk)), badge("conflict", Boolean(item.obstacle))]
      : !isOpen && [badge("risky", node.risky), badge("conflict", node.conflicts)];
    const row = make(
      node.parent ? "div.row" : "div.row.group",
      {
        id: `row-${at}`, role: "treeitem", title: item?.path ?? node.name,
        ariaLevel: node.depth + 1, ariaSelected: at === this.at,
        ariaChecked: item ? item.ticked : partly, ariaExpanded: item ? null : isOpen,
      },
      make("span.twist"),
      make(item && !canTick(item) ? "span.tick.locked" : "span.tick"),
      make("span.name", {}, item?.directory || (node.parent && !item) ? `${node.name}/` : node.name),
      marks,
      item
        ? make(`span.kind.${item.kind}`, { role: "img", ariaLabel: KINDS[item.kind] }, item.kind)
        : make("span.total", {}, number(node.total)),
    );
    row.dataset.at = at;
    row.style.top = `${at * ROW}px`;
    row.style.paddingLeft = `${6 + Math.min(node.depth, 12) * 14}px`;
    return row;
  }
}
