// JSON as text. It is never parsed to be shown or sent, since that would round 9007199254740993 and turn 1.0 into 1.
const JSON_TOKEN = /"[^"\\]*(?:\\.[^"\\]*)*"|[{[]\s*[}\]]|[{}[\],:]|[^\s"{}[\],:]+/g;
// Stricter than for prose: all that shows as nothing, or as a plain space.
const BLANK = /((?:(?! )[\p{C}\p{Z}\p{Default_Ignorable_Code_Point}\u2800])+)/u;
// Words of a script that runs from right to left. Left to themselves, they would reverse the numbers beside them.
const RTL_LETTER = "(?:(?!\\p{N})[\\u0590-\\u08ff\\ufb1d-\\ufdff\\ufe70-\\ufefc])";
const RIGHT_TO_LEFT = new RegExp(`(${RTL_LETTER}+(?: ${RTL_LETTER}+)*)`, "u");
const DEEPEST_INDENT = 20;
const asEscapes = (text) => text.split("").map((unit) => `\\u${unit.charCodeAt(0).toString(16).padStart(4, "0")}`).join("");

// Indents JSON. The result's text is JSON of the same value, so an edit can start from it.
function exactly(json) {
  const block = element("pre", "exact");
  let depth = 0;
  const line = () => `\n${"  ".repeat(Math.min(Math.max(depth, 0), DEEPEST_INDENT))}`;
  for (const [piece] of json.matchAll(JSON_TOKEN)) {
    if (piece[0] === '"') block.append(quoted(piece));
    else if (piece === "{" || piece === "[") block.append(piece + line(depth++));
    else if (piece === "}" || piece === "]") block.append(line(depth--) + piece);
    else block.append(piece === "," ? `,${line()}` : piece === ":" ? ": " : piece);
  }
  return Object.assign(block, { tabIndex: 0 });
}

// Isolated, so that right-to-left text cannot change places with its neighbours.
function quoted(piece) {
  const made = Object.assign(element("bdi"), { dir: "ltr" });
  for (const [index, part] of JSON.stringify(JSON.parse(piece)).split(BLANK).entries()) {
    if (index % 2) made.append(element("mark", "", asEscapes(part)));
    else made.append(...part.split(RIGHT_TO_LEFT).map((run, at) => (at % 2 ? Object.assign(element("bdi"), { textContent: run }) : run)));
  }
  return made;
}

function checkedJson(text, mustBeObject = false) {
  try {
    JSON.parse(text);
  } catch (error) {
    throw new Failure({ status: 400, detail: `that is not JSON: ${error.message}` });
  }
  if (mustBeObject && !text.trim().startsWith("{")) {
    throw new Failure({ status: 400, detail: "the arguments must be a JSON object" });
  }
  return text;
}

// From `stage=paid, tier=2, zip="01234"` to a JSON object, which may also be typed as it is.
function whereOf(typed = "") {
  if (/^\s*(\{|$)/.test(typed)) return typed.trim();
  const pairs = (typed.match(/(?:"(?:[^"\\]|\\.)*"|[^,])+/g) ?? []).filter((pair) => pair.trim()).map((pair) => {
    const [, key, value] = /^\s*([^=]*?)\s*=\s*(.*?)\s*$/.exec(pair) ?? [];
    if (!key) throw new Failure({ status: 400, detail: "write values as key=value, with commas between them" });
    const isJson = /^(true|false|-?(0|[1-9]\d*)(\.\d+)?|".*")$/.test(value);
    return `${JSON.stringify(key)}:${isJson ? value : JSON.stringify(value)}`;
  });
  return `{${pairs}}`;
}
