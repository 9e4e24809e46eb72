// How text gets into a page, as text. The console uses this too.
const byId = (id) => document.getElementById(id);

// What would hide or reorder the text around it is shown as an escape. Joiners stay: scripts and emoji need them.
const UNSEEN = /[^\P{Cc}\n\t]|[\p{Bidi_Control}\p{Cs}\u200b\u2028\u2029\u2060\ufeff\u{e0000}-\u{e007f}]/gu;
const escaped = (character) => `\\u{${character.codePointAt(0).toString(16)}}`;
const visible = (text) => text.replaceAll("\r\n", "\n").replace(UNSEEN, escaped);

function element(tag, className = "", text = "", box = {}) {
  const made = Object.assign(document.createElement(tag), { className, textContent: visible(text) });
  for (const [side, pixels] of Object.entries(box)) made.style[side] = `${pixels}px`;
  return made;
}

function term(name, value, className) {
  const pair = element("div", className);
  pair.append(element("dt", "", name), element("dd", "", value));
  return pair;
}

function button(className, text, action) {
  const made = element("button", className, text);
  made.addEventListener("click", action);
  return made;
}

const number = (value) => value.toLocaleString("en");
const compact = new Intl.NumberFormat("en", { notation: "compact", maximumFractionDigits: 1 }).format;
