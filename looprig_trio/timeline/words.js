// The page's data, and how it is put into words. All four scripts are joined into one module.
const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const KINDS = {
  wait: "waiting call", model: "model call", tool: "tool call", life: "process", mark: "event", queued: "waiting input",
  durable: "durable call",
};
const NAMED_WAITS = ["sleep", "receive", "ask"];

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
const utc = (at) => `${new Date(at * 1000).toISOString().replace("T", " ").slice(0, -1)} UTC`;

const dayOf = (at) => utc(at).slice(0, 10);
const monthAndDay = new Intl.DateTimeFormat("en", { month: "short", day: "numeric", timeZone: "UTC" }).format;

function duration(seconds) {
  if (seconds < 0.9995) return `${+(seconds * 1000).toFixed(seconds < 0.01 ? 1 : 0)} ms`;
  const units = [[172800, 86400, "days"], [7200, 3600, "h"], [120, 60, "min"], [0, 1, "s"]];
  const [, size, unit] = units.find(([from]) => seconds >= from);
  return `${+(seconds / size).toPrecision(3)} ${unit}`;
}

function elapsed(time, step) {
  const digits = Math.max(0, Math.ceil(-Math.log10(step) - 1e-9));
  const [whole, fraction] = time.toFixed(digits).split(".");
  const tail = fraction ? `.${fraction}` : "";
  if (whole < 60) return `${whole}${tail} s`;
  const clock = new Date(whole * 1000).toISOString().slice(whole < 3600 ? 14 : 11, 19).replace(/^0/, "");
  return `${whole >= 86400 ? `${Math.floor(whole / 86400)}d ` : ""}${clock}${tail}`;
}

const kindOf = (bar) => (bar.kind === "queued" && bar.row.kind === "lane" ? "waiting hustle" : KINDS[bar.kind] ?? bar.kind);
const nameOf = (bar) => (NAMED_WAITS.includes(bar.kind) ? `${bar.kind} ${bar.label}` : bar.label);
const caption = (bar) => (["", "ok", "done"].includes(bar.status) ? nameOf(bar) : `${nameOf(bar)} · ${bar.status}`);

function took(bar) {
  const whole = duration(bar.end - bar.start);
  if (bar.kind === "mark") return "";
  if (bar.kind === "crash") return bar.open ? "no record since" : `no record for ${whole}`;
  if (!bar.ended) {
    const known = bar.gaps[0][0] - bar.start;
    return known < 0.001 ? "no end recorded" : `at least ${duration(known)}, no end recorded`;
  }
  const unknown = bar.gaps.reduce((sum, [start, end]) => sum + end - start, 0);
  return unknown ? `${whole} from start to result, with no record for ${duration(unknown)} of that` : whole;
}

function cost({ usage: [input, output, cached], money }) {
  if (!(input + output)) return "";
  return `${number(input)} in${cached ? ` (${number(cached)} cached)` : ""}, ${number(output)} out${money && `, ${money}`}`;
}
