// The tables of bricks, thunks and shapes.

const MAX_SHAPES = 12;
const MAX_NOTES = 6;

const asPart = ([, , brick, clock, name, calls, time, flops, floor, floored]) =>
  ({ brick, clock, name: name === "_other" ? "(all others)" : name, calls, time, flops, floor, floored });

const PART_COLUMNS = [
  column("calls timed", (part) => part.calls, WHOLE.format),
  column("a call", (part) => ratio(part.time, part.calls), duration),
  column("FLOP/s", (part) => ratio(part.flops && part.flops * 1e9, part.time), scaled),
  column("of roof", (part) => ratio(part.floor, part.floored), percent),
];

const partsSource = (section) => (section.detailed ? "from a sample of the detailed steps" : "from every call");

function estimateNote(section) {
  if (!section.detailed) return null;
  const [detailed, all] = section.detailed;
  if (detailed >= all) return null;
  return note(
    `Steps, tokens and speed are exact. The model's ops were timed in ${WHOLE.format(detailed)} of `,
    `${plural(all, "step")}, so their figures, the categories and the roofline's dots are estimates from that sample.`,
    section.groups.some((group) => group.rows.some((row) => row.share_error != null)) && " ± is a 95% interval, in points.",
  );
}

function groupCard(figures, section, group) {
  const key = keyOf(sectionKey(section), group.of, group.unit);
  const whole = sum(group.rows, (row) => (row.is_gap ? 0 : row.time));
  const share = (row) => (row.is_gap ? null : ratio(row.time, whole));
  const error = (row) => row.share_error != null && html("small", { class: "error" }, ` ±${fixed(100 * row.share_error, 1)}`);
  const times = [
    column("time", (row) => row.time, duration),
    { title: "share", value: share, show: (row) => [percent(share(row)), error(row)] },
  ];
  if (group.of === "thunks") {
    const columns = [textColumn("thunk", (row) => row.name), ...times];
    const subtitle = `host time spent issuing ops, ${group.unit}`;
    return card("thunks", "Thunks", subtitle, table(key, columns, group.rows, { by: "time" }), estimateNote(section));
  }
  const hasFloors = group.rows.some((row) => row.lost != null);
  const loss = (row) => (hasFloors ? (row.at_most ?? row.lost) : null);
  const worst = most(group.rows, loss);
  const opener = (row) =>
    button(
      row.name,
      { class: "opener", "aria-expanded": state.open.has(row.name), onclick: () => toggle(state.open, row.name) },
      swatch(tone(row.group)),
      row.name,
    );
  const lost = (row) => [
    loss(row) > 0 && meter(loss(row) / worst, "tone-lost"),
    html("span", {}, hasFloors && row.at_most != null ? "≤ " : "", duration(loss(row))),
  ];
  const amount = (title, value, unit) => ({
    title,
    value,
    show: (row) => (row.is_partial && value(row) ? "≥ " : "") + scaled(value(row), unit),
  });
  const columns = [
    { ...textColumn("brick", (row) => row.name), show: opener },
    { title: "lost", value: loss, show: (row) => html("span", { class: "lost" }, lost(row)) },
    ...times,
    amount("FLOPs", (row) => row.flops),
    amount("bytes", (row) => row.bytes, "B"),
    column("FLOP/byte", (row) => row.intensity, significant),
    textColumn("bottleneck", (row) => row.bottleneck),
    column("of roof", (row) => ratio(row.floor, row.floor + row.lost), percent),
  ];
  const more = (row) =>
    state.open.has(row.name) &&
    html(
      "tr",
      { class: "inside", "data-key": keyOf("inside", row.name) },
      html("td", { colspan: columns.length }, html("div", {}, inside(figures, section, group, row, keyOf(key, row.name)))),
    );
  return card(
    "bricks",
    hasFloors ? "Bricks by lost time" : "Bricks by time",
    `${group.unit}${clockWords(group, section)}${hasFloors ? "; lost is the time above the floor" : ""}`,
    table(key, columns, group.rows, { by: hasFloors ? "lost" : "time", more }),
    hasFloors && group.rows.some((row) => row.at_most != null) && note("≤: time with no floor counts in full, so the true loss may be smaller."),
    group.rows.filter((row) => row.note).slice(0, MAX_NOTES).map((row) => note(html("b", {}, row.name), `: ${row.note}`)),
    estimateNote(section),
  );
}

