// What the report holds: the index of its episodes, and the packs with their markup.

let report;

function take(data) {
  const sources = new Map(data.sources.map((source) => [source.id, { ...source, episodes: [] }]));
  for (const episode of data.episodes) {
    episode.source = sources.get(episode.source);
    episode.source.episodes.push(episode);
    episode.metadata = new Map(Object.entries(data.metadata[episode.metadata]));
    episode.alerts = Object.entries(episode.alerts ?? {});
  }
  report = {
    ...data,
    sources: [...sources.values()],
    trainers: [...sources.values()].filter((source) => source.episodes[0].purpose),
    byId: new Map(data.episodes.map((episode) => [episode.id, episode])),
  };
}

// Null if there is none, as when a run has deleted its episodes or the server has stopped.
async function unpack(name) {
  const bytes = report.revision ? await fetched(`packs/${name}`) : embedded(name);
  return bytes && new Response(bytes.stream().pipeThrough(new DecompressionStream("gzip"))).json();
}

function fetched(path) {
  return fetch(path).then((response) => (response.ok ? response.blob() : null)).catch(() => null);
}

function embedded(name) {
  const base64 = byId(`pack-${name}`)?.textContent;
  if (!base64) return null;
  return new Blob([Uint8Array.fromBase64?.(base64) ?? Uint8Array.from(atob(base64), (letter) => letter.charCodeAt(0))]);
}

function groupBy(items, keysOf) {
  const groups = new Map();
  for (const item of items) {
    for (const key of [keysOf(item)].flat()) {
      if (!groups.has(key)) groups.set(key, []);
      groups.get(key).push(item);
    }
  }
  return groups;
}

const isRated = (episode) => episode.status !== "invalid";
const mean = (values) => values.reduce((sum, value) => sum + value, 0) / values.length;

function tally(episodes) {
  const rated = episodes.filter(isRated);
  const passed = rated.filter((episode) => episode.status === "passed").length;
  return { share: passed / (rated.length || 1), words: `${number(passed)} of ${number(rated.length)}`, tries: rated.length };
}

function batchesOf(trainer) {
  return [...groupBy(trainer.episodes, (episode) => `${episode.batch} ${episode.purpose}`).values()];
}

// Its updates, and then its validations.
function batchesByPurpose(trainer) {
  return [...groupBy(batchesOf(trainer), ([first]) => first.purpose)].sort(([a], [b]) => a.localeCompare(b));
}

function batchName({ batch, purpose }) {
  if (purpose === "update") return `batch ${batch}`;
  return batch ? `validation after batch ${batch}` : "validation at the start";
}

const isSample = (batch) => batch.length < batch[0].played;
const nameOf = (episode) => `${episode.task} #${episode.sample}`;
const originOf = (episode) => episode.source.name + (episode.purpose ? ` · ${batchName(episode)}` : "");
const batchLink = ({ source, batch, purpose }) => link({ view: "training", source: source.id, batch, purpose });
