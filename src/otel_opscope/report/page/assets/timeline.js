// Single steps: the latest and the slowest side by side, and the calls of the chosen one.
// Steps are chosen for detail before they begin, so a slow one seldom has bricks.

const LATEST_SHOWN = 24;
const SLOWEST_SHOWN = 6;
const LANE_HEIGHT = 20;
// Some files give only an order, or a clock that starts anywhere.
const EARLIEST_TRUE_TIME_NS = 1e17;

const asStep = ([model, kind, end, wall, gpu, sequences, context, error, shares, bars, omitted]) =>
  ({ section: keyOf(model, kind), key: keyOf(end, wall), end, wall, gpu, sequences, context, error, shares, bars, omitted });

const stepFacts = (step) => [
  ["ended", step.end > EARLIEST_TRUE_TIME_NS && clockTime(step.end / 1e6)],
  ["wall", duration(step.wall)],
  ["GPU", step.gpu != null && duration(step.gpu)],
  ["sequences", step.sequences != null && WHOLE.format(step.sequences)],
  ["context", step.context != null && plural(step.context, "token")],
  ["error", step.error],
];

// A step whose calls are shown stays, with its calls, until the reader chooses another.
function timelineCard(section, mayPin) {
  const steps = section.steps.map(asStep);
  const pinned = state.step?.section === sectionKey(section) ? state.step : null;
  const drawn = steps.filter((step) => step.bars.length);
  const chosen = pinned ?? drawn.at(-1) ?? steps.findLast((step) => step.shares.length) ?? steps.at(-1);
  if (!chosen) return null;
  if (mayPin && chosen.bars.length) state.step = chosen;
  const slowest = [...steps].sort((a, b) => b.wall - a.wall);
  const withBricks = slowest.find((step) => step.bars.length) ?? slowest.find((step) => step.shares.length);
  const leadTo = (title, step) =>
    step && step.key !== chosen.key &&
    button(title, { class: "link", onclick: () => choose({ step }) }, `${title} (${duration(step.wall)})`);

  function strip(title, shown) {
    const tallest = most(shown, (step) => step.wall);
    const columns = shown.map((step) => stepColumn(title, step, tallest, step.key === chosen.key));
    const heading = html("h3", {}, title, " ", html("small", {}, `up to ${duration(tallest)}`));
    return html("div", { class: title.toLowerCase() }, heading, html("div", { class: "strip" }, roving(columns)));
  }

  const categories = [...new Set(steps.flatMap((step) => step.shares.map(([name]) => name)))];
  const legend = categories.slice(0, MAX_CATEGORIES).map((name) => html("span", {}, swatch(tone(name)), name));
  return card(
    "timeline",
    "Timeline",
    "a sample: the latest and the slowest traced steps",
    steps.length > 1 &&
      html("div", { class: "strips", "data-key": "strips" }, strip("Latest", steps.slice(-LATEST_SHOWN)), strip("Slowest", slowest.slice(0, SLOWEST_SHOWN))),
    html(
      "div",
      { class: "legend" },
      legend,
      steps.length > 1 && [html("span", {}, swatch("tone-blank"), "no brick timed"), html("span", {}, "• has its calls")],
    ),
    html("div", { class: "one-step", "data-key": "step" }, stepDetail(section, chosen)),
    html("div", { class: "legend", "data-key": "leads" }, leadTo("The slowest step with bricks", withBricks), leadTo("The latest step with its calls", drawn.at(-1))),
  );
}

function stepColumn(strip, step, tallest, isChosen) {
  const shares = step.shares.map(([name, ns]) => html("i", { class: tone(name), css: { height: width(ratio(ns, step.wall)) } }));
  const attributes = {
    class: `step ${step.bars.length ? "has-calls" : ""} ${step.error ? "failed" : ""}`,
    "aria-pressed": isChosen,
    "aria-label": `Step of ${duration(step.wall)}`,
    onclick: () => choose({ step }),
    ...tipFor(() => ["Step", ...stepFacts(step), ...step.shares.map(([name, ns]) => [name, duration(ns)])]),
  };
  const stack = html("span", { class: "tone-blank", css: { height: width(ratio(step.wall, tallest)) } }, shares);
  return button(keyOf(strip, step.key), attributes, stack);
}

