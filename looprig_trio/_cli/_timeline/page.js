// Only what is in view becomes an element, and bars too thin to tell apart share one.
const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const [plot, scroller] = [byId("plot"), byId("scroller")];
const THIN = 5, TRACK = 23, TURN_TRACK = 19, ROW_PADDING = 6, TICK_GAP = 84;
const KINDS = { wait: "waiting for a child", model: "model call", tool: "tool call", life: "life", mark: "event" };

function element(tag, className = "", text = "", box = {}) {
  const made = Object.assign(document.createElement(tag), { className, textContent: text });
  for (const [side, pixels] of Object.entries(box)) made.style[side] = `${pixels}px`;
  return made;
}

function term(name, value, className) {
  const pair = element("div", className);
  pair.append(element("dt", "", name), element("dd", "", value));
  return pair;
}

// Words for numbers

const number = (value) => value.toLocaleString("en");
const compact = new Intl.NumberFormat("en", { notation: "compact", maximumFractionDigits: 1 }).format;
const utc = (time) => `${new Date((data.origin + time) * 1000).toISOString().replace("T", " ").slice(0, -1)} UTC`;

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

// A time becomes a place by folding the idle stretches, and a place becomes a pixel through the view.

let folds, times, places, whole, view, width, selected;

function interpolate(from, to, value) {
  let low = 0, high = from.length - 1;
  while (high - low > 1) {
    const middle = (low + high) >> 1;
    if (from[middle] <= value) low = middle; else high = middle;
  }
  return to[low] + ((value - from[low]) * (to[high] - to[low])) / (from[high] - from[low]);
}

const placeOf = (time) => interpolate(times, places, time);
const pixelOf = (time) => ((placeOf(time) - view.from) / view.size) * width;
const timeAt = (pixel) => interpolate(places, times, view.from + (pixel / width) * view.size);
const clamp = (value, least, most) => Math.min(Math.max(value, least), most);

function refold() {
  const shown = view && view.size < whole && [timeAt(0), timeAt(width)];
  folds = byId("fold").checked ? data.folds : [];
  [times, places] = [[-1], [-1]];
  for (const [start, end, size] of [...folds, [data.end + 1, data.end + 2, 1]]) {
    const place = places.at(-1) + start - times.at(-1);
    times.push(start, end);
    places.push(place, place + size);
  }
  whole = Math.max(placeOf(data.end), 0.001) * 1.004;
  if (shown) look(placeOf(shown[0]), placeOf(shown[1]) - placeOf(shown[0])); else look(0, whole);
}

function look(from, size) {
  size = clamp(size, 0.0001, whole);
  view = { from: clamp(from, 0, whole - size), size };
  redraw();
}

function zoom(factor, about = 0.5) {
  const size = clamp(view.size / factor, 0.0001, whole);
  look(view.from + (view.size - size) * about, size);
}

function zoomTo(start, end) {
  const size = Math.max(placeOf(end) - placeOf(start), 0.002);
  look(placeOf(start) - size / 2, size * 2);
}

// Drawing

const bars = [];
let height = 0;
for (const row of data.rows) {
  row.top = height;
  height += ROW_PADDING;
  for (const track of row.tracks) {
    for (const bar of track) bars.push(Object.assign(bar, { row, top: height }));
    height += track[0].kind === "turn" ? TURN_TRACK : TRACK;
  }
  row.bottom = height = Math.max(height + ROW_PADDING - 3, row.top + 32);
}
bars.sort((a, b) => a.start - b.start || a.seq - b.seq);
for (const id of ["plot", "names"]) byId(id).style.height = `${height}px`;

let frame = 0;
function redraw() {
  frame ||= requestAnimationFrame(() => { frame = 0; draw(); });
}

