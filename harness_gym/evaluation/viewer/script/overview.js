// The first screen.

const ALERTS_SHOWN = 5;
const WORTH_A_LOOK = "worth a look";

function showSections(...ids) {
  for (const id of ids) update(byId(id), parsed(report.sections[id]));
}

function showOverview() {
  showSections("scores", "curves", "changes");
  const waiting = report.revision ? "There are no episodes yet. They appear here as the run plays them." : "There are no episodes.";
  update(byId("nothing"), !report.episodes.length && !report.problem && waiting);
  update(byId("trainers"), report.trainers.length && trainersCard());
  update(byId("alerts"), report.episodes.length && alertsCard());
}

function trainersCard() {
  const cell = (batch) => {
    const { share, words, tries } = tally(batch);
    return element("td", {}, element("a", { href: batchLink(batch[0]), title: batchName(batch[0]) },
      tries ? percent(share) : "-", " ", element("small", {}, words, isSample(batch) && " kept")));
  };
  const rows = report.trainers.flatMap((trainer) => (
    batchesByPurpose(trainer).map(([purpose, batches]) => element("tr", {},
      element("td", {}, trainer.name, purpose === "validation" && element("small", {}, " validation")),
      element("td", {}, number(batches.length)),
      element("td", {}, number(batches.flat().length)),
      cell(batches[0]),
      cell(batches.at(-1))))
  ));
  const head = ["", "batches", "episodes", "solved in the first", "solved in the latest"].map((name) => element("th", {}, name));
  return [element("h2", {}, "Training"), table(head, element("tbody", {}, rows))];
}

function alertsCard() {
  const found = report.episodes.filter((episode) => episode.alerts.length).reverse();
  const passedFirst = found.sort((a, b) => (b.status === "passed") - (a.status === "passed"));
  const items = passedFirst.slice(0, ALERTS_SHOWN).map((episode) => element("li", { "data-key": episode.id },
    episode.alerts.map(([mark]) => element("span", { class: "tag invalid" }, mark)),
    element("a", { href: link({ view: "episodes", mark: WORTH_A_LOOK, episode: episode.id }) }, nameOf(episode)),
    element("small", {}, `${originOf(episode)} · ${episode.status}. ${episode.alerts.map(([, why]) => why).join(" ")}`)));
  const all = element("a", { href: link({ view: "episodes", mark: WORTH_A_LOOK }) }, `See all ${number(found.length)}`);
  const none = "No episode touched the tests, looked for the verifier, passed in far fewer steps than its task's others, "
    + "or failed with more reward than a success.";
  return [
    element("h2", {}, "Worth a look"),
    element("ul", {}, items),
    element("p", { class: "note" }, found.length ? found.length > ALERTS_SHOWN && all : none),
  ];
}
