// Puts the cards together, and keeps a live page fresh.

const RETRY_SECONDS = 3;
const PATIENCE_SECONDS = 10;
// Figures that are older than this are not called live, whatever the reason.
const LIVE_SECONDS = 12;
const main = document.querySelector("main");
let figures = JSON.parse(document.getElementById("figures").textContent);
let drawnWidth = 0;
let shownSection = null;
const live = "refresh_seconds" in figures && location.protocol !== "file:"
  ? { paused: false, lost: false, timer: null, asked: 0, arrivedMs: Date.now() }
  : null;
const isOtherSpan = () => Boolean(live) && figures.recent !== state.recent;

function cards() {
  const { tables, notes } = figures;
  // They come with the longest first. On a live page that order would change under the pointer.
  const sections = live ? [...figures.sections].sort((a, b) => BY_NAME.compare(a.title, b.title)) : figures.sections;
  const section = (shownSection = sections.find((each) => sectionKey(each) === state.section) ?? figures.sections[0]);
  const changes = changesCards(figures.history, section);
  if (!section && !tables.length) return [changes, emptyState()];
  const isStandIn = section && state.section && state.section !== sectionKey(section);
  const padding = parseFloat(getComputedStyle(main).getPropertyValue("--pad"));
  const groups = (isThunks) =>
    section.groups.filter((each) => (each.of === "thunks") === isThunks).map((each) => groupCard(figures, section, each));
  return [
    isStandIn && note(`${JSON.parse(state.section).join(" ").trim()} has no steps here, so another is shown.`),
    html("div", { class: "top", "data-key": "top" }, verdict(figures, section), chooser(sections, section)),
    changes,
    section && [
      html("div", { class: "pair", "data-key": "pair" }, speedCard(section), categoriesCard(section)),
      adviceCard(section),
      rooflineCard(figures, section, main.clientWidth - 2 * padding - 2),
      groups(false),
      shapesCard(section),
      timelineCard(section, !isOtherSpan() && !isStandIn),
      groups(true),
    ],
    tables.map(plainCard),
    html("footer", {}, notes.map((each) => note(each))),
  ];
}

function emptyState() {
  const [title, hint] = !live
    ? [figures.verdict, "This profile holds no steps, bricks, phases or tiles."]
    : figures.recent
      ? ["No data in this span", "Nothing ran lately. “Everything” goes back to the start."]
      : ["No data yet", "Figures appear once an instrumented model, or a timer, has run."];
  return html("div", { class: "empty" }, html("h1", {}, title), note(hint), figures.notes.map((each) => note(each)));
}

const selectedCards = () =>
  getSelection().isCollapsed ? [] : [...main.children].filter((node) => getSelection().containsNode(node, true));

// Everything is built anew from `figures` and `state`, and the page is changed to match. A refresh
// leaves alone the cards that hold selected text, and marks them.
function draw(isRefresh = false) {
  const held = new Set(isRefresh ? selectedCards() : []);
  const focused = document.activeElement;
  const around = [];
  for (let node = focused; main.contains(node); node = node.parentNode) around.push(node);
  // A row that changes places is moved, and so forgets how far its lists were scrolled.
  const scrolled = [...main.querySelectorAll(".inside .scroll")].map((node) => [node, node.scrollLeft, node.scrollTop]);
  drawnWidth = main.clientWidth;
  update(main, cards(), (node) => held.has(node));
  for (const [node, left, top] of scrolled) if (node.scrollLeft !== left || node.scrollTop !== top) node.scrollTo(left, top);
  for (const node of held) node.classList.add("held");
  if (!focused.isConnected) nearestControl(around)?.focus({ preventScroll: true });
  updateTip();
  drawHeader();
}

const nearestControl = (ancestors) =>
  ancestors.map((node) => node.isConnected && node.querySelector("button, [tabindex]")).find(Boolean);

function fileName() {
  const name = location.pathname.split("/").at(-1);
  try {
    return decodeURIComponent(name);
  } catch {
    return name;
  }
}

