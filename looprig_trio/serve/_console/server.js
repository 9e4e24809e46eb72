// Requests. The scripts are joined into one module, after the timeline's helpers. Paths are relative to the mount.
const PATIENCE_SECONDS = 30;
let skew = 0; // of the server's clock against this one

// With no `status`, there was no answer.
class Failure extends Error {
  constructor({ status = 0, kind = "", detail }) {
    super(detail);
    Object.assign(this, { status, kind, isRefusal: status === 401 || status === 403 });
  }
}

// A browser may forbid storage, which then lasts as long as the page.
const inMemory = new Map();
function kept(storage, name, value) {
  const key = `looprig ${location.pathname} ${name}`;
  if (value !== undefined) inMemory.set(key, value);
  try {
    if (value !== undefined) window[storage].setItem(key, value);
    return window[storage].getItem(key) ?? "";
  } catch {
    return inMemory.get(key) ?? "";
  }
}
const token = (value) => kept("sessionStorage", "token", value);

async function request(path, { body, signal } = {}) {
  const headers = body ? { "content-type": "application/json" } : {};
  if (token()) headers.authorization = `Bearer ${String.fromCharCode(...new TextEncoder().encode(token()))}`;
  const signals = AbortSignal.any([AbortSignal.timeout(PATIENCE_SECONDS * 1000), ...(signal ? [signal] : [])]);
  let response, text, problem;
  try {
    response = await fetch(path, { method: body ? "POST" : "GET", headers, body, signal: signals, redirect: "manual" });
    text = await response.text();
  } catch (error) {
    signal?.throwIfAborted();
    const isSlow = error.name === "TimeoutError";
    throw new Failure({ detail: isSlow ? `the server gave no answer in ${PATIENCE_SECONDS} s` : "the server cannot be reached" });
  }
  if (response.ok) return text;
  if (response.type === "opaqueredirect") throw new Failure({ status: 403, detail: "reload the page to sign in" });
  try { problem = JSON.parse(text); } catch { /* a proxy's own page */ }
  const detail = typeof problem?.detail === "string" ? problem.detail : `the server answered ${response.status}`;
  throw new Failure({ status: response.status, kind: problem?.kind, detail });
}

const given = (fields) => new URLSearchParams(Object.entries(fields).filter(([, value]) => value));
const pathOf = (id, ...route) => ["sessions", id, ...route].map(encodeURIComponent).join("/");
const post = async (path, body = "{}") => JSON.parse(await request(path, { body }));

async function read(route, query, signal) {
  const answer = JSON.parse(await request(`console/${route}?${given(query)}`, { signal }));
  skew = answer.now - Date.now() / 1000;
  return answer;
}

const IN_INBOX = "No runtime has this session now. The command waits in its inbox until one does.";

function whyNot(failure) {
  if (failure.kind === "no_owner") return IN_INBOX;
  if (failure.isRefusal) return `Refused: you are not allowed to do this (${failure.message}).`;
  const isInDoubt = !failure.status || failure.status >= 500;
  return isInDoubt ? `It is not known whether this was applied: ${failure.message}.` : `Not done: ${failure.message}`;
}

function distance(at) {
  const ahead = at - Date.now() / 1000 - skew, seconds = Math.abs(ahead);
  const [size, unit] = [[86400, "d"], [3600, "h"], [60, "min"]].find(([size]) => seconds >= size) ?? [1, "s"];
  const amount = `${Math.floor(seconds / size)} ${unit}`;
  return seconds < 5 ? "just now" : ahead > 0 ? `in ${amount}` : `${amount} ago`;
}

// Text that has not changed is left alone, so that a selection of it lasts and a screen reader does not repeat it.
function write(node, text) {
  if (node.textContent !== visible(text)) node.textContent = visible(text);
}
