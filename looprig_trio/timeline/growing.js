// In the console's frame, the page is sent newer data as its session runs, and keeps the reader's place.
const isAtTheEnd = (panel) => panel.scrollTop + panel.clientHeight >= panel.scrollHeight - 40;
const scrollToTheEnd = (panel) => (panel.scrollTop = panel.scrollHeight);

function grow(newer) {
  const [details, transcript, focused] = [byId("details"), byId("transcript"), document.activeElement];
  const [follows, place, hasDetails] = [isAtTheEnd(transcript), details.scrollTop, details.classList.contains("shown")];
  const panel = focused.closest("#totals, #details, #waterfall"), buttons = () => [...panel.querySelectorAll("button")];
  const [focusedAt, selectedAt, whose] = [panel && buttons().indexOf(focused), data.bars.indexOf(selected), byId("whose").value];

  newer.transcript = newer.transcript.map((entry, index) => {
    const old = data.transcript[index], isSame = old && Object.keys(entry).every((key) => key === "bar" || old[key] === entry[key]);
    return isSame ? Object.assign(old, { bar: entry.bar }) : entry;
  });
  data = newer;
  placeBars();
  placeEntries();
  selected = data.bars[selectedAt]?.kind === selected?.kind ? data.bars[selectedAt] : undefined;
  summarise();
  showTranscript({ reuse: byId("whose").value === whose });
  refold();

  if (selected) showDetails(selected);
  details.classList.toggle("shown", hasDetails && Boolean(selected));
  details.scrollTop = place;
  if (panel && document.hasFocus()) buttons()[focusedAt]?.focus({ preventScroll: true });
  if (follows) scrollToTheEnd(transcript);
}

if (location.href === "about:srcdoc") {
  document.body.classList.add("framed");
  addEventListener("message", (event) => event.source === parent && grow(JSON.parse(event.data)));
  // A frame may have no size yet when this runs.
  const sized = new ResizeObserver(() => byId("transcript").clientHeight && (scrollToTheEnd(byId("transcript")), sized.disconnect()));
  sized.observe(byId("transcript"));
}