function draw() {
  width = plot.clientWidth;
  const [drawn, names, axis] = [0, 1, 2].map(() => document.createDocumentFragment());
  const inView = (top, bottom) => bottom > scroller.scrollTop - 100 && top < scroller.scrollTop + innerHeight;
  drawTime(drawn, axis);
  for (const row of data.rows.filter((row) => inView(row.top, row.bottom))) {
    const name = element("div", `name ${row.kind}`, "", { top: row.top, paddingLeft: 14 + 12 * row.depth });
    name.append(element("b", "", row.name), element("small", "", row.tokens ? compact(row.tokens) : ""));
    name.title = `${row.name}: ${number(row.tokens)} tokens`;
    names.append(name);
    drawn.append(element("div", "rule", "", { top: row.top }));
    for (const track of row.tracks) if (inView(track[0].top, track[0].top)) drawTrack(drawn, track);
  }
  plot.replaceChildren(drawn);
  byId("names").replaceChildren(names);
  byId("axis").replaceChildren(axis);
  drawSpending();
}

function boxOf(start, end) {
  const [left, right] = [Math.max(pixelOf(start), -4), Math.min(pixelOf(end), width + 80)];
  return right >= 0 && left <= width ? { left, width: right - left } : null;
}

function drawTime(drawn, axis) {
  const labelled = [];
  for (const outage of data.outages) {
    const box = boxOf(outage.start, outage.end);
    if (box?.width >= 1) drawn.append(element("div", `outage${outage.bad ? " bad" : ""}`, "", box));
  }
  for (const [start, end] of folds) {
    const box = boxOf(start, end);
    if (!(box?.width >= 3)) continue;
    drawn.append(element("div", "fold", "", box));
    axis.append(element("div", "fold", box.width > 44 ? `+${duration(end - start)}` : "", box));
    if (box.width > 44) labelled.push(box);
  }
  const least = (view.size / width) * TICK_GAP, power = 10 ** Math.floor(Math.log10(least));
  const steps = least < 10 ? [1, 2, 5, 10].map((n) => n * power) : [15, 30, 60, 120, 300, 600, 1800, 3600, 10800, 21600, 43200];
  const step = steps.find((size) => size >= least) ?? Math.ceil(least / 86400) * 86400;
  for (let pixel = 0; pixel < width; ) {
    const round = Math.max(Math.ceil(timeAt(pixel) / step) * step, 0);
    // A time inside a fold says nothing, so the tick moves to where work goes on.
    const time = folds.find(([start, end]) => start < round && round < end)?.[1] ?? round;
    const label = elapsed(time, time === round ? step : Math.min(step / 10, 1));
    const left = pixelOf(time), right = left + 7 * label.length + 8;
    const fits = right < width && !labelled.some((box) => right > box.left && left < box.left + box.width);
    if (fits) {
      axis.append(element("div", "tick", label, { left }));
      drawn.append(element("div", "grid", "", { left }));
    }
    pixel = Math.max(left, pixel) + (fits ? TICK_GAP * 0.95 : 8);
  }
}

function drawTrack(drawn, track) {
  const groups = [];
  for (const bar of track) {
    const box = boxOf(bar.start, bar.end), last = groups.at(-1);
    if (!box) continue;
    if (box.width < THIN && last?.thin && box.left < last.box.left + THIN) {
      last.members.push(bar);
      last.box.width = box.left + box.width - last.box.left;
    } else groups.push({ box, thin: box.width < THIN, members: [bar] });
  }
  // A failure is never hidden behind its neighbours.
  const weight = (bar) => (bar === selected ? 2e12 : 0) + (bar.bad ? 1e12 : 0) + bar.end - bar.start;
  for (const { box, thin, members } of groups) {
    const bar = members.reduce((a, b) => (weight(b) > weight(a) ? b : a));
    const flags = { bad: bar.bad, thin, unended: !thin && bar.known_until !== null, selected: bar === selected };
    const classes = ["bar", bar.kind, ...Object.keys(flags).filter((flag) => flags[flag])].join(" ");
    const size = { left: box.left, top: bar.top, width: Math.max(box.width - 1, 3) };
    const made = element("div", classes, box.width > 30 ? caption(bar) : "", size);
    made.title = `${caption(bar)}, ${took(bar)}${members.length > 1 ? `, and ${members.length - 1} more` : ""}`;
    drawn.append(Object.assign(made, { bar, members }));
  }
}

const caption = (bar) => (["", "ok", "done"].includes(bar.status) ? bar.label : `${bar.label} · ${bar.status}`);

