// Which view is shown, which is in the URL's fragment, and keeping it up to date.
const PAGE = 50, POLL_MS = 1500, HIDDEN_POLL_MS = 15000, TYPING_MS = 250, PAGES_SKIPPED = 4, SLOW_MS = 5000;
const VIEWS = {
  sessions: { title: "Sessions", empty: "There are no sessions" },
  waiting: { title: "Waiting for a person", empty: "Nothing waits for a person", only: { has_gates: true }, items: (each) => each.gates },
  trouble: { title: "Trouble", empty: "There is no trouble", only: { has_trouble: true }, items: (each) => each.trouble },
};
const filters = byId("filters");
let here, timer, typing, loadedAt, round = new AbortController();

const hashOf = (changes) => `#${given({ ...here, ...changes })}`;

function navigate(event) {
  const { token: brought, ...wanted } = Object.fromEntries(new URLSearchParams(location.hash.slice(1)));
  here = { ...wanted, view: Object.hasOwn(VIEWS, wanted.view) || (wanted.view === "session" && wanted.id) ? wanted.view : "sessions" };
  if (brought) { // a fragment goes to no server, and this takes it out of the address bar
    token(brought);
    history.replaceState(null, "", hashOf({}));
  }
  for (const field of filters.elements) {
    if (field.type === "checkbox") field.checked = Boolean(here[field.name]);
    else if (field.value !== (here[field.name] ?? "")) field.value = here[field.name] ?? "";
  }
  for (const view of Object.keys(VIEWS)) {
    byId(`to-${view}`).href = hashOf({ view, id: "", after: "" });
    byId(`to-${view}`).ariaCurrent = view === here.view ? "page" : null;
  }
  removeCards(() => true);
  for (const id of ["rows", "facts", "timeline", "stopped"]) byId(id).replaceChildren();
  for (const id of ["list", "stop", "older", "clear"]) byId(id).hidden = true;
  Object.assign(byId("newest"), { hidden: !here.after, href: hashOf({ after: "" }) });
  [document.body.dataset.view, drawn, loadedAt] = [here.view, "", null];
  write(byId("title"), VIEWS[here.view]?.title ?? here.id);
  write(byId("note"), "Loading…");
  if (event) { // by a link, and not by a filter
    byId("title").focus();
    scrollTo(0, 0);
  }
  refresh();
}

// A page is empty, and has a next one, where the server has looked only at others' sessions.
async function listOf(view, signal) {
  const { prefix, rig, state, has_gates, has_trouble } = here;
  const query = { prefix, rig, state, where: whereOf(here.where), limit: PAGE, ...(VIEWS[view].only ?? { has_gates, has_trouble }) };
  let page = await read("sessions", { ...query, after: view === here.view && here.after }, signal);
  for (let skipped = 0; !page.sessions.length && page.next && skipped < PAGES_SKIPPED; skipped++) {
    page = await read("sessions", { ...query, after: page.next }, signal);
  }
  return page;
}

async function countQueues(signal) {
  const [waiting, trouble] = await Promise.all([listOf("waiting", signal), listOf("trouble", signal)]);
  for (const [view, page] of Object.entries({ waiting, trouble })) {
    const count = page.sessions.flatMap(VIEWS[view].items).length, isPart = page.next || (view === here.view && here.after);
    write(byId(`count-${view}`), count ? `${count}${isPart ? "+" : ""}` : "");
  }
  const count = byId("count-waiting").textContent;
  document.title = `${count && `(${count}) `}${byId("title").textContent} · looprig console`;
  return { waiting, trouble };
}

async function loadList(signal) {
  const view = VIEWS[here.view];
  const [queues, all] = await Promise.all([countQueues(signal), view.items ? null : listOf("sessions", signal)]);
  const page = all ?? queues[here.view];
  const left = view.items ? showCards(page.sessions, view.items) : showRows(page.sessions);
  const isFiltered = ["prefix", "rig", "state", "where", ...(all ? ["has_gates", "has_trouble"] : [])].some((name) => here[name]);
  const scope = `${isFiltered ? " with these filters" : ""}${here.after ? " on this page" : ""}`;
  Object.assign(byId("older"), { hidden: !page.next, href: hashOf({ after: page.next }) });
  const further = "none of the newest sessions is yours. Give the start of your ids, or look at older ones";
  if (left) return `There is no room for ${number(left)} more. Clear finished ones, or use a filter.`;
  if (page.sessions.length && page.next && view.items) return "These are of the sessions that changed last. Older, below, has those that have waited longer.";
  if (page.sessions.length) return "";
  return page.next ? `There may be more: ${further}.` : `${view.empty}${scope}.`;
}

async function loadSession(signal) {
  const session = await read("session", { id: here.id }, signal);
  showFacts(session);
  const left = showCards([session], itemsOf);
  steady();
  await Promise.all([showTimeline(session, signal), countQueues(signal).catch(() => {})]);
  return left ? `There is no room for ${number(left)} more. Clear finished ones.` : "";
}

// One round at a time. A slow one is followed by a long pause, so that a console cannot keep a server busy.
async function refresh() {
  round.abort();
  clearTimeout(timer);
  const [{ signal }, began] = [(round = new AbortController()), performance.now()];
  let note = "", failure;
  const slow = setTimeout(() => loadedAt && !signal.aborted && write(byId("alarm"), "The server is slow to answer, so this may be out of date."), SLOW_MS);
  try {
    note = await (here.view === "session" ? loadSession : loadList)(signal);
    steady();
    await recheckCards(began, signal);
  } catch (error) {
    failure = error;
  }
  clearTimeout(slow);
  if (signal.aborted) return;
  const words = failure && (failure.isRefusal ? `Refused: ${failure.message}.`
    : failure.status >= 400 && failure.status < 500 ? `This cannot be shown: ${failure.message}.`
    : `${failure.status === 0 ? "Offline" : "Not up to date"}: ${failure.message}. Trying again.`);
  if (!failure) loadedAt = new Date();
  write(byId("note"), failure && !loadedAt ? words : note);
  write(byId("alarm"), failure && loadedAt ? `${words} What you see is from ${loadedAt.toLocaleTimeString()}.` : "");
  const isNewlyRefused = byId("sign-in").hidden && failure?.status === 401 && !loadedAt;
  byId("sign-in").hidden = failure?.status !== 401;
  if (isNewlyRefused && document.activeElement === document.body) byId("token").focus();
  steady();
  timer = setTimeout(refresh, Math.max(document.hidden ? HIDDEN_POLL_MS : POLL_MS, Math.min(3 * (performance.now() - began), HIDDEN_POLL_MS)));
}

for (const [state, words] of Object.entries(STATES)) filters.elements.state.append(new Option(words, state));
filters.addEventListener("submit", (event) => event.preventDefault());
filters.addEventListener("input", () => {
  clearTimeout(typing);
  typing = setTimeout(() => {
    history.replaceState(null, "", hashOf({ has_gates: "", has_trouble: "", after: "", ...Object.fromEntries(new FormData(filters)) }));
    navigate();
  }, TYPING_MS);
});
byId("sign-in").addEventListener("submit", (event) => {
  event.preventDefault();
  token(byId("token").value.trim().replace(/^.*#token=/, ""));
  event.target.reset();
  byId("title").focus();
  refresh();
});
addEventListener("hashchange", navigate);
addEventListener("online", refresh);
document.addEventListener("visibilitychange", () => document.hidden || refresh());
navigate();
