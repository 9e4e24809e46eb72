// Around the chart: the totals, the details, the transcript and the teardown.

const LINKS_SHOWN = 200, ENTRIES_IN_A_PART = 100, MARKS_IN_A_TEXT = 200;
let loops, spansDays;

function placeEntries() {
  for (const entry of data.transcript) {
    entry.bar = data.bars[entry.bar];
    entry.bar.entries.push(entry);
  }
  loops = data.rows.filter((row) => row.kind === "loop");
  spansDays = new Set(data.transcript.map((entry) => dayOf(entry.at))).size > 1;
}

function select(bar) {
  unmark();
  for (const entry of selected?.entries ?? []) entry.node?.classList.remove("selected");
  selected = bar;
  showDetails(bar);
  showEntry(entryNear(bar));
  for (const entry of bar.entries) entry.node?.classList.add("selected");
  if (bar.kind === "teardown") showTeardown(data.teardowns.findIndex((each) => data.bars[each.bar] === bar));
  redraw();
}

function reveal(bar) {
  const [left, right] = [pixelOf(bar.start), pixelOf(bar.end)];
  if (right - left < THIN && bar.end - bar.start > 0.001) zoom(20 / Math.max(right - left, 1e-6));
  if (pixelOf(bar.start) < 0 || pixelOf(bar.start) > width - 20) look(placeOf(bar.start) - view.size / 3, view.size);
  select(bar);
  shareScreen();
  scroller.scrollTop = Math.max(Math.min(scroller.scrollTop, bar.top - 30), bar.top + 28 - scroller.clientHeight);
}

// Where the details lie over the page, the chart ends above them and scrolls by itself. Scrolling the page in its
// place would take the button that was pressed from under the pointer.
function shareScreen() {
  if (getComputedStyle(byId("details")).position !== "fixed") return;
  const top = () => scroller.getBoundingClientRect().top;
  if (top() < 0 || top() > innerHeight - 130) scrollBy(0, byId("toolbar").getBoundingClientRect().top);
  const edge = Math.max(innerHeight * 0.6, top() + 50);
  document.body.style.setProperty("--chart", `${edge - top()}px`);
  document.body.style.setProperty("--details", `${innerHeight - edge}px`);
}

function unshareScreen() {
  for (const name of ["--chart", "--details"]) document.body.style.removeProperty(name);
}

// Goes to the bar after the selected one, or before it, among those that pass the test.
function visit(test, direction = 1) {
  const at = bars.indexOf(selected), found = bars.filter(test);
  const next = direction > 0
    ? bars.find((bar, index) => index > at && test(bar)) ?? found[0]
    : bars.findLast((bar, index) => index < at && test(bar)) ?? found.at(-1);
  if (next) reveal(next);
  byId("matches").value = next ? `${number(found.indexOf(next) + 1)} of ${number(found.length)}` : "none";
  return next;
}

// Marks on what Find has found

function mark(root, pattern) {
  const texts = [], walker = document.createTreeWalker(root, NodeFilter.SHOW_TEXT);
  while (walker.nextNode()) if (!walker.currentNode.parentElement.matches("dt, button")) texts.push(walker.currentNode);
  for (const text of texts) {
    // From the last, so that each split leaves the earlier positions as they are.
    for (const match of [...text.data.matchAll(pattern)].slice(0, MARKS_IN_A_TEXT).reverse()) {
      const found = text.splitText(match.index);
      found.splitText(match[0].length);
      found.replaceWith(element("mark", "", match[0]));
    }
  }
}

function unmark() {
  for (const each of document.querySelectorAll("mark")) {
    const parent = each.parentNode;
    each.replaceWith(each.textContent);
    parent.normalize();
  }
}

