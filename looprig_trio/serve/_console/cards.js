// A card for each gate and each trouble. New ones go last and finished ones stay until cleared, so that nothing
// slides under the pointer. A card is "open", "sending", in the "inbox", or "done".
const MOST_CARDS = 200, RECHECKED_AT_ONCE = 12, STEADY_MS = 700;
const TROUBLES = { failed_turn: "failed turn", unknown_outcome: "unknown outcome", held: "held" };
const cards = new Map();
const anonymous = kept("localStorage", "id") || kept("localStorage", "id", Math.random().toString(16).slice(2, 6));
const myName = () => byId("by").value.trim() || `console ${anonymous}`;

const keyOf = (session, item) => JSON.stringify([session.id, item.id, item.seq]);
const itemsOf = (session) => [...session.gates, ...session.trouble];
const isIn = (session, card) => itemsOf(session).some((item) => keyOf(session, item) === card.key);
const sinceOf = (session, item) => item.since ?? session.waits.find((wait) => wait.id === item.id)?.since;
const shownCards = () => [...byId("cards").children].map((node) => node.card);

// An action with a `prompt` has a form. What it `sends` may have to pass hooks.
function actionsOf(id, item) {
  const answer = (decision, fields) => JSON.stringify({ decision, by: myName(), ...fields });
  const gate = { path: pathOf(id, "gates", item.id) }, step = { path: pathOf(id, "calls", item.id, "complete"), sends: "result" };
  const deny = { ...gate, label: "Deny", done: "Denied.", body: () => answer("deny") };
  const dismiss = { path: pathOf(id, "trouble", item.id, "dismiss"), label: "Dismiss", done: "Dismissed." };
  if (item.question) {
    const body = (text) => answer("approve", { text });
    return [{ ...gate, label: "Answer…", prompt: "Your answer", submit: "Send answer", sends: "text", done: "Answered.", body }, deny];
  }
  if (item.call) {
    return [
      { ...gate, label: "Approve", done: "Approved.", body: () => answer("approve") },
      { ...gate, label: "Edit…", prompt: "Arguments, as JSON", submit: "Approve these arguments", sends: "text",
        start: () => exactly(item.call.arguments).textContent, done: "Approved with your arguments.",
        body: (text) => `${answer("approve").slice(0, -1)},"arguments":${checkedJson(text, true)}}` },
      deny,
      { ...deny, label: "Deny with a reason…", prompt: "Reason", submit: "Deny with this reason", sends: "text",
        body: (reason) => answer("deny", { reason }) },
    ];
  }
  if (item.kind === "failed_turn") return [{ path: pathOf(id, "inputs", item.id, "retry"), label: "Retry", done: "Retried." }, dismiss];
  if (item.kind !== "unknown_outcome" || !item.is_step) return [dismiss];
  return [
    { ...step, label: "It happened…", prompt: 'Its result as JSON, such as 12, null or "some text"', submit: "Settle as done",
      done: "Settled as done. Retry its turn to go on.", body: (text) => `{"result":${checkedJson(text)}}` },
    { ...step, label: "It did not happen…", prompt: "How you know", submit: "Settle as not done",
      done: "Settled as not done. A retry of its turn runs it.", body: (error) => JSON.stringify({ error }) },
    dismiss,
  ];
}

function makeCard(session, item) {
  const node = element("article", `card ${item.call ? "gate" : "trouble"}`), [top, row] = [element("h2"), element("div", "actions")];
  const card = { key: keyOf(session, item), item, node, row, state: "open", said: "", checked: 0 };
  Object.assign(card, { when: element("small"), output: element("output"), off: element("p", "hint"), actions: actionsOf(session.id, item) });
  const kind = item.call ? (item.question ? "question" : "approval") : TROUBLES[item.kind] ?? item.kind;
  top.append(element("span", "pill", kind), element("bdi", "", item.tool ?? item.name ?? ""), linkTo(session.id), card.when);
  const lines = new Set([item.summary, item.detail, ...(item.requirements ?? []).map((each) => each.description)]);
  const isPlainQuestion = item.question && Object.keys(item.arguments ?? {}).join() === "question";
  if (isPlainQuestion) lines.add(`${item.arguments.question}`);
  lines.delete(`Use ${item.tool}`); // which the heading says
  node.append(top, ...[...lines].filter(Boolean).map((line) => element("p", "", line)));
  if (item.call && !isPlainQuestion && item.call.arguments !== "{}") node.append((card.block = exactly(item.call.arguments)));
  if (node.querySelector("mark")) node.append(element("p", "warning", "The marked escapes are characters that would not be seen."));
  for (const action of card.actions) {
    const press = () => isUsable(card, action) && (action.prompt ? openForm(card, action) : act(card, action));
    const isUsual = action === card.actions[0] && (item.call || item.kind === "failed_turn");
    row.append((action.button = button(isUsual ? "primary" : "", action.label, press)));
  }
  row.append(card.output);
  node.append(row, card.off);
  node.card = card;
  return card;
}

