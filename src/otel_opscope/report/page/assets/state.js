// What the reader has chosen. It outlives each refresh and, in the browser's history, a reload.
// The address holds the part that is worth sending to somebody else:
// #model=toy&step=decode&span=minute&brick=RmsNorm

const keyOf = (...parts) => JSON.stringify(parts);
const sectionKey = (section) => keyOf(section.model, section.kind);

const state = { step: null, zoom: 1, sorts: new Map(), whole: new Set(), hiddenKinds: new Set() };

function recall() {
  const link = new URLSearchParams(location.hash.slice(1));
  Object.assign(state, history.state, {
    section: link.has("step") ? keyOf(link.get("model") ?? "", link.get("step")) : null,
    recent: link.get("span") === "minute",
    open: new Set(link.getAll("brick")),
  });
}

function remember() {
  const [model, step] = JSON.parse(state.section) ?? [];
  const pairs = [["model", model], ["step", step], ["span", state.recent && "minute"]];
  const link = new URLSearchParams([...pairs.filter(([, value]) => value), ...[...state.open].map((name) => ["brick", name])]);
  history.replaceState(state, "", `#${link}`);
}

// Follows each choice that the reader makes.
function choose(changes = {}) {
  Object.assign(state, changes);
  draw();
  remember();
}

function toggle(set, member) {
  if (!set.delete(member)) set.add(member);
  choose();
}
