// The list of episodes and its filters. Only the rows near the view exist, so its length costs nothing.

const ROW_HEIGHT = 70;
const SPARE_ROWS = 12;
const FILTERS = {
  source: (episode, id) => episode.source.id === id,
  status: (episode, status) => episode.status === status,
  mark: (episode, mark) => marksOf(episode).includes(mark),
  task: (episode, task) => episode.task === task,
  purpose: (episode, purpose) => episode.purpose === purpose,
  batch: (episode, range) => episode.batch >= Number(range.split("-")[0]) && episode.batch <= Number(range.split("-").at(-1)),
  value: (episode, value, { key }) => valuesOf(episode, key).includes(value),
};
let listed = [];
let listedFor = null;
let mayLeaveEpisode = false; // A reader who changes a filter wants to see an episode that fits it.

function marksOf({ alerts, marks }) {
  return [...(alerts.length ? [WORTH_A_LOOK] : []), ...alerts.map(([mark]) => mark), ...marks];
}

async function showEpisodes() {
  const [asked, known] = [location.hash, report];
  const chosen = address();
  showFilters(chosen);
  const words = chosen.search?.trim();
  if (words && words !== searched.words) update(byId("count"), "Searching…");
  const holdsWords = words ? await search(words) : () => true;
  if (!holdsWords || location.hash !== asked || report !== known) return;

  const filters = Object.entries(FILTERS).filter(([name]) => chosen[name]);
  const matching = report.episodes.filter((episode) => holdsWords(episode) && filters.every(([name, fits]) => fits(episode, chosen[name], chosen)));
  if (!chosen.episode || (mayLeaveEpisode && !matching.some(({ id }) => id === chosen.episode))) {
    amend({ episode: matching[0]?.id, other: undefined });
  }
  mayLeaveEpisode = false;
  update(byId("count"), `${number(matching.length)} of ${count(report.episodes.length, "episode")}`);
  setList(matching);
  await showReader();
}

function showFilters(chosen) {
  const marks = [...new Set(report.episodes.flatMap(marksOf))].sort((a, b) => (b === WORTH_A_LOOK) - (a === WORTH_A_LOOK) || byName(a, b));
  const same = (values) => values.map((value) => [value, value]);
  setText(byId("search"), chosen.search);
  setOptions(byId("source"), [["", "All stages and models"], ...report.sources.map(({ id, name }) => [id, name])], chosen.source);
  setOptions(byId("status"), [["", "Any result"], ...same(["passed", "failed", "invalid"])], chosen.status);
  setOptions(byId("mark"), [["", "Any behaviour"], ...same(marks)], chosen.mark);
  const chips = {
    task: chosen.task,
    purpose: chosen.purpose === "update" ? "training" : chosen.purpose,
    batch: `batch ${chosen.batch}`,
    value: `${chosen.key}: ${chosen.value}`,
  };
  update(byId("chips"), Object.keys(chips).filter((name) => chosen[name]).map((name) => (
    element("a", { class: "tag", href: link({ ...chosen, [name]: undefined }), title: "Remove this filter" }, `${chips[name]} ✕`)
  )));
}

// After a step of the reader's, the open episode's row comes into view. After news, the top row stays put.
function setList(episodes) {
  const list = byId("list");
  const top = Math.floor(list.scrollTop / ROW_HEIGHT);
  const placeOf = (id) => episodes.findIndex((episode) => episode.id === id);
  let scroll = list.scrollTop;
  if (listedFor !== location.hash) {
    const y = Math.max(placeOf(address().episode), 0) * ROW_HEIGHT;
    scroll = Math.min(y, Math.max(scroll, y + ROW_HEIGHT - list.clientHeight));
  } else if (scroll) {
    const kept = listed.findIndex(({ id }, place) => place >= top && report.byId.has(id));
    if (placeOf(listed[kept]?.id) >= 0) scroll += (placeOf(listed[kept].id) - kept) * ROW_HEIGHT;
  }
  [listed, listedFor] = [episodes, location.hash];
  list.firstChild.style.height = `${episodes.length * ROW_HEIGHT}px`;
  list.scrollTop = scroll;
  showRows();
}

function showRows() {
  const list = byId("list");
  const first = Math.max(Math.floor(list.scrollTop / ROW_HEIGHT) - SPARE_ROWS, 0);
  const chosen = address();
  const rows = listed.slice(first, first + Math.ceil(innerHeight / ROW_HEIGHT) + 2 * SPARE_ROWS);
  list.firstChild.style.paddingTop = `${first * ROW_HEIGHT}px`;
  update(list.firstChild, rows.map((episode) => episodeRow(episode, chosen)));
}

function episodeRow(episode, chosen) {
  const href = link({ ...chosen, episode: episode.id, other: undefined });
  const facts = [count(episode.steps, "step"), episode.advantage !== undefined && `advantage ${signed(episode.advantage)}`, ...episode.marks];
  return element("a", { href, class: episode.status, "data-key": episode.id, "aria-current": episode.id === chosen.episode },
    element("b", {}, nameOf(episode)),
    element("span", { class: "result" }, episode.status),
    element("small", {}, originOf(episode)),
    element("small", {}, episode.alerts.map(([mark]) => element("span", { class: "alert" }, `${mark} · `)), facts.filter(Boolean).join(" · ")));
}

async function moveInList(event) {
  const by = { ArrowDown: 1, ArrowUp: -1 }[event.key];
  const next = listed[listed.findIndex(({ id }) => id === address().episode) + by];
  if (!next) return;
  event.preventDefault();
  go({ episode: next.id, other: undefined });
  await draw();
  byId("list").querySelector("[aria-current]")?.focus({ preventScroll: true });
}
