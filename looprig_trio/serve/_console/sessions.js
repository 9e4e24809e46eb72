// The list of sessions, and one session with its timeline.
const STATES = {
  running: "running", waiting_on_gate: "needs a person", waiting_on_result: "waiting", idle: "idle", stopped: "stopped",
};
const POINTING_MS = 3000, LONGEST_VALUE = 80;
let pointedAt = -Infinity, drawn = "";

const plural = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;
const tokensOf = (usage) => usage.input_tokens + usage.output_tokens;
const cut = (text) => (text.length > LONGEST_VALUE ? `${text.slice(0, LONGEST_VALUE)}…` : text);

function linkTo(id) {
  return Object.assign(element("a", "id", id), { href: hashOf({ view: "session", id, after: "" }) });
}

function waitsFor(session) {
  const since = session.waiting_since ? ` (${distance(session.waiting_since)})` : "";
  const names = new Set([
    ...session.gates.map((gate) => (gate.question ? "an answer" : `approval of ${gate.tool}`)),
    ...session.waits.filter((wait) => wait.name && !["gate", "schedule"].includes(wait.kind)).map((wait) => wait.name),
  ]);
  const what = session.state.startsWith("waiting") && names.size ? cut([...names].join(", ")) : session.waiting_for;
  const due = Math.min(...session.waits.map((wait) => wait.due ?? Infinity));
  return [
    session.unreadable && `unreadable: ${session.unreadable}`,
    session.open_error && `cannot be restored: ${session.open_error}`,
    what && what + since,
    !what && due < Infinity && `its next wait ends ${distance(due)}`,
    !session.holder && (session.has_mail ? "a runtime to read its inbox" : session.state === "running" && "a runtime to take it"),
  ].filter(Boolean).join("; ");
}

function stateOf(session) {
  const kinds = Object.entries(Object.groupBy(session.trouble, (each) => TROUBLES[each.kind] ?? each.kind));
  const troubles = kinds.map(([kind, all]) => element("span", "pill trouble", all.length > 1 ? `${kind} ×${all.length}` : kind));
  return [element("span", `pill ${session.state}`, STATES[session.state] ?? session.state), ...troubles];
}

function valuesOf(session, shorten) {
  return session.values.map(([key, json]) => {
    const chip = element("span", "value");
    chip.append(element("bdi", "", key), "=", element("bdi", "", shorten(json.replace(/^"([a-z][\w .@/-]*)"$/i, "$1"))));
    return chip;
  });
}

function spent(session) {
  const tokens = tokensOf(session.usage);
  return tokens ? [element("b", "", session.cost ?? ""), " ", element("small", "", `${compact(tokens)} tokens`)] : [];
}

function fill(node, parts) {
  const made = node.cloneNode();
  made.append(...parts.map((part) => (typeof part === "string" ? visible(part) : part)));
  if (!made.isEqualNode(node)) node.replaceChildren(...made.childNodes);
}

function showRows(sessions) {
  const body = byId("rows"), old = new Map([...body.children].map((row) => [row.session, row]));
  const rows = sessions.map((session) => {
    const row = old.get(session.id) ?? Object.assign(element("tr"), { session: session.id });
    const cells = [stateOf(session), [waitsFor(session)], valuesOf(session, cut), [session.rig ?? ""], spent(session), [distance(session.updated_at)]];
    if (!row.cells.length) row.insertCell().append(linkTo(session.id));
    cells.forEach((parts, index) => fill(row.cells[index + 1] ?? row.insertCell(), parts));
    return row;
  });
  if (old.size && performance.now() - pointedAt < POINTING_MS) return; // the order waits for a pointer that is aiming
  // The row with the focus stays in the page, and the others move around it.
  const focused = document.activeElement.closest("#rows tr"), at = rows.indexOf(focused);
  if (rows.length !== old.size || rows.some((row, index) => row !== body.children[index])) {
    for (const row of old.values()) if (row !== focused) row.remove();
    body.prepend(...rows.slice(0, Math.max(at, 0)));
    body.append(...rows.slice(at + 1));
  }
  focused?.classList.toggle("gone", at < 0);
  byId("list").hidden = !body.childElementCount;
}
byId("rows").addEventListener("pointermove", () => (pointedAt = performance.now()));

function showFacts(session) {
  const models = Object.entries(session.usage_by_model).map(([name, usage]) => `${name || "unnamed"} ${compact(tokensOf(usage))}`);
  const facts = {
    State: stateOf(session), "Waits for": [waitsFor(session)], Spent: spent(session), Models: [models.join(", ")],
    Values: valuesOf(session, (text) => text), Rig: [session.rig ?? ""], Owner: [session.holder ?? "none"],
    "Not listed": [session.trouble_dropped ? plural(session.trouble_dropped, "older failed turn") : ""],
  };
  Object.entries(facts).forEach(([name, parts], index) => {
    const pair = byId("facts").children[index] ?? byId("facts").appendChild(term(name, ""));
    fill(pair.lastChild, parts);
    pair.hidden = !pair.lastChild.textContent;
  });
  byId("stop").hidden = false;
  byId("stop").setAttribute("aria-disabled", !session.unfinished);
}

// The timeline's own page, in a frame that can reach neither this page nor its token. Later data is posted to it.
async function showTimeline(session, signal) {
  const [version, place] = [`${session.last_seq} ${session.holder}`, byId("timeline")];
  if (version === drawn) return;
  try {
    const page = await request(pathOf(session.id, "timeline"), { signal }), frame = place.querySelector("iframe");
    if (frame) {
      await frame.loaded;
      frame.contentWindow?.postMessage(new DOMParser().parseFromString(page, "text/html").getElementById("data").textContent, "*");
    } else {
      const made = Object.assign(element("iframe"), { title: "Timeline and transcript", sandbox: "allow-scripts", srcdoc: page });
      made.loaded = new Promise((resolve) => made.addEventListener("load", resolve));
      place.replaceChildren(made);
    }
    signal.throwIfAborted();
    drawn = version;
  } catch (failure) {
    if (!failure.status || failure.status === 503) throw failure;
    place.replaceChildren(element("p", "hint", `The timeline ${failure.isRefusal ? "is refused" : "cannot be shown"}: ${failure.message}`));
  }
}

// Stop cannot be undone, so it takes a second press, which is not the second half of a double click.
byId("stop").addEventListener("click", async ({ target, detail }) => {
  if (target.getAttribute("aria-disabled") === "true" || detail > 1) return;
  if (target.textContent === "Stop") return write(target, "Stop for good?");
  const { id } = here, say = (text) => here.id === id && (write(byId("stopped"), text), steady());
  write(target, "Stop");
  say("Stopping…");
  try {
    const { interrupted } = await post(pathOf(id, "interrupt"));
    say(interrupted ? "Stopped." : "No turn was running: it had ended, or somebody else stopped it first.");
  } catch (failure) {
    say(whyNot(failure));
  }
  refresh();
});
byId("stop").addEventListener("blur", ({ target }) => write(target, "Stop"));
