// The chart. Only what is in view becomes an element, and bars too thin to tell apart share one.
const [plot, scroller] = [byId("plot"), byId("scroller")];
const THIN = 5, TRACK = 23, TURN_TRACK = 19, ROW_PADDING = 6, TICK_GAP = 84;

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

let bars;
function placeBars() {
  bars = [];
  let height = 0;
  for (const row of data.rows) {
    row.top = height;
    height += ROW_PADDING;
    row.tracks = row.tracks.map((track) => track.map((id) => data.bars[id]));
    for (const track of row.tracks) {
      for (const bar of track) bars.push(Object.assign(bar, { row, top: height, entries: [] }));
      height += track[0].kind === "turn" ? TURN_TRACK : TRACK;
    }
    row.bottom = height = Math.max(height + ROW_PADDING - 3, row.top + (row.task ? 44 : 32));
  }
  bars.sort((a, b) => a.start - b.start || a.events[0][0] - b.events[0][0]);
  for (const id of ["plot", "names"]) byId(id).style.height = `${height}px`;
}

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
    name.append(element("b", "", row.agents), element("span", "number", `${row.number ?? ""}`));
    name.append(element("small", "", row.tokens ? compact(row.tokens) : ""), element("span", "task", row.task));
    name.title = visible(`${row.name}: ${number(row.tokens)} tokens${row.money && `, ${row.money}`}\n${row.task}`.trim());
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
  for (const [start, end, crashed] of data.outages) {
    const box = boxOf(start, end);
    if (box?.width >= 1) drawn.append(element("div", `outage${crashed ? " bad" : ""}`, "", box));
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
    if (time > data.last) break; // past it is room to draw open ends, and no time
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
    const flags = { bad: bar.bad, thin, unsure: !thin && bar.gaps.length, selected: bar === selected };
    const classes = ["bar", bar.kind, ...Object.keys(flags).filter((flag) => flags[flag])].join(" ");
    const size = { left: box.left, top: bar.top, width: Math.max(box.width - 1, 3) };
    const made = element("div", classes, box.width > 30 ? caption(bar) : "", size);
    const more = members.length > 1 && `and ${members.length - 1} more`;
    made.title = visible([caption(bar), took(bar), bar.kind !== "model" && cost(bar), more].filter(Boolean).join(", "));
    if (flags.unsure) made.append(...knownParts(bar, box.left));
    drawn.append(Object.assign(made, { bar, members }));
  }
}

// A bar with gaps is an outline, with a solid line under the parts that the journal knows.
function knownParts(bar, left) {
  const edges = [bar.start, ...bar.gaps.flat(), bar.end];
  const boxes = edges.flatMap((edge, index) => (index % 2 ? [] : boxOf(edge, edges[index + 1]) ?? []));
  return boxes.map((box) => element("i", "", "", { left: box.left - left, width: box.width }));
}

function drawSpending() {
  const canvas = byId("curve"), tall = canvas.clientHeight, total = data.spending.at(-1)?.[1];
  [canvas.width, canvas.height] = [width * devicePixelRatio, tall * devicePixelRatio];
  const pen = Object.assign(canvas.getContext("2d"), { strokeStyle: "#6f79e8", fillStyle: "#6f79e830", lineWidth: 1.5 });
  pen.scale(devicePixelRatio, devicePixelRatio);
  const right = clamp(pixelOf(data.last), -5, width + 5);
  let y = tall - 1;
  pen.moveTo(-5, tall);
  pen.lineTo(-5, y);
  for (const [time, spent] of data.spending) {
    const x = clamp(pixelOf(time), -5, width + 5);
    pen.lineTo(x, y);
    pen.lineTo(x, (y = tall - 1 - (spent / total) * (tall - 8)));
  }
  pen.lineTo(right, y);
  pen.stroke();
  pen.lineTo(right, tall);
  pen.fill();
}
