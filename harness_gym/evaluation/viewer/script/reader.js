// The open episode, another of its task beside it, and above them what it belongs to.

const MAX_OTHERS = 300;
const inPane = new WeakMap();
let wordsInView;

async function showReader() {
  const chosen = address();
  const episode = report.byId.get(chosen.episode);
  const isDeleted = !episode && chosen.episode && inPane.get(byId("episode"))?.id === chosen.episode;
  if (episode) showContext(episode, chosen);
  else update(byId("context"), isDeleted && element("p", { class: "notice" }, "The run has deleted this episode. It stays here until you leave it."));

  const changed = await Promise.all([fill(byId("episode"), chosen.episode), fill(byId("other"), chosen.other)]);
  markParting();
  const words = address().search?.trim();
  const found = highlight(byId("episode"), words);
  if (found && (changed[0] || words !== wordsInView)) {
    found.closest("details")?.setAttribute("open", "");
    found.scrollIntoView({ block: "nearest" });
  }
  wordsInView = words;
}

// Resolves to whether the pane now has another episode. One that stays keeps its scroll and its open folds.
async function fill(pane, id) {
  const episode = report.byId.get(id);
  const before = inPane.get(pane);
  if (before && before.id === id && (!episode || before.pack === episode.pack)) return false;
  const mine = { id, pack: episode?.pack };
  inPane.set(pane, episode ? mine : null);
  const nodes = episode && await markupOf(episode);
  if (episode && inPane.get(pane) !== mine) return false;
  if (!nodes) inPane.delete(pane);

  const problem = episode
    ? "This episode could not be fetched. Is harness-gym view still running?"
    : `There is no episode ${id} in this report. The address may be that of another run, or the trainer has deleted the episode.`;
  const isAnother = pane.dataset.shown !== (id ?? "");
  if (isAnother) pane.replaceChildren();
  update(pane, nodes ?? (id && element("p", { class: "notice" }, problem)));
  pane.dataset.shown = id ?? "";
  if (isAnother) pane.scrollTop = 0;
  return isAnother;
}

async function markupOf(episode) {
  const pack = await unpack(episode.pack);
  if (!pack) return null;
  const nodes = parsed(pack.episodes[episode.place].map((place) => pack.pieces[place]).join(""));
  await addPictures(nodes[0], episode);
  return nodes;
}

function showContext(episode, chosen) {
  const linkTo = (other) => link(listed.includes(other) ? { ...chosen, episode: other.id, other: undefined } : { view: "episodes", episode: other.id });
  const others = report.episodes.filter((other) => other.task === episode.task && other !== episode);
  const inGroup = (other) => ["source", "batch", "purpose", "task"].every((key) => other[key] === episode[key]);
  const group = episode.source.episodes.filter(inGroup);
  const beside = report.byId.get(chosen.other);

  update(byId("context"),
    episode.purpose ? element("a", { href: batchLink(episode) }, originOf(episode)) : element("b", {}, originOf(episode)),
    beside && element("span", { "data-key": "beside" }, "beside ", element("b", {}, originOf(beside))),
    (others.length || chosen.other) && element("select", { id: "compare", name: "other", "aria-label": "Compare with" }),
    group.length > 1 && element("div", { id: "group" }, group.map((each) => element("a",
      { href: linkTo(each), class: `tag ${each.status}`, "aria-current": each === episode, title: "Its reward, and its advantage" },
      `#${each.sample} `, each.status === "invalid" ? "invalid" : `reward ${decimal(each.reward)}`,
      each.advantage !== undefined && ` (${signed(each.advantage)})`))),
    episode.alerts.map(([, why]) => element("p", { class: "notice" }, why)));

  const stride = Math.ceil(others.length / MAX_OTHERS);
  const offered = others.filter((other, place) => place % stride === 0 || other === beside || inGroup(other));
  const options = offered.map((other) => [other.id, [
    `#${other.sample} ${other.status}`, originOf(other), other.harness !== episode.harness && other.purpose && other.harness, count(other.steps, "step"),
  ].filter(Boolean).join(" · ")]);
  if (byId("compare")) setOptions(byId("compare"), [["", chosen.other ? "Stop comparing" : "Compare with…"], ...options], chosen.other);
}

// The first step in which the two replies differ.
function markParting() {
  const [left, right] = ["episode", "other"].map((id) => [...byId(id).querySelectorAll(".step")]);
  const said = (step) => step && JSON.stringify([...step.querySelectorAll(".said")].map((each) => each.textContent));
  const first = right.length ? left.findIndex((step, place) => said(step) !== said(right[place])) : -1;
  for (const steps of [left, right]) steps.forEach((step, place) => step.classList.toggle("parting", place === first));
}