// Scrolls a panel to the first mark in a part of it, and first the long text that holds the mark.
function showMark(panel, part = panel) {
  const found = part.querySelector("mark");
  for (const box of found ? [found.closest("pre") ?? panel, panel] : []) {
    const y = found.getBoundingClientRect().top - box.getBoundingClientRect().top;
    if (y < 0 || y > box.clientHeight - 40) box.scrollTop += y - box.clientHeight / 2;
  }
}

function showMatches(pattern) {
  for (const root of [byId("details"), ...selected.entries.flatMap((entry) => entry.node ?? [])]) mark(root, pattern);
  showMark(byId("details"));
  showEntry(markedEntry(selected));
}

const markedEntry = (bar) => bar.entries.find((entry) => entry.node?.querySelector("mark"));

// Details

function showDetails(bar) {
  const [heading, facts] = [element("h2"), element("dl")];
  const close = Object.assign(button("", "Close", closeDetails), { id: "close" });
  heading.append(element("span", `pill ${bar.kind}${bar.bad ? " bad" : ""}`, kindOf(bar)), element("bdi", "", bar.label));
  const known = { Row: bar.row.name, Status: bar.status, Began: utc(bar.at), Took: took(bar), Tokens: cost(bar), "By model": bar.models };
  for (const [name, value] of Object.entries(known)) if (value) facts.append(term(name, value));
  for (const [relation, id] of bar.links.slice(0, LINKS_SHOWN)) {
    const other = data.bars[id], words = `${kindOf(other)} in ${other.row.name}: ${caption(other)}`;
    facts.append(linkTerm(relation, words, () => reveal(other), relation.startsWith("In ") ? "" : cost(other) && `\n${cost(other)}`));
  }
  if (bar.links.length > LINKS_SHOWN) facts.append(term("", `and ${number(bar.links.length - LINKS_SHOWN)} more`));
  const entry = entryNear(bar);
  if (entry) facts.append(linkTerm("Transcript", "read from here", () => showEntry(markedEntry(bar) ?? entry, true)));
  const events = bar.events.map(([seq, type]) => `${type} #${seq}`).join(", ");
  for (const [name, value] of Object.entries({ ...bar.facts, Events: events })) facts.append(term(name, value));
  const texts = bar.entries.filter((each) => each.text || each.about).slice(0, LINKS_SHOWN);
  const quotes = texts.flatMap((each) => [
    element("h3", "", [each.heading, each.about].filter(Boolean).join(" · ")),
    ...(each.text ? [element("pre", "", each.text)] : []),
  ]);
  byId("details").replaceChildren(close, heading, facts, ...quotes);
  byId("details").classList.add("shown");
  byId("details").scrollTop = 0;
}

function closeDetails() {
  byId("details").classList.remove("shown");
  unshareScreen();
}

function linkTerm(name, text, action, after = "") {
  const pair = term(name, after);
  pair.lastChild.prepend(button("link", text, action));
  return pair;
}

// The transcript

// A bar that says nothing itself, such as a hustle's, is found by the bar that it is linked to.
const entryNear = (bar) => bar.entries[0] ?? data.bars[bar.links[0]?.[1]]?.entries[0];

function showTranscript({ reuse } = {}) {
  const loop = loops[byId("whose").selectedIndex]; // none for the last choice, which is all of them
  for (const entry of data.transcript) {
    const { row } = entry.bar;
    const isShown = !loop || row === loop || row.kind === "session";
    entry.node = isShown ? (reuse && entry.node) || paragraph(entry, loop ? "" : `${row.name} · `) : null;
  }
  // The browser lays out only those parts of a long transcript that are in view.
  const nodes = data.transcript.filter((entry) => entry.node).flatMap(afterItsDay), parts = [];
  for (let start = 0; start < nodes.length; start += ENTRIES_IN_A_PART) {
    const part = byId("transcript").children[parts.length] ?? element("div");
    part.className = nodes.length > ENTRIES_IN_A_PART ? "part" : "";
    adopt(part, nodes.slice(start, start + ENTRIES_IN_A_PART));
    parts.push(part);
  }
  adopt(byId("transcript"), parts);
}