function took(bar) {
  if (bar.kind === "crash") return `no record for ${duration(bar.end - bar.start)}`;
  if (bar.known_until === null || bar.status === "running") return duration(bar.end - bar.start);
  return `at least ${duration(bar.known_until - bar.start)}`;
}

function drawSpending() {
  const canvas = byId("curve"), tall = canvas.clientHeight, total = data.spending.at(-1)?.[1];
  [canvas.width, canvas.height] = [width * devicePixelRatio, tall * devicePixelRatio];
  const pen = Object.assign(canvas.getContext("2d"), { strokeStyle: "#5560dc", fillStyle: "#5560dc24", lineWidth: 1.5 });
  pen.scale(devicePixelRatio, devicePixelRatio);
  let y = tall - 1;
  pen.moveTo(-5, tall);
  pen.lineTo(-5, y);
  for (const [time, spent] of data.spending) {
    const x = clamp(pixelOf(time), -5, width + 5);
    pen.lineTo(x, y);
    pen.lineTo(x, (y = tall - 1 - (spent / total) * (tall - 8)));
  }
  pen.lineTo(width + 5, y);
  pen.lineTo(width + 5, tall);
  pen.stroke();
  pen.fill();
}

// The panels

function select(bar) {
  selected = bar;
  const heading = element("h2"), facts = element("dl");
  heading.append(element("span", `pill ${bar.kind}${bar.bad ? " bad" : ""}`, KINDS[bar.kind] ?? bar.kind), bar.label);
  const lasted = bar.kind === "mark" ? "" : took(bar);
  const known = { Row: bar.row.name, Status: bar.status, Began: `${utc(bar.start)}, event ${bar.seq}`, Took: lasted };
  for (const [name, value] of Object.entries({ ...known, ...bar.facts })) if (value) facts.append(term(name, value));
  const texts = Object.entries(bar.texts).flatMap(([name, text]) => [element("h3", "", name), element("pre", "", text)]);
  byId("details").replaceChildren(heading, facts, ...texts);
  if (bar.kind === "teardown") showTeardown(data.teardowns.findIndex((each) => each.seq === bar.seq));
  redraw();
}

function reveal(bar) {
  const [left, right] = [pixelOf(bar.start), pixelOf(bar.end)];
  if (right - left < THIN && bar.end - bar.start > 0.001) zoom(20 / Math.max(right - left, 1e-6));
  if (pixelOf(bar.start) < 0 || pixelOf(bar.start) > width - 20) look(placeOf(bar.start) - view.size / 3, view.size);
  scroller.scrollTop = clamp(scroller.scrollTop, bar.top + 40 - scroller.clientHeight, bar.top - 30);
  select(bar);
}

// Goes to the bar after the selected one, or before it, among those that pass the test.
function visit(test, direction = 1) {
  const at = bars.indexOf(selected), found = bars.filter(test);
  const next = direction > 0
    ? bars.find((bar, index) => index > at && test(bar)) ?? found[0]
    : bars.findLast((bar, index) => index < at && test(bar)) ?? found.at(-1);
  if (next) reveal(next);
  return next ? `${number(found.indexOf(next) + 1)} of ${number(found.length)}` : "none";
}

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
    const [line, track] = [element("div", step.error ? "step bad" : "step"), element("div", "track")];
    if (step.timeout !== null) track.append(span("allowed", step.start, step.timeout));
    track.append(span("took", step.start, step.duration));
    line.append(element("code", "", step.name), track, element("span", "", duration(step.duration)));
    line.append(element("span", "deadline", step.timeout === null ? "" : `of ${duration(step.timeout)}`));
    if (step.error) line.append(element("p", "", step.error));
    return line;
  }));
}

