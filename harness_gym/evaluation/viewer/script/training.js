// A trainer's batches, and in each the groups: the episodes of one task, with their rewards and advantages.

let batchInView = null;

function showTraining() {
  const trainer = report.trainers.find(({ id }) => id === (address().source ?? id));
  const batches = trainer ? batchesOf(trainer) : [];
  if (trainer && !address().batch) {
    const [latest] = batches.findLast(([first]) => first.purpose === "update") ?? batches.at(-1);
    amend({ source: trainer.id, batch: latest.batch, purpose: latest.purpose });
  }
  const { source, batch, purpose = "update" } = address();
  const chosen = batches.find(([first]) => String(first.batch) === batch && first.purpose === purpose);
  setOptions(byId("trainer"), report.trainers.map(({ id, name }) => [id, name]), source ?? trainer?.id);
  update(byId("batches"), batches.map((each) => batchRow(each, each === chosen)));
  update(byId("batch"), chosen ? batchPage(chosen) : element("p", { class: "notice" },
    "This batch is not in the report. It may not have been played yet, or the trainer has deleted it to stay within episodes_mb."));
  if (batchInView !== location.hash) {
    batchInView = location.hash;
    byId("batch").scrollTop = 0;
    byId("batches").querySelector("[aria-current]")?.scrollIntoView({ block: "nearest" });
  }
}

function batchRow(batch, isChosen) {
  const { share, words } = tally(batch);
  const href = batchLink(batch[0]);
  return element("a", { href, "data-key": href, "aria-current": isChosen },
    element("b", {}, batch[0].purpose === "update" ? batchName(batch[0]) : "validation"),
    element("span", { class: "result" }, `${words} solved`),
    batch[0].purpose !== "update" && element("small", {}, batchName(batch[0]).replace("validation ", "")),
    isSample(batch) && element("small", {}, `a sample: ${number(batch.length)} of ${number(batch[0].played)} kept`),
    shareBar(share));
}

function batchPage(batch) {
  const [first] = batch;
  const groups = [...groupBy(batch, (episode) => episode.task).values()];
  const largest = batch.reduce((most, { advantage = 0 }) => Math.max(most, Math.abs(advantage)), 0.01);
  const invalid = batch.filter((episode) => episode.status === "invalid").length;
  const facts = [
    `${count(batch.length, "episode")} of ${count(groups.length, "task")}`,
    `${tally(batch).words} solved`,
    invalid && `${number(invalid)} invalid`,
  ];
  const all = link({ view: "episodes", source: first.source.id, batch: first.batch, purpose: first.purpose });
  const head = ["task", "episode", "reward", "advantage", "steps", "what it did"].map((name) => (
    element("th", { class: ["reward", "steps"].includes(name) && "number" }, name)
  ));
  return [
    element("h2", {}, originOf(first)),
    element("p", { class: "note" }, `${facts.filter(Boolean).join(" · ")} · `, element("a", { href: all }, "List them")),
    isSample(batch) && element("p", { class: "notice" },
      `Only a sample is here: ${number(batch.length)} of the ${number(first.played)} episodes that were played.`),
    table(head, groups.map((group) => groupRows(group, largest))),
  ];
}

function groupRows(group, largest) {
  const [{ source, batch, purpose, task }] = group;
  const within = { view: "episodes", source: source.id, batch, purpose };
  const ranked = group.filter(({ status }) => status !== "invalid").sort((a, b) => b.reward - a.reward);
  const compare = element("a", { href: link({ ...within, episode: ranked[0]?.id, other: ranked.at(-1)?.id }) }, "Best beside worst");
  const tie = ranked.some(({ advantage }) => advantage) ? "Those kept have one reward" : "The rewards tie";
  const heading = element("th", { rowspan: group.length, scope: "rowgroup" }, task, ranked.length > 1 && [
    element("small", {}, `${tally(group).words} solved`),
    element("small", {}, ranked[0].reward === ranked.at(-1).reward ? tie : compare),
  ]);
  return element("tbody", { "data-key": task }, group.map((episode, place) => element("tr", { "data-key": episode.id },
    place === 0 && heading,
    element("td", { class: "sample" },
      element("a", { href: link({ ...within, episode: episode.id }), class: `tag ${episode.status}` }, `#${episode.sample} ${episode.status}`)),
    element("td", { class: "number" }, episode.status === "invalid" ? "-" : decimal(episode.reward)),
    element("td", {}, signed(episode.advantage), episode.advantage !== undefined && signedBar(episode.advantage / largest)),
    element("td", { class: "number" }, String(episode.steps)),
    element("td", { class: "gist", title: episode.gist },
      episode.alerts.map(([mark]) => element("span", { class: "tag invalid" }, mark)),
      episode.gist))));
}

function signedBar(share) {
  return element("svg", { class: `signed ${share < 0 ? "failed" : "passed"}`, "aria-hidden": true },
    element("rect", { x: percent(0.5 + Math.min(share, 0) / 2), width: percent(Math.abs(share) / 2), height: "100%" }),
    element("line", { class: "grid", x1: "50%", x2: "50%", y2: "100%" }));
}