// As `replaceChildren`, but the first nodes, if they are there already, keep their focus, selection and scrolling.
function adopt(parent, nodes) {
  let same = 0;
  while (same < nodes.length && parent.children[same] === nodes[same]) same++;
  while (parent.children.length > same) parent.lastChild.remove();
  parent.append(...nodes.slice(same));
}

function afterItsDay(entry, index, shown) {
  const isSameDay = index > 0 && dayOf(shown[index - 1].at) === dayOf(entry.at);
  return isSameDay ? [entry.node] : [(entry.day ??= element("p", "day", `${dayOf(entry.at)} UTC`)), entry.node];
}

function paragraph(entry, prefix) {
  const flags = `${entry.bad ? " bad" : ""}${entry.bar === selected ? " selected" : ""}`;
  const [node, top] = [element("article", `entry from-${entry.role}${flags}`), element("div")];
  const day = spansDays ? `${monthAndDay(entry.at * 1000)} ` : ""; // a jump may land far from the day's line
  const time = button("link", day + utc(entry.at).slice(11, 19), () => {
    const place = byId("transcript").scrollTop; // which the reader keeps
    reveal(entry.bar);
    byId("transcript").scrollTop = place;
  });
  time.title = `Show on the chart. ${utc(entry.at)}`;
  top.append(element("b", "", prefix + entry.heading), time);
  node.append(top);
  if (entry.about) node.append(element("p", "about", entry.about));
  if (entry.text) node.append(element(["call", "result"].includes(entry.role) ? "pre" : "p", "", entry.text));
  return node;
}

function showEntry(entry, scrollPage = false) {
  if (!entry) return;
  if (!entry.node) {
    byId("whose").selectedIndex = loops.indexOf(entry.bar.row);
    showTranscript();
  }
  if (scrollPage) closeDetails();
  const place = scrollY;
  entry.node.scrollIntoView({ block: "start" });
  showMark(byId("transcript"), entry.node);
  if (!scrollPage) scrollTo(scrollX, place);
}

// The teardown

const OUTCOMES = {
  held: (took) => `still running after ${took}`,
  "perhaps held": (took) => `still running after ${took}, perhaps only as a thread left behind earlier`,
  ended: (took) => `ended after ${took}`,
  "left before": () => "is a thread left behind earlier, and was not waited for",
};

function showTeardown(index) {
  let reached = 0;
  const steps = data.teardowns[index].steps.map((step) => ({ ...step, start: (reached += step.duration) - step.duration }));
  const scale = Math.max(reached, ...steps.map((step) => step.start + (step.timeout ?? 0))) || 1;
  const span = (className, start, seconds) => {
    const made = element("div", className);
    Object.assign(made.style, { left: `${(100 * start) / scale}%`, width: `${(100 * seconds) / scale}%` });
    return made;
  };
  byId("stops").selectedIndex = index;
  byId("waterfall").replaceChildren(...steps.map((step) => {
    const [line, track] = [element("div", step.error ? "phase bad" : "phase"), element("div", "track")];
    if (step.timeout !== null) track.append(span("allowed", step.start, step.timeout));
    track.append(span("took", step.start, step.duration));
    line.append(element("code", "", step.name), track, element("span", "", duration(step.duration)));
    line.append(element("span", "deadline", step.timeout === null ? "" : `of ${duration(step.timeout)}`));
    if (step.error) line.append(element("p", "", step.error));
    const rank = (job) => Object.keys(OUTCOMES).indexOf(job.outcome);
    line.append(...step.jobs.toSorted((a, b) => rank(a) - rank(b) || b.duration - a.duration).map(jobLine));
    return line;
  }));
}

function jobLine(job) {
  const ending = ` ${OUTCOMES[job.outcome](duration(job.duration))}`;
  const line = element("p", job.outcome.endsWith("held") ? "job" : "job blameless", job.bar === null ? job.name + ending : ending);
  if (job.bar !== null) line.prepend(button("link", job.name, () => reveal(data.bars[job.bar])));
  return line;
}