// With a form open, Approve would look as if it took what is typed there.
const isUsable = (card, action) =>
  card.state === "open" && !card.session.off[action.sends] && Boolean(action.prompt || !card.node.querySelector("form"));

// Each action keeps its form, and so what was typed there.
function openForm(card, action) {
  if (!action.form) {
    const [label, field] = [element("label", "", action.prompt), element("textarea")];
    const [form, send] = [(action.form = element("form")), element("button", "primary", action.submit)];
    const close = () => { form.remove(); action.button.focus(); paint(card); steady(); };
    Object.assign(field, { value: action.start?.() ?? "", required: true, spellcheck: false });
    field.rows = Math.min(field.value.split("\n").length + 1, 16);
    label.append(field);
    form.append(label, send, Object.assign(button("", "Cancel", close), { type: "button" }));
    form.addEventListener("submit", (event) => {
      event.preventDefault();
      if (isUsable(card, action)) act(card, action, field.value);
    });
    form.addEventListener("keydown", (event) => {
      if (event.key === "Escape") close();
      if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) form.requestSubmit();
    });
  }
  card.node.querySelector("form")?.remove();
  card.node.append(action.form);
  action.form.elements[0].focus();
  paint(card);
  steady();
}

// The server takes a repeated decision for a success. So it is asked before and after who has decided.
async function act(card, action, text) {
  let isSent = false;
  set(card, "sending", "Sending…");
  try {
    const body = action.body?.(text), before = await reread(card);
    if (!isIn(before, card)) return set(card, "done", `Too late, so yours was not sent. ${endOf(card, before)}`, true);
    [card.mine, isSent] = [{ by: myName(), done: action.done, isBehind: before.has_mail, after: before.last_seq }, true];
    const { dismissed } = await post(action.path, body);
    const after = card.item.call && (await reread(card).catch(() => null)), decided = after && decisionOn(card, after);
    const isLate = dismissed === false || (decided && decided.by !== card.mine.by);
    set(card, "done", isLate ? `Too late: yours changed nothing. ${endOf(card, after)}` : action.done, isLate);
  } catch (failure) {
    const isBehind = failure.kind === "no_owner" && card.mine.isBehind;
    const after = failure.status === 409 && failure.kind !== "no_owner" && (await reread(card).catch(() => null));
    if (failure.kind === "no_owner") set(card, "inbox", IN_INBOX + (isBehind ? " It is behind another, which may decide first." : ""));
    else if (after && !isIn(after, card)) set(card, "done", `Too late: yours changed nothing. ${endOf(card, after)}`, true);
    else set(card, "open", isSent || failure.isRefusal ? whyNot(failure) : `Not sent: ${failure.message}.`, true);
  } finally {
    refresh();
  }
}

const reread = (card, signal) => read("session", { id: card.session.id, after: card.session.last_seq }, signal);
const decisionOn = (card, session) => session?.decided.find((event) => event.gate_id === card.item.id);

function endOf(card, session) {
  const event = decisionOn(card, session);
  if (!event) return card.item.call ? "It has been decided elsewhere, or has closed." : "It has been dealt with.";
  if (!event.decision) return "It closed when its turn ended.";
  const verb = event.decision === "deny" ? "Denied" : card.item.question ? "Answered" : "Approved";
  return `${verb}${event.arguments_json ? " with other arguments" : ""} by ${event.by ?? "somebody else"}.`;
}

function finish(card, session) {
  const event = decisionOn(card, session), wasWaiting = card.state === "inbox";
  if (wasWaiting && !event) return set(card, "done", "A runtime has read the inbox, and this is dealt with.");
  if (event && card.mine && event.by === card.mine.by) return set(card, "done", card.mine.done);
  set(card, "done", `${wasWaiting ? "Too late: yours changed nothing. " : ""}${endOf(card, session)}`, wasWaiting);
}

function set(card, state, said, isBad = false) {
  Object.assign(card, { state, said, isBad });
  paint(card);
  steady();
}

function hintOn({ session, item }) {
  const held = session.trouble.filter((each) => each.kind === "held");
  const unknown = session.trouble.filter((each) => each.is_step && each.kind === "unknown_outcome" && each.turn_id === item.id);
  if (session.has_mail && !session.holder) return "Commands wait in this session's inbox. One may have dealt with this already.";
  if (item.call && held.some((each) => each.id === item.call.id)) return "Held: the rig cannot run this call as it is. Edit or deny it.";
  if (item.call && session.waiting_for?.startsWith("a rig that")) return `Some of this session's work is held, and waits for ${session.waiting_for}.`;
  if (item.kind === "held") return "It waits for a runtime that can run it. In its session you can stop it, or edit or deny a gated call.";
  return unknown.length ? `Settle ${unknown.map((each) => each.name).join(", ")} first, or a retry fails again.` : "";
}