function whyNoCalls(section, step) {
  const shares = step.shares.map(([name, ns]) => `${name} ${duration(ns)}`).join(", ");
  if (shares) {
    const isKnown = section.steps.some((each) => asStep(each).bars.length);
    return `${shares}. ${isKnown ? "Only the latest and the slowest detailed steps keep their calls." : "When each call ran is not known."}`;
  }
  const [detailed, all] = section.detailed ?? [];
  if (section.groups.every((group) => group.of === "thunks")) return section.on_bricks.join(" ") || "No brick was timed.";
  if (!(detailed < all)) return "No brick's timer ran in this step.";
  return (
    `This step was not detailed, so its ops were not timed. To keep within the budget, ${WHOLE.format(detailed)} of ` +
    `${plural(all, "step")} were, each chosen before it began. OPSCOPE_TRACE_EVERY=1 details them all.`
  );
}

function stepDetail(section, step) {
  const facts = stepFacts(step).filter(([, value]) => value).map((pair) => pair.join(" "));
  const heading = html("h3", {}, "One step ", html("small", {}, facts.join(" · ")));
  if (!step.bars.length) return [heading, note(whyNoCalls(section, step))];
  const span = Math.max(step.wall, most(step.bars, ([, , start, ns]) => start + ns), 1);
  const { zoom } = state;
  const clocks = ["host", "device"].filter((clock) => step.bars.some((bar) => bar[0] === clock));
  const lanes = clocks.map((clock) => [
    clocks.length > 1 && html("small", { class: "lane-name" }, clock),
    lane(step.bars.filter((bar) => bar[0] === clock), span, zoom),
  ]);
  const ticks = Array.from({ length: 4 * zoom }, (_, n) => html("span", {}, duration((span * n) / 4 / zoom)));
  const zooms = [1, 8, 32].map((each) =>
    button(keyOf("zoom", each), { "aria-pressed": each === zoom, onclick: () => choose({ zoom: each }) }, `${each}×`),
  );
  const track = html("div", { css: { width: `${100 * zoom}%` } }, lanes, html("div", { class: "ticks" }, ticks));
  return [
    html("div", { class: "heading" }, heading, html("span", { class: "segments", role: "group", "aria-label": "Zoom" }, zooms)),
    html("div", { class: "scroll calls", "data-key": "calls" }, track),
    step.omitted > 0 && note(`${plural(step.omitted, "more call")} could not be kept.`),
  ];
}

function lane(bars, span, zoom) {
  const drawn = bars.map(([, depth, start, ns, name, category, module]) => {
    const css = { left: width(start / span), width: width(ns / span), top: `${depth * LANE_HEIGHT}px` };
    // A block of the model lasts as long as all that it calls. Its brick is only what is left over.
    const isBlock = (module || name === "Unattributed") &&
      bars.some(([, below, at]) => below === depth + 1 && at >= start && at < start + ns);
    const title = isBlock ? module || "the whole model" : name;
    const place = isBlock ? [["its own time is", name]] : [["module", module], ["category", category]];
    const facts = () => [title, ...place, ["starts", duration(start)], ["lasts", duration(ns)]];
    const attributes = { class: isBlock ? "tone-blank" : tone(category), css, role: "img", ...tipFor(facts) };
    const label = (ns / span) * zoom * drawnWidth > 60 && title;
    return html("i", { ...attributes, "aria-label": `${title}, ${duration(ns)}` }, label);
  });
  const depths = 1 + most(bars, (bar) => bar[1]);
  return html("div", { class: "lane", css: { height: `${depths * LANE_HEIGHT}px` } }, roving(drawn));
}
