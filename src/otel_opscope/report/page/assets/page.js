// Puts the cards together, and keeps a live page fresh.

const RETRY_SECONDS = 3;
const PATIENCE_SECONDS = 10;
const main = document.querySelector("main");
let figures = JSON.parse(document.getElementById("figures").textContent);
let drawnWidth = 0;
const live = "refresh_seconds" in figures && location.protocol !== "file:"
  ? { recent: false, paused: false, lost: false, timer: null, asked: 0 }
  : null;

function cards() {
  const { sections, tables, notes } = figures;
  const section = sections.find((each) => sectionKey(each) === state.section) ?? sections[0];
  if (!section && !tables.length) return emptyState();
  const padding = parseFloat(getComputedStyle(main).getPropertyValue("--pad"));
  const groups = (isThunks) =>
    section.groups.filter((each) => (each.of === "thunks") === isThunks).map((each) => groupCard(figures, section, each));
  return [
    html("div", { class: "top" }, verdict(figures, section), chooser(sections, section)),
    section && [
      html("div", { class: "pair" }, speedCard(section), categoriesCard(section)),
      adviceCard(section),
      rooflineCard(figures, section, main.clientWidth - 2 * padding - 2),
      groups(false),
      shapesCard(section),
      timelineCard(section),
      groups(true),
    ],
    tables.map(plainCard),
    html("footer", {}, notes.map((each) => note(each))),
  ];
}

function emptyState() {
  const [title, hint] = !live
    ? [figures.verdict, "This profile holds no steps, bricks, phases or tiles."]
    : live.recent
      ? ["No data in this span", "Nothing ran lately. “Everything” goes back to the start."]
      : ["No data yet", "Figures appear once an instrumented model, or a timer, has run."];
  return html("div", { class: "empty" }, html("h1", {}, title), note(hint), figures.notes.map((each) => note(each)));
}

// Everything is built anew from `figures` and `state`; the focus and scrolling are put back.
function draw() {
  const keyed = () => [...document.querySelectorAll("[data-key]")];
  const focused = document.activeElement?.dataset?.key;
  const scrolled = new Map(
    [...main.querySelectorAll(".scroll")].map((node) => [node.dataset.key, [node.scrollLeft, node.scrollTop]]),
  );
  hideTip();
  drawnWidth = main.clientWidth;
  main.replaceChildren(fill(document.createDocumentFragment(), {}, [cards()]));
  if (live) drawControls();
  for (const node of keyed()) {
    const place = scrolled.get(node.dataset.key);
    if (place?.some(Boolean)) node.scrollTo(...place);
    if (node.dataset.key === focused) node.focus({ preventScroll: true });
  }
}

function drawControls() {
  const change = (changes) => () => {
    Object.assign(live, changes);
    draw();
    refresh();
  };
  const span = (title, recent) =>
    button(title, { "aria-pressed": live.recent === recent, onclick: change({ recent, paused: false }) }, title);
  document.getElementById("controls").replaceChildren(
    html("span", { class: "segments", role: "group", "aria-label": "Span" }, span("Last minute", true), span("Everything", false)),
    html("span", { class: "segments" }, button("pause", { onclick: change({ paused: !live.paused }) }, live.paused ? "Resume" : "Pause")),
  );
  const made = clockTime(figures.made_unix_seconds * 1000);
  const pace = live.paused || live.lost ? "" : `, every ${Math.round(figures.refresh_seconds)} s`;
  const condition = live.lost ? "lost" : live.paused ? "paused" : "live";
  const status = document.getElementById("status");
  status.replaceChildren(html("b", { class: condition }, live.lost ? "Offline" : capital(condition)), ` ${figures.span} · as of ${made}${pace}`);
  const banner = document.getElementById("lost");
  const warning = live.lost ? `Connection lost. These figures are from ${made}. Trying again.` : "";
  if (banner.textContent !== warning) banner.textContent = warning;
  banner.hidden = !live.lost;
  main.classList.toggle("stale", live.lost);
}

// A page that is paused or out of sight asks for nothing, so it costs the host nothing.
async function refresh() {
  clearTimeout(live.timer);
  const asked = ++live.asked;
  if (live.paused || document.hidden) return;
  let answer = null;
  try {
    const response = await fetch(live.recent ? "view?recent" : "view", { signal: AbortSignal.timeout(1000 * PATIENCE_SECONDS) });
    if (response.ok) answer = await response.json();
  } catch {
    // Shown below as a lost connection.
  }
  if (asked !== live.asked) return;
  live.lost = !answer?.sections;
  if (!live.lost) figures = answer;
  live.timer = setTimeout(refresh, 1000 * (live.lost ? RETRY_SECONDS : figures.refresh_seconds));
  const isChoosing = CSS.supports("selector(:open)") && document.querySelector("select:open");
  if (!isChoosing) draw();
}

draw();
new ResizeObserver(() => {
  if (main.clientWidth !== drawnWidth) requestAnimationFrame(draw);
}).observe(main);
addEventListener("keydown", (event) => event.key === "Escape" && hideTip());
if (live) {
  live.timer = setTimeout(refresh, 1000 * figures.refresh_seconds);
  document.addEventListener("visibilitychange", refresh);
}
