// Success over time: a row for each task or each value of a metadata key, and a column for each stage or batch.

const MAX_COLUMNS = 16;
const ROWS_AT_ONCE = 200;
const NO_VALUE = "(none)";
const MEASURES = new Map([
  ["", { name: "success", of: (episode) => Number(episode.status === "passed"), shown: percent }],
  ["score", { name: "score", of: (episode) => episode.score ?? 0, shown: percent }],
  ["reward", { name: "reward", of: (episode) => episode.reward ?? 0, shown: (value) => value.toFixed(2) }],
]);
const byName = new Intl.Collator("en", { numeric: true }).compare;
const ORDERS = new Map([
  ["", { name: "by name", compare: (a, b) => byName(a.name, b.name) }],
  ["hardest", { name: "lowest at the end first", compare: (a, b) => a.last - b.last }],
  ["gained", { name: "most gained first", compare: (a, b) => b.change - a.change }],
  ["lost", { name: "most lost first", compare: (a, b) => a.change - b.change }],
]);

function valuesOf(episode, key) {
  const values = episode.metadata.get(key);
  return values?.length ? values : [NO_VALUE];
}

// Each suite, with its models as columns, and each trainer's updates and validations, with their batches.
function allSeries() {
  const suites = groupBy(report.sources.filter((source) => source.model !== undefined), (source) => source.suite);
  const scored = [...suites].map(([suite, sources]) => ({
    id: `suite:${suite}`,
    name: suite || "all models",
    columns: sources.map(({ id, model, harness, episodes }) => ({
      name: model,
      detail: sources.some((source) => source.harness !== harness) && harness,
      filter: { source: id },
      episodes,
    })),
  }));
  const trained = report.trainers.flatMap((trainer) => (
    batchesByPurpose(trainer).map(([purpose, batches]) => ({
      id: `${purpose}:${trainer.id}`,
      name: `${trainer.name}: ${purpose === "update" ? "training" : "validation"}`,
      columns: batchColumns(batches),
      hasSamples: batches.some(isSample),
    }))
  ));
  return [...scored, ...trained];
}

function batchColumns(batches) {
  const size = Math.ceil(batches.length / MAX_COLUMNS);
  return [...groupBy(batches.keys(), (place) => Math.floor(place / size)).values()].map((places) => {
    const episodes = places.flatMap((place) => batches[place]);
    const [{ source, purpose, batch: first }, { batch: last }] = [episodes[0], episodes.at(-1)];
    const batch = first === last ? String(first) : `${first}-${last}`;
    return { name: purpose === "update" ? "batch" : "after", detail: batch, filter: { source: source.id, purpose, batch }, episodes };
  });
}

function showTasks() {
  const all = allSeries();
  if (all.length && !address().series) amend({ series: all[0].id });
  const chosen = address();
  const series = all.find(({ id }) => id === chosen.series);
  const metadata = new Set(series?.columns.flatMap(({ episodes }) => episodes.flatMap((episode) => [...episode.metadata.keys()])));
  const named = (choices) => [...choices].map(([value, { name }]) => [value, name]);
  setOptions(byId("series"), all.map(({ id, name }) => [id, name]), chosen.series);
  setOptions(byId("by"), [["", "task"], ...[...metadata].sort(byName).map((key) => [key, `metadata: ${key}`])], chosen.by);
  setOptions(byId("measure"), named(MEASURES), chosen.measure);
  setOptions(byId("order"), named(ORDERS), chosen.order);
  setText(byId("rows"), chosen.rows);
  update(byId("matrix"), series ? matrix(series, chosen) : element("p", { class: "note" }, "There are no such episodes."));
}

function matrix({ columns, hasSamples }, chosen) {
  const { by, rows: wanted = "", limit = ROWS_AT_ONCE } = chosen;
  const measure = MEASURES.get(chosen.measure) ?? MEASURES.get("");
  const rated = columns.map(({ episodes }) => episodes.filter(isRated));
  const split = rated.map((episodes) => groupBy(episodes, (episode) => (by ? valuesOf(episode, by) : episode.task)));

  function rowOf(name, filter, episodes) {
    const cells = episodes.map((each) => each?.length && cellOf(each, measure));
    const values = cells.filter(Boolean).map((cell) => cell.value);
    return { name, filter, cells, last: values.at(-1), change: values.at(-1) - values[0] };
  }

  const rows = [...new Set(split.flatMap((groups) => [...groups.keys()]))]
    .filter((name) => name.toLowerCase().includes(wanted.toLowerCase()))
    .map((name) => rowOf(name, by ? { key: by, value: name } : { task: name }, split.map((groups) => groups.get(name))))
    .sort((ORDERS.get(chosen.order) ?? ORDERS.get("")).compare);
  const head = columns.map(({ name, detail }) => element("th", {}, name, detail && element("small", {}, detail)));
  const body = [rowOf("all tasks", null, rated), ...rows.slice(0, limit)].map((row) => matrixRow(row, columns, measure));
  const more = link({ ...chosen, limit: Number(limit) + ROWS_AT_ONCE });
  return [
    table([element("th"), head], element("tbody", {}, body), { class: columns.length > 8 && "many" }),
    rows.length > limit && element("p", {}, element("a", { href: more }, `Show more of the ${number(rows.length)} rows`)),
    element("p", { class: "note" }, "Every task weighs the same. Invalid episodes are left out. A cell leads to its episodes.",
      hasSamples && " Of some batches only a sample was kept."),
  ];
}

function cellOf(episodes, measure) {
  const tasks = [...groupBy(episodes, (episode) => episode.task).values()];
  const value = mean(tasks.map((tries) => mean(tries.map(measure.of))));
  const solved = `${tally(episodes).words} solved`;
  return { value, solved, size: tasks.length > 1 ? count(tasks.length, "task") : tally(episodes).words.replace(" of ", "/") };
}

function matrixRow({ name, filter, cells }, columns, measure) {
  const linkTo = (more) => link({ view: "episodes", ...filter, ...more });
  return element("tr", { "data-key": filter ? `row ${name}` : "all", class: !filter && "all" },
    element("td", { title: name }, filter ? element("a", { href: linkTo() }, name) : name),
    cells.map((cell, place) => element("td", {}, cell && element("a",
      { class: "cell", href: linkTo(columns[place].filter), title: cell.solved, "--heat": Math.min(Math.max(cell.value, 0), 1) },
      measure.shown(cell.value), " ", element("small", {}, cell.size)))));
}