function inside(figures, section, group, row, key) {
  if (row.is_gap) return html("p", {}, row.note);
  const own = (parts) => parts.map(asPart).filter((part) => part.brick === row.name && part.clock === group.of);
  const [layers, shapes] = [own(section.layers), own(section.shapes)];
  const listing = (title, heading, parts) =>
    parts.length > 0 &&
    html(
      "div",
      {},
      html("h3", {}, title, " ", html("small", {}, partsSource(section))),
      table(keyOf(key, title), [textColumn(heading, (part) => part.name), ...PART_COLUMNS], parts, { by: "a call" }),
    );
  const point = figures.roofline?.points.find((each) => sectionKey(each) === sectionKey(section) && each.name === row.name && !each.is_step);
  return [
    row.note && html("p", {}, row.note),
    formula(figures, group, row, layers.length + shapes.length > 0),
    point && button("point", { class: "link", onclick: () => showPoint(point) }, "Show it on the roofline"),
    html("div", { class: "parts" }, listing("Layers", "module", layers), listing("Shapes", "M×K×N", shapes)),
  ];
}

function formula(figures, group, row, isOurs) {
  const calls = html("p", {}, html("b", {}, "Calls: "), `${significant(row.calls)} ${group.unit}.`);
  if (row.flops == null && row.bytes == null) {
    return [html("p", {}, "Its FLOPs and bytes are not known, so it has no floor, and may be losing all of its time."), calls];
  }
  const known = Object.hasOwn(figures.formulas, row.name) && figures.formulas[row.name];
  const flops = !known ? "as its timer or its source gave them" : isOurs ? known : `unless its source gave them, ${known}`;
  const floor =
    row.floor == null
      ? "unknown without peaks"
      : `max(FLOPs ÷ peak FLOP/s, bytes ÷ peak bytes/s), summed over its calls: ${duration(row.floor)} ${group.unit}`;
  return [html("p", {}, html("b", {}, "FLOPs: "), `${flops}.`), html("p", {}, html("b", {}, "Floor: "), `${floor}.`), calls];
}

function shapesCard(section) {
  const byShape = new Map();
  for (const part of section.shapes.map(asPart)) {
    const key = keyOf(part.name, part.clock);
    byShape.set(key, [...(byShape.get(key) ?? []), part]);
  }
  const known = (parts, name) => (parts.some((part) => part[name] != null) ? sum(parts, (part) => part[name]) : null);
  const shapes = [...byShape.values()].map((parts) => ({
    name: parts[0].name,
    bricks: parts.map((part) => part.brick).join(", "),
    ...Object.fromEntries(["calls", "time", "flops", "floor", "floored"].map((name) => [name, known(parts, name)])),
  }));
  if (!shapes.length) return null;
  const whole = sum(shapes, (shape) => shape.time);
  const hottest = shapes.sort((a, b) => b.time - a.time).slice(0, MAX_SHAPES);
  const columns = [
    textColumn("M×K×N", (shape) => shape.name),
    textColumn("bricks", (shape) => shape.bricks),
    column("share of products", (shape) => ratio(shape.time, whole), percent),
    ...PART_COLUMNS,
  ];
  const which = shapes.length > MAX_SHAPES ? `the first ${MAX_SHAPES} of ${shapes.length}, ` : "";
  const listing = table(keyOf(sectionKey(section), "shapes"), columns, hottest, { by: "share of products" });
  return card("shapes", "Hot GEMM shapes", which + partsSource(section), listing);
}

function plainCard({ title, header, rows, left }) {
  const columns = header.map((name, n) => ({ title: name, show: (row) => row[n], left: left.includes(n) }));
  return card("plain", title, null, table(keyOf("plain", title), columns, rows));
}
