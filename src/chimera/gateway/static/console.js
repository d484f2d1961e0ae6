// The console: one shell command at a time in each workspace, with its output as plain text.

import { batches, call } from "./client.js";
import { appending, byId, make, visible } from "./dom.js";

const MAX_CHARACTERS = 200_000;
const COLOURS = /\x1b\[[\d;]*[mK]/g;
const [outputs, input, kill] = ["outputs", "command", "kill"].map(byId);
const shells = new Map();
const typed = [];
let shell;
let recalled = 0;

class Shell {
  constructor(id) {
    Object.assign(this, { id, log: make("pre"), size: 0, waiting: [] });
  }

  write(style, text) {
    const plain = text.replace(COLOURS, "").replace(/\r\n?/g, "\n");
    if (!this.waiting.length) setTimeout(() => this.flush(), 40);
    this.waiting.push([style, plain]);
  }

  flush() {
    const spans = [];
    for (let room = MAX_CHARACTERS; room > 0 && this.waiting.length; ) {
      const [style, text] = this.waiting.pop();
      spans.unshift(make(`span.${style}`, {}, visible(text.slice(-room), "\n\t")));
      room -= text.length;
    }
    this.waiting = [];
    appending(outputs, () => {
      for (const span of spans) this.size += this.log.appendChild(span).textContent.length;
      while (this.size > MAX_CHARACTERS && this.log.firstChild !== this.log.lastChild) {
        this.size -= this.log.removeChild(this.log.firstChild).textContent.length;
      }
    });
  }

  async run(line) {
    const { signal } = (this.running = new AbortController());
    // Each command has a shell of its own, so a lone `cd` is remembered here.
    const moves = /^\s*cd(\s[^;&|]*)?$/.test(line);
    const request = { command: moves ? `${line} >/dev/null && pwd` : line, cwd: this.cwd, stream: true };
    this.write("typed", `$ ${line}`);
    try {
      await call("POST", "/api/sandboxes", { workspace: this.id });
      for await (const batch of batches("POST", `/api/sandboxes/${this.id}/exec`, request, { signal })) {
        for (const part of batch) this.take(part, moves);
      }
    } catch (error) {
      this.write("ending", signal.aborted ? "killed" : error.message);
    }
    this.running = null;
  }

  take(part, moves) {
    if (part.stdout) this.write("stdout", part.stdout);
    if (part.stdout && moves) this.cwd = part.stdout.replace(/\n$/, "");
    if (part.stderr) this.write("stderr", part.stderr);
    for (const note of part.notes ?? []) this.write("ending", note);
    if (part.error) this.write("ending", part.error);
    if (part.status) this.write("ending", `exit status ${part.status}`);
  }
}

export function showConsole(id) {
  shell = shells.get(id) ?? new Shell(id);
  shells.set(id, shell);
  outputs.replaceChildren(shell.log);
  outputs.scrollTop = outputs.scrollHeight;
  kill.hidden = !shell.running;
}

export function startConsole(onEnd) {
  kill.onclick = () => {
    shell.running?.abort();
    input.focus();
  };
  input.onkeydown = (event) => {
    const step = { ArrowUp: -1, ArrowDown: 1 }[event.key];
    if (event.ctrlKey && event.key === "c" && input.selectionStart === input.selectionEnd) kill.click();
    if (!step) return;
    event.preventDefault();
    recalled = Math.min(Math.max(recalled + step, 0), typed.length);
    input.value = typed[recalled] ?? "";
  };
  byId("prompt").onsubmit = async (event) => {
    event.preventDefault();
    const [line, used] = [input.value, shell];
    if (used.running || !line.trim()) return;
    recalled = typed.push(line);
    input.value = "";
    kill.hidden = false;
    await used.run(line);
    kill.hidden = !shell.running;
    onEnd(used.id);
  };
}