// The totals

// A count of failures is a button that goes from one to the next.
function failures(test, one, many) {
  const count = bars.filter(test).length;
  if (!count) return term(many, "0");
  const pair = linkTerm(count === 1 ? one : many, number(count), () => visit(test));
  pair.className = "bad";
  return pair;
}

// The option that is chosen stays so, though others come before it.
function offer(menu, names) {
  const old = new Map([...menu.options].map((option) => [option.textContent, option])), chosen = menu.selectedOptions[0];
  const take = (name) => { const option = old.get(name); old.delete(name); return option; };
  adopt(menu, names.map((name) => take(visible(name)) ?? element("option", "", name)));
  if (chosen?.isConnected) chosen.selected = true;
}

function summarise() {
  const tally = (count, noun) => term(count === 1 ? noun : `${noun}s`, number(count));
  const distinct = (fact, among) => new Set(among.map((bar) => bar.facts[fact]).filter(Boolean)).size;
  const ofKind = (kind) => bars.filter((bar) => bar.kind === kind);
  const inherited = data.inherited ? ` · its history cost ${number(data.inherited)} tokens there, not counted here` : "";
  const source = data.source === null ? "" : ` · a fork of ${data.source}`;
  document.title = visible(`${data.id} · looprig timeline`);
  byId("title").textContent = visible(data.id);
  byId("subtitle").textContent = visible(`${data.headline} · ${number(data.events)} events from ${utc(data.origin)}${source}${inherited}`);
  byId("totals").replaceChildren(
    term("elapsed", duration(data.last)),
    tally(distinct("Input", ofKind("turn")), "turn"),
    tally(ofKind("model").length, "model call"),
    tally(distinct("Call", bars), "tool call"),
    ...(ofKind("step").length ? [tally(distinct("Step", ofKind("step")), "step")] : []),
    term("tokens in", compact(data.usage.input_tokens)),
    term("tokens out", compact(data.usage.output_tokens)),
    ...(data.money ? [Object.assign(term("at list prices", data.money), { title: visible(data.models) })] : []),
    failures((bar) => bar.kind === "turn" && bar.bad, "failed turn", "failed turns"),
    failures((bar) => bar.kind === "crash", "crash", "crashes"),
    failures((bar) => bar.kind === "teardown" && bar.bad, "failed teardown", "failed teardowns"),
  );
  byId("spending").style.display = data.spending.length ? "" : "none";
  byId("next-failure").hidden = !bars.some((bar) => bar.bad);
  // Room for the longest count, so that none pushes the buttons about.
  byId("matches").style.width = `${2 * number(bars.length).length + 3}ch`;
  const names = loops.map((row) => (row.task ? `${row.name}: ${row.task.slice(0, 60)}` : row.name));
  const isFirstTime = !byId("whose").length;
  offer(byId("whose"), [...names, "every loop"]);
  if (isFirstTime) byId("whose").selectedIndex = Math.max(loops.findIndex((row) => data.transcript.some((entry) => entry.bar.row === row)), 0);
  byId("whose").hidden = loops.length < 2;

  const stops = data.teardowns.map((each) => data.bars[each.bar]), wedged = stops.findLastIndex((bar) => bar.bad);
  byId("stops").hidden = byId("key").hidden = !stops.length;
  const chosen = byId("stops").length === stops.length && byId("stops").selectedIndex;
  offer(byId("stops"), stops.map((bar) => `${bar.status}, at ${elapsed(bar.start, 0.1)}: ${bar.facts.Reason}`));
  if (stops.length) showTeardown(chosen !== false ? chosen : wedged < 0 ? stops.length - 1 : wedged);
  else byId("waterfall").replaceChildren(element("p", "hint", "The journal holds no teardown of this session."));
}