function paint(card) {
  const { item, session, block } = card, since = sinceOf(session, item), isOpen = card.state === "open";
  const off = card.actions.filter((action) => session.off[action.sends]);
  const expiry = item.expires_at && card.state !== "done" && `expires ${distance(item.expires_at)}`;
  write(card.when, [item.loop, since && distance(since), expiry].filter(Boolean).join(" · "));
  write(card.output, card.said || hintOn(card));
  write(card.off, off.length ? `Off (${off.map((action) => action.label.replace("…", "")).join(", ")}): ${session.off[off[0].sends]}` : "");
  card.output.className = card.isBad ? "warning" : card.said ? "" : "hint";
  card.node.dataset.state = card.state;
  block?.classList.toggle("cut", block.scrollHeight > block.clientHeight);
  for (const action of card.actions) { // not `disabled`, which would drop the focus
    for (const each of [action.button, action.form?.elements[1]]) each?.setAttribute("aria-disabled", !isUsable(card, action));
    action.button.tabIndex = card.state === "done" ? -1 : 0;
    if (action.form) action.form.elements[0].readOnly = !isOpen;
  }
}

// A card that has appeared or moved takes no click for a moment, since that was aimed at something else.
function steady() {
  byId("clear").hidden = !shownCards().some((card) => card.state === "done");
  for (const [card, top] of shownCards().map((card) => [card, card.row.offsetTop])) {
    if (top === card.top) continue;
    card.top = top;
    card.node.classList.add("moved");
    clearTimeout(card.timer);
    card.timer = setTimeout(() => card.node.classList.remove("moved"), STEADY_MS);
  }
}

// Shows the items of these sessions, oldest first. Returns how many there was no room for.
function showCards(sessions, itemsIn) {
  const pairs = sessions.flatMap((session) => itemsIn(session).map((item) => [session, item]));
  let left = 0;
  if (document.hidden) removeCards((card) => card.state === "done" && !card.isBad && !card.node.querySelector("form"));
  for (const [session, item] of pairs.sort((a, b) => sinceOf(...a) - sinceOf(...b))) {
    const card = cards.get(keyOf(session, item)) ?? makeCard(session, item);
    if (!card.node.isConnected && byId("cards").childElementCount >= MOST_CARDS) { left++; continue; }
    if (!card.node.isConnected) byId("cards").append(card.node);
    cards.set(card.key, card);
    seenOpen(card, session);
  }
  shownCards().forEach(paint);
  return left;
}

function seenOpen(card, session) {
  if (card.state === "sending") return; // its `last_seq` has to stay before its own decision
  if (card.state === "inbox" && !session.has_mail) {
    const said = "A runtime has read the inbox, and did not apply your command.";
    set(card, "open", said, true);
    read("session", { id: session.id, after: card.mine.after }).then(({ refused }) => {
      if (card.said === said && refused.length) set(card, "open", `${said} It refused: ${refused.join(" And: ")}`, true);
    }, () => {});
  }
  Object.assign(card, { session, checked: performance.now() });
}

// A card that is not in a list may only have moved to another page, so its session is asked.
async function recheckCards(began, signal) {
  const isPending = (card) => card.state === "open" || card.state === "inbox";
  const missing = shownCards().filter((card) => isPending(card) && card.checked < began).sort((a, b) => a.checked - b.checked);
  await Promise.all(missing.slice(0, RECHECKED_AT_ONCE).map(async (card) => {
    try {
      const session = await reread(card, signal);
      if (isPending(card)) (isIn(session, card) ? seenOpen : finish)(card, session);
    } catch (failure) {
      if (failure.status === 404) set(card, "done", "Its session has been deleted.");
      else if (failure.isRefusal) Object.assign(card, { checked: performance.now(), said: "You may no longer see this session." });
      else throw failure;
    }
  }));
}

// What was typed, or is on its way, is kept for when its card is shown again.
function removeCards(test) {
  for (const card of shownCards().filter(test)) {
    card.node.remove();
    card.top = null;
    if (card.state === "done" || (card.state === "open" && !card.actions.some((action) => action.form))) cards.delete(card.key);
  }
  for (const card of cards.values()) if (cards.size > 2 * MOST_CARDS && !card.node.isConnected) cards.delete(card.key);
}

byId("clear").addEventListener("click", () => {
  removeCards((card) => card.state === "done");
  steady();
  byId("title").focus();
  refresh();
});
byId("by").value = kept("localStorage", "name");
byId("by").addEventListener("input", () => kept("localStorage", "name", byId("by").value));