function drawHeader() {
  const source = live ? `${figures.source} at ${location.host}` : figures.source || fileName();
  const steps = figures.sections.flatMap((each) => each.steps.map(asStep));
  const ended = most(steps, (step) => step.end);
  const made = dateAndTime(figures.made_unix_seconds * 1000);
  document.title = [shownSection?.title, live ? location.host : source, "opscope"].filter(Boolean).join(" · ");
  const origin = live ? [made] : [ended > EARLIEST_TRUE_TIME_NS && `recorded ${dateAndTime(ended / 1e6)}`, `written ${made}`];
  const words = [source, ...origin].filter(Boolean).join(" · ");
  const line = document.getElementById("source");
  if (getSelection().isCollapsed || !getSelection().containsNode(line, true)) update(line, words);
  if (live) drawControls();
}

function drawControls() {
  const span = (title, recent) =>
    button(title, { "aria-pressed": state.recent === recent, onclick: () => showSpan(recent) }, title);
  const pause = () => {
    live.paused = !live.paused;
    drawControls();
    refresh();
  };
  update(document.getElementById("controls"), [
    html("span", { class: "segments", role: "group", "aria-label": "Span" }, span("Last minute", true), span("Everything", false)),
    html("span", { class: "segments" }, button("pause", { onclick: pause }, live.paused ? "Resume" : "Pause")),
    html("span", { class: "segments" }, recordButton()),
  ]);
  drawRecording();
  const age = figures.age_seconds + (Date.now() - live.arrivedMs) / 1000;
  const old = age < 120 ? `${Math.round(age)} s old` : `${Math.round(age / 60)} min old`;
  const [condition, words] = live.lost ? ["lost", `Offline, ${old}`]
    : live.paused ? ["paused", `Paused, ${old}`]
    : isOtherSpan() ? ["old", "Loading"]
    : age > LIVE_SECONDS ? ["old", old]
    : ["live", "Live"];
  const pace = live.paused || live.lost ? "" : `, every ${Math.round(figures.refresh_seconds)} s`;
  const why = pace && figures.refresh_seconds > LIVE_SECONDS ? " to keep within the budget" : "";
  update(document.getElementById("status"), [html("b", { class: condition }, words), ` ${figures.span}${pace}${why}`]);
  const banner = document.getElementById("lost");
  update(banner, live.lost && `Connection lost. These figures are from ${clockTime(figures.made_unix_seconds * 1000)}. Trying again.`);
  banner.hidden = !live.lost;
  main.classList.toggle("stale", live.lost || isOtherSpan());
}

function showSpan(recent) {
  live.paused = false;
  choose({ recent, step: recent === state.recent ? state.step : null });
  refresh();
}

// A page that is paused or out of sight asks for nothing, so it adds no overhead to the host.
async function refresh() {
  clearTimeout(live.timer);
  const asked = ++live.asked;
  if (live.paused || document.hidden) return;
  let answer = null;
  try {
    const response = await fetch(state.recent ? "view?recent" : "view", { signal: AbortSignal.timeout(1000 * PATIENCE_SECONDS) });
    if (response.ok) answer = await response.json();
  } catch {
    // Shown below as a lost connection.
  }
  if (asked !== live.asked) return;
  live.lost = !answer?.sections;
  const isAskedFor = isOtherSpan();
  if (!live.lost) {
    [figures, live.arrivedMs] = [answer, Date.now()];
    hearOfRecording(figures.recording);
  }
  live.timer = setTimeout(refresh, 1000 * (live.lost ? RETRY_SECONDS : figures.refresh_seconds));
  draw(!isAskedFor);
}

// Until somebody reads it, the page shows whichever kind of step has most time.
function keepSection() {
  state.section ??= shownSection && sectionKey(shownSection);
}

if (live) hearOfRecording(figures.recording);
recall();
draw();
new ResizeObserver(() => {
  if (main.clientWidth !== drawnWidth) requestAnimationFrame(() => draw());
}).observe(main);
addEventListener("keydown", (event) => event.key === "Escape" && hideTip());
for (const type of ["pointerdown", "focusin", "scroll"]) addEventListener(type, keepSection, { capture: true });
addEventListener("hashchange", () => {
  recall();
  draw();
  if (isOtherSpan()) refresh();
});
if (live) {
  live.timer = setTimeout(refresh, isOtherSpan() ? 0 : 1000 * figures.refresh_seconds);
  setInterval(() => {
    if (document.hidden) return;
    followRecording();
    drawControls();
  }, 1000);
  document.addEventListener("visibilitychange", () => {
    drawControls();
    refresh();
  });
  document.addEventListener("selectionchange", () => {
    if (!getSelection().isCollapsed) keepSection();
    else if (main.querySelector(".held")) draw();
  });
}
