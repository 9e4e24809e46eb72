// Around the chart: the totals, the details, the transcript and the teardown.

for (const entry of data.transcript) {
  entry.bar = data.bars[entry.bar];
  entry.bar.entries.push(entry);
}
const loops = data.rows.filter((row) => row.kind === "loop");
const LINKS_SHOWN = 200, ENTRIES_IN_A_PART = 100;

function select(bar) {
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
  scroller.scrollTop = clamp(scroller.scrollTop, bar.top + 40 - scroller.clientHeight, bar.top - 30);
  select(bar);
  // Where the page scrolls, the chart may be off the screen, or under the details.
  const y = plot.getBoundingClientRect().top + bar.top;
  if (y < 0 || y > innerHeight * 0.55) scrollBy(0, y - innerHeight * 0.4);
}

// Goes to the bar after the selected one, or before it, among those that pass the test.
function visit(test, direction = 1) {
  const at = bars.indexOf(selected), found = bars.filter(test);
  const next = direction > 0
    ? bars.find((bar, index) => index > at && test(bar)) ?? found[0]
    : bars.findLast((bar, index) => index < at && test(bar)) ?? found.at(-1);
  if (next) reveal(next);
  byId("matches").value = next ? `${number(found.indexOf(next) + 1)} of ${number(found.length)}` : "none";
}

// Details

function showDetails(bar) {
  const [heading, facts] = [element("h2"), element("dl")];
  const close = Object.assign(button("", "Close", closeDetails), { id: "close" });
  heading.append(element("span", `pill ${bar.kind}${bar.bad ? " bad" : ""}`, kindOf(bar)), element("bdi", "", bar.label), close);
  const known = { Row: bar.row.name, Status: bar.status, Began: utc(bar.at), Took: took(bar), Tokens: cost(bar) };
  for (const [name, value] of Object.entries(known)) if (value) facts.append(term(name, value));
  for (const [relation, id] of bar.links.slice(0, LINKS_SHOWN)) {
    const other = data.bars[id], words = `${kindOf(other)} in ${other.row.name}: ${caption(other)}`;
    facts.append(linkTerm(relation, words, () => reveal(other), relation.startsWith("In ") ? "" : cost(other) && `\n${cost(other)}`));
  }
  if (bar.links.length > LINKS_SHOWN) facts.append(term("", `and ${number(bar.links.length - LINKS_SHOWN)} more`));
  const entry = entryNear(bar);
  if (entry) facts.append(linkTerm("Transcript", "read from here", () => showEntry(entry, true)));
  const events = bar.events.map(([seq, type]) => `${type} #${seq}`).join(", ");
  for (const [name, value] of Object.entries({ ...bar.facts, Events: events })) facts.append(term(name, value));
  const texts = bar.entries.filter((each) => each.text).slice(0, LINKS_SHOWN);
  const quotes = texts.flatMap((each) => [element("h3", "", each.heading), element("pre", "", each.text)]);
  byId("details").replaceChildren(heading, facts, ...quotes);
  byId("details").classList.add("shown");
  byId("details").scrollTop = 0;
}

const closeDetails = () => byId("details").classList.remove("shown");

function linkTerm(name, text, action, after = "") {
  const pair = term(name, after);
  pair.lastChild.prepend(button("link", text, action));
  return pair;
}

// The transcript

// A bar that says nothing itself, such as a hustle's, is found by the bar that it is linked to.
const entryNear = (bar) => bar.entries[0] ?? data.bars[bar.links[0]?.[1]]?.entries[0];

