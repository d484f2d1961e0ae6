// Making elements, dialogs and messages. Every string becomes a text node, never markup.

export const byId = (id) => document.getElementById(id);

export function make(tag, properties, ...children) {
  const [name, ...classes] = tag.split(".");
  const element = document.createElement(name);
  if (classes.length) element.className = classes.join(" ").trim();
  Object.assign(element, properties);
  element.append(...children.flat().filter(Boolean));
  return element;
}

// Spells out what could hide or reorder text, as the command line does.
export function visible(text, keep = "") {
  return String(text).replace(/[\p{C}\p{Zl}\p{Zp}]/gu, (char) => {
    if (keep.includes(char)) return char;
    const code = char.codePointAt(0);
    const isStray = code >= 0xdc80 && code <= 0xdcff;
    const bytes = isStray ? [code - 0xdc00] : [...new TextEncoder().encode(char)];
    const named = { "\n": "\\n", "\t": "\\t", "\r": "\\r" }[char];
    return named ?? bytes.map((byte) => "\\x" + byte.toString(16).padStart(2, "0")).join("");
  });
}

export function commandLine(words) {
  const quoted = (word) => (/^[\w@%+=:,./-]+$/.test(word) ? word : `'${word.replaceAll("'", "'\\''")}'`);
  return visible(words.map((word) => quoted(String(word))).join(" "));
}

export const number = (amount) => amount.toLocaleString("en");
export const count = (amount, noun) => `${number(amount)} ${noun}${amount === 1 ? "" : "s"}`;

// Stays at the end of a log, unless the reader has scrolled up.
export function appending(log, change) {
  const isAtEnd = log.scrollHeight - log.scrollTop - log.clientHeight < 24;
  change();
  if (isAtEnd) log.scrollTop = log.scrollHeight;
}

// Resolves to whether the action was chosen. With `careful`, Enter cancels.
export function ask(title, body, action, { careful = false, cancel = "Cancel" } = {}) {
  const dialog = make("dialog", { ariaLabel: title });
  const button = (style, label, answer, autofocus) =>
    label && make(`button.${style}`, { autofocus, onclick: () => dialog.close(answer) }, label);
  dialog.append(
    make("h2", {}, title),
    make("div.body", {}, body),
    make("footer", {}, button("", cancel, "", careful || !action),
      button(careful ? "primary.danger" : "primary", action, "yes", !careful)),
  );
  document.body.append(dialog);
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.onclose = () => {
      dialog.remove();
      resolve(dialog.returnValue === "yes");
    };
  });
}

export function pathList(entries, most = 200) {
  const items = entries.slice(0, most).map(([path, reason]) =>
    make("li", {}, make("code", {}, visible(path)), " ", make("span.quiet", {}, visible(reason))));
  const rest = entries.length - items.length;
  return make("ul.paths", {}, items, rest > 0 && make("li", {}, `and ${number(rest)} more`));
}

const toast = document.body.appendChild(make("div", { id: "toast", role: "status" }));
let fading;

export function tell(message) {
  toast.textContent = visible(message);
  clearTimeout(fading);
  fading = setTimeout(() => (toast.textContent = ""), 8000);
}

const THEMES = ["auto", "light", "dark"];
const root = document.documentElement;
root.dataset.theme = THEMES.find((each) => each === localStorage.getItem("theme")) ?? "auto";

export function offerThemes(button) {
  const label = () => (button.textContent = `Theme: ${root.dataset.theme}`);
  button.onclick = () => {
    root.dataset.theme = THEMES[(THEMES.indexOf(root.dataset.theme) + 1) % THEMES.length];
    localStorage.setItem("theme", root.dataset.theme);
    label();
  };
  label();
}
