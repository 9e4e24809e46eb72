// The page's data, and how it is put into words. All the scripts are joined into one module.
let data = JSON.parse(byId("data").textContent);
const KINDS = {
  wait: "waiting call", model: "model call", tool: "tool call", life: "process", mark: "event", queued: "waiting input",
  durable: "durable call",
};
const NAMED_WAITS = ["sleep", "receive", "ask"];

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