function summarise() {
  const counted = (kind) => bars.filter((bar) => bar.kind === kind).length;
  const tally = (count, one, many, className) => term(count === 1 ? one : many, number(count), count ? className : "");
  const wedged = data.teardowns.filter((each) => each.bad).length;
  document.title = `${data.id} · looprig timeline`;
  byId("title").textContent = data.id;
  byId("subtitle").textContent = `${data.state.replaceAll("_", " ")} · ${number(data.events)} events from ${utc(0)}`;
  byId("totals").append(
    term("elapsed", duration(data.end)),
    tally(counted("turn"), "turn", "turns"),
    tally(counted("model"), "model call", "model calls"),
    tally(new Set(bars.map((bar) => bar.facts.Call).filter(Boolean)).size, "tool call", "tool calls"),
    term("tokens in", compact(data.usage.input_tokens)),
    term("tokens out", compact(data.usage.output_tokens)),
    tally(counted("crash"), "crash", "crashes", "bad"),
    tally(wedged, "failed teardown", "failed teardowns", "bad"),
  );
  byId("spending").style.display = data.spending.length ? "" : "none";
  byId("next-failure").hidden = !bars.some((bar) => bar.bad);
  byId("stops").hidden = byId("key").hidden = !data.teardowns.length;
  for (const each of data.teardowns) {
    byId("stops").append(element("option", "", `${each.facts.Reason} at ${elapsed(each.start, 0.1)}: ${each.status}`));
  }
  if (wedged) showTeardown(data.teardowns.findLastIndex((each) => each.bad));
  else if (data.teardowns.length) showTeardown(data.teardowns.length - 1);
  else byId("waterfall").append(element("p", "hint", "The journal holds no teardown of this session."));
}

// Input

let drag, lastPressed;
plot.addEventListener("pointerdown", (event) => {
  if (event.button === 0) drag = { x: event.clientX, from: view.from, target: event.target, moved: false };
});
addEventListener("pointermove", (event) => {
  if (drag && (drag.moved ||= Math.abs(event.clientX - drag.x) > 3)) {
    look(drag.from - ((event.clientX - drag.x) / width) * view.size, view.size);
  }
});
addEventListener("pointercancel", () => (drag = null));
// Not the click events: a redraw between press and release replaces their target.
addEventListener("pointerup", (event) => {
  const { bar, members } = drag && !drag.moved ? drag.target : {};
  drag = null;
  if (!bar) return;
  const twice = bar === selected && event.timeStamp - lastPressed < 400;
  lastPressed = event.timeStamp;
  if (twice || members.length > 1) zoomTo(members[0].start, members.at(-1).end);
  select(bar);
});
scroller.addEventListener("wheel", (event) => {
  const sideways = event.shiftKey ? event.deltaX || event.deltaY : Math.abs(event.deltaX) > Math.abs(event.deltaY) && event.deltaX;
  const about = clamp((event.clientX - plot.getBoundingClientRect().left) / width, 0, 1);
  if (event.ctrlKey || event.metaKey) zoom(Math.exp(clamp(-event.deltaY / 100, -0.5, 0.5)), about);
  else if (sideways) look(view.from + (sideways / width) * view.size, view.size);
  else return;
  event.preventDefault();
}, { passive: false });

const actions = { in: () => zoom(2), out: () => zoom(0.5), fit: () => look(0, whole) };
const keys = {
  "+": actions.in, "=": actions.in, "-": actions.out, 0: actions.fit,
  ArrowRight: () => visit(() => true), ArrowLeft: () => visit(() => true, -1),
};
for (const [id, action] of Object.entries(actions)) byId(id).addEventListener("click", action);
addEventListener("keydown", (event) => {
  if (!keys[event.key] || event.ctrlKey || event.metaKey || event.altKey || event.target.matches("#find, select")) return;
  event.preventDefault();
  keys[event.key]();
});
byId("find").addEventListener("keydown", (event) => {
  if (event.key !== "Enter") return;
  const wanted = event.target.value.toLowerCase();
  const words = (bar) => [bar.kind, caption(bar), ...Object.values(bar.facts), ...Object.values(bar.texts)];
  const test = (bar) => words(bar).some((text) => text.toLowerCase().includes(wanted));
  byId("matches").value = wanted && visit(test, event.shiftKey ? -1 : 1);
});
byId("next-failure").addEventListener("click", () => (byId("matches").value = visit((bar) => bar.bad)));
byId("fold").addEventListener("change", refold);
byId("stops").addEventListener("change", (event) => showTeardown(event.target.selectedIndex));
scroller.addEventListener("scroll", redraw);
new ResizeObserver(redraw).observe(scroller);

summarise();
refold();
draw();
