// The pointer, the keys and the search box.

let drag, lastPressed;
plot.addEventListener("pointerdown", (event) => {
  if (event.button === 0) drag = { x: event.clientX, from: view.from, target: event.target, moved: false };
});
plot.addEventListener("mousedown", (event) => drag && (drag.second = event.detail === 2));
addEventListener("pointermove", (event) => {
  if (drag && (drag.moved ||= Math.abs(event.clientX - drag.x) > 3)) {
    look(drag.from - ((event.clientX - drag.x) / width) * view.size, view.size);
  }
});
addEventListener("pointercancel", () => (drag = null));
// Not the click events: a redraw between press and release replaces their target.
addEventListener("pointerup", (event) => {
  const { bar, members } = drag && !drag.moved ? drag.target : {};
  const twice = bar === selected && (drag?.second || event.timeStamp - lastPressed < 400); // a finger has no count
  drag = null;
  if (!bar) return;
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
  Escape: closeDetails,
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
  const wanted = visible(event.target.value.trim()).toLowerCase();
  const exact = /^#\d+$/.test(wanted) && new RegExp(`${wanted}\\b`); // #4 is not #40
  const test = (bar) => (bar.words ??= wordsOf(bar)).includes(wanted) && (!exact || exact.test(bar.words));
  unmark();
  if (!wanted) byId("matches").value = "";
  else if (visit(test, event.shiftKey ? -1 : 1)) showMatches(exact ? new RegExp(exact, "g") : literally(wanted));
});
byId("find").addEventListener("input", unmark);

const literally = (text) => new RegExp(text.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&"), "giu");

// All that the details show, and the phrases that people try, such as "failed turn".
function wordsOf(bar) {
  const states = bar.status.split(/, (?:then )?/); // as in "unknown, cut off by a crash"
  if (bar.bad) states.push("failed"); // the legend's word for all that is red
  if (states.includes("left running") || states.includes("thread left behind")) states.push("straggler");
  const kinds = [bar.kind, kindOf(bar), ...(bar.facts.Call ? ["tool call"] : [])];
  const phrases = kinds.flatMap((kind) => states.flatMap((state) => [`${state} ${kind}`, `${kind} ${state}`]));
  const events = bar.events.map(([seq, type]) => `${type} #${seq}`);
  const said = bar.entries.flatMap((entry) => [entry.heading, entry.about, entry.text]);
  return visible([caption(bar), cost(bar), bar.models, ...phrases, ...events, ...Object.values(bar.facts), ...said].join("\n")).toLowerCase();
}

byId("next-failure").addEventListener("click", () => visit((bar) => bar.bad));
byId("whose").addEventListener("change", showTranscript);
byId("fold").addEventListener("change", refold);
byId("stops").addEventListener("change", (event) => showTeardown(event.target.selectedIndex));
scroller.addEventListener("scroll", redraw);
addEventListener("resize", unshareScreen);
new ResizeObserver(redraw).observe(scroller);

placeBars();
placeEntries();
summarise();
showTranscript();
refold();
draw();