function showTranscript() {
  const loop = loops[byId("whose").selectedIndex]; // none for the last choice, which is all of them
  for (const entry of data.transcript) {
    const { row } = entry.bar;
    entry.node = !loop || row === loop || row.kind === "session" ? paragraph(entry, loop ? "" : `${row.name} · `) : null;
  }
  // The browser lays out only those parts of a long transcript that are in view.
  const nodes = data.transcript.flatMap((entry) => entry.node ?? []), parts = [];
  for (let start = 0; start < nodes.length; start += ENTRIES_IN_A_PART) {
    parts.push(element("div", nodes.length > ENTRIES_IN_A_PART ? "part" : ""));
    parts.at(-1).append(...nodes.slice(start, start + ENTRIES_IN_A_PART));
  }
  byId("transcript").replaceChildren(...parts);
}

function paragraph(entry, prefix) {
  const flags = `${entry.bad ? " bad" : ""}${entry.bar === selected ? " selected" : ""}`;
  const [node, top] = [element("article", `entry from-${entry.role}${flags}`), element("div")];
  const time = button("link", utc(entry.at).slice(11, 19), () => {
    const place = byId("transcript").scrollTop; // which the reader keeps
    reveal(entry.bar);
    byId("transcript").scrollTop = place;
  });
  time.title = `Show on the chart. ${utc(entry.at)}`;
  top.append(element("b", "", prefix + entry.heading), time);
  node.append(top);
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
  if (!scrollPage) scrollTo(scrollX, place);
}

// The teardown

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
    for (const job of step.jobs.toSorted((a, b) => a.finished - b.finished || b.duration - a.duration)) line.append(jobLine(job));
    return line;
  }));
}

function jobLine(job) {
  const ending = ` ${job.finished ? "ended after" : "still running after"} ${duration(job.duration)}`;
  const line = element("p", job.finished ? "job finished" : "job", job.bar === null ? job.name + ending : ending);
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

function summarise() {
  const tally = (count, noun) => term(count === 1 ? noun : `${noun}s`, number(count));
  const distinct = (fact, among) => new Set(among.map((bar) => bar.facts[fact]).filter(Boolean)).size;
  const ofKind = (kind) => bars.filter((bar) => bar.kind === kind);
  const inherited = data.inherited ? ` · ${number(data.inherited)} of its tokens were spent before the fork` : "";
  const source = data.source === null ? "" : ` · a fork of ${data.source}`;
  document.title = visible(`${data.id} · looprig timeline`);
  byId("title").textContent = visible(data.id);
  byId("subtitle").textContent = visible(`${data.headline} · ${number(data.events)} events from ${utc(data.origin)}${source}${inherited}`);
  byId("totals").append(
    term("elapsed", duration(data.last)),
    tally(distinct("Input", ofKind("turn")), "turn"),
    tally(ofKind("model").length, "model call"),
    tally(distinct("Call", bars), "tool call"),
    ...(ofKind("step").length ? [tally(distinct("Step", ofKind("step")), "step")] : []),
    term("tokens in", compact(data.usage.input_tokens)),
    term("tokens out", compact(data.usage.output_tokens)),
    failures((bar) => bar.kind === "turn" && bar.bad, "failed turn", "failed turns"),
    failures((bar) => bar.kind === "crash", "crash", "crashes"),
    failures((bar) => bar.kind === "teardown" && bar.bad, "failed teardown", "failed teardowns"),
  );
  byId("spending").style.display = data.spending.length ? "" : "none";
  byId("next-failure").hidden = !bars.some((bar) => bar.bad);
  for (const name of [...loops.map((row) => row.name), "every loop"]) byId("whose").append(element("option", "", name));
  byId("whose").hidden = loops.length < 2;

  const stops = data.teardowns.map((each) => data.bars[each.bar]), wedged = stops.findLastIndex((bar) => bar.bad);
  byId("stops").hidden = byId("key").hidden = !stops.length;
  for (const bar of stops) {
    byId("stops").append(element("option", "", `${bar.status}, at ${elapsed(bar.start, 0.1)}: ${bar.facts.Reason}`));
  }
  if (stops.length) showTeardown(wedged < 0 ? stops.length - 1 : wedged);
  else byId("waterfall").append(element("p", "hint", "The journal holds no teardown of this session."));
}
