// The top of the page: the verdict, the speed, the categories and the advice.

const MAX_TABS = 6;
const MAX_CATEGORIES = 8;

function verdict(figures, section) {
  if (!section) return html("h1", {}, figures.verdict);
  const findings = section.verdict.slice(section.title.length + 2).split(/( \(floors cover [^)]*\))/);
  const words = findings.map((part, n) => (n === 1 ? html("span", { class: "aside" }, part) : part));
  return html("h1", {}, html("span", { class: "subject" }, section.title, ": "), words);
}

function chooser(sections, chosen) {
  if (sections.length < 2) return null;
  const show = (section) => choose({ section: sectionKey(section), step: null });
  if (sections.length > MAX_TABS) {
    const options = sections.map((each) => html("option", { selected: each === chosen ? "" : null }, each.title));
    const onchange = (event) => show(sections[event.target.selectedIndex]);
    return html("select", { "aria-label": "Model and step", "data-key": "sections", onchange }, options);
  }
  const oneModel = sections.every((each) => each.model === chosen.model);
  const tabs = sections.map((each) =>
    button(
      sectionKey(each),
      { "aria-pressed": each === chosen, onclick: () => show(each) },
      oneModel && each.kind !== "none" ? each.kind : each.title,
    ),
  );
  return html("nav", { class: "segments", "aria-label": "Model and step" }, tabs);
}

function speedCard(section) {
  const figure = (text, caption, kind) => {
    const [number, ...unit] = text.split(" ");
    return html("div", { class: kind }, html("b", {}, number), ` ${unit.join(" ")}`, note(caption));
  };
  const { allowed } = section;
  const shares = [
    ["of what is allowed", allowed?.reached],
    ["of peak bandwidth", allowed?.of_peak_bytes],
    ["of peak FLOP/s", allowed?.of_peak_flops],
  ];
  const lines = shares.filter(([, share]) => share != null).map(([name, share]) =>
    html("li", {}, meter(share, "tone-accent"), html("b", {}, `${significant(100 * share)}%`), html("span", { class: "name" }, name)),
  );
  const unknown = "What the hardware allows is not known: that needs the FLOPs and bytes of the steps or their bricks, and the device's peaks.";
  return card(
    "speed",
    "Speed",
    section.facts.slice(0, 3).join(" · "),
    html(
      "div",
      { class: "figures" },
      figure(section.rate, "measured", "measured"),
      allowed && figure(allowed.rate, "the hardware allows", "allowed"),
    ),
    allowed && html("ul", {}, lines),
    allowed && note(`Floors cover ${fixed(100 * allowed.covers, 0)}% of the time.`),
    !allowed && !section.on_speed.length && note(unknown),
    section.on_speed.map((each) => note(each)),
  );
}

const clockWords = (group, section) =>
  group.of === "device" || section.groups.some((each) => each.of === "device") ? `, ${group.of} clock` : "";

function categoriesCard(section) {
  const group = section.groups.find((each) => each.of !== "thunks");
  const remarks = section.on_bricks.map((each) => html("p", { class: group && "note" }, each));
  if (!group) return remarks.length > 0 && card("no-bricks", "Bricks", null, remarks);
  const widest = most(group.rows, (row) => row.share_error);
  if (widest) remarks.at(-1)?.append(` The widest interval of any brick is ±${fixed(100 * widest, 1)} points.`);
  const times = new Map();
  for (const row of group.rows) {
    if (!row.is_gap) times.set(row.group, (times.get(row.group) ?? 0) + row.time);
  }
  const ranked = [...times].sort((a, b) => b[1] - a[1]);
  const whole = sum(ranked, ([, ns]) => ns);
  const rest = ranked.length > MAX_CATEGORIES ? ranked.splice(MAX_CATEGORIES - 1) : [];
  if (rest.length) ranked.push([`(${rest.length} more)`, sum(rest, ([, ns]) => ns)]);
  const lines = ranked.map(([name, ns]) =>
    html(
      "li",
      {},
      html("span", { class: "name" }, name),
      meter(ratio(ns, whole), tone(name)),
      html("span", {}, duration(ns)),
      html("b", {}, percent(ratio(ns, whole))),
    ),
  );
  return card("categories", "Categories", `time ${group.unit}${clockWords(group, section)}`, html("ul", {}, lines), remarks);
}

function adviceCard(section) {
  if (!section.advice.length) return null;
  const items = section.advice.map((each) =>
    html(
      "li",
      { class: each.is_waste ? "waste" : null },
      html("h3", {}, each.is_waste && html("span", { class: "tag" }, "wasted work"), each.action),
      html("p", {}, each.reason),
      html("p", { class: "gain" }, capital(each.gain)),
    ),
  );
  return card("advice", "Advice", items.length > 1 && "the gains overlap, so they do not add up", html("ul", {}, items));
}
