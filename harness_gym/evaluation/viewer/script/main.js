// The views, and what the reader can do.

const VIEWS = new Map([
  ["overview", { name: "Overview", show: showOverview, isThere: () => true }],
  ["training", { name: "Training", show: showTraining, isThere: () => report.trainers.length }],
  ["tasks", { name: "Tasks", show: showTasks, isThere: () => report.episodes.length }],
  ["episodes", { name: "Episodes", show: showEpisodes, isThere: () => report.episodes.length }],
  ["behaviour", { name: "Behaviour", show: () => showSections("tables"), isThere: () => report.sections.tables }],
  ["metrics", { name: "Metrics", show: () => showSections("all-curves"), isThere: () => report.sections["all-curves"] }],
]);
const lastAddresses = new Map(); // A tab leads back to where the reader left it.

async function draw() {
  if (!VIEWS.has(address().view)) amend({ view: report.episodes.length === 1 && !report.revision ? "episodes" : "overview" });
  const { view } = address();
  const tasks = new Set(report.episodes.map((episode) => episode.task));
  update(byId("summary"), `${count(report.episodes.length, "episode")} of ${count(tasks.size, "task")}`);
  update(byId("problem"), report.problem);
  for (const main of document.querySelectorAll("main")) main.hidden = main.dataset.view !== view;
  showTabs();
  await VIEWS.get(view).show();
  showTabs(); // The view may have added its own choices to the address.
}

function showTabs() {
  const { view } = address();
  lastAddresses.set(view, location.hash);
  update(byId("tabs"), [...VIEWS].filter(([id, { isThere }]) => id === view || isThere()).map(([id, { name }]) => (
    element("a", { href: lastAddresses.get(id) ?? `#${id}`, "data-key": id, "aria-current": id === view && "page" }, name)
  )));
}

function choose({ target }) {
  const outdated = target.name === "source" ? { batch: undefined, purpose: undefined } : {};
  (target.type === "search" ? amend : go)({ [target.name]: target.value, ...outdated });
  mayLeaveEpisode = byId("filters").contains(target);
  draw();
}

document.addEventListener("input", choose);
window.addEventListener("hashchange", () => {
  byId("lightbox").close();
  draw();
});
window.addEventListener("resize", showRows);
byId("list").addEventListener("scroll", showRows);
byId("list").addEventListener("keydown", moveInList);
byId("panes").addEventListener("click", enlarge);
byId("panes").addEventListener("keydown", (event) => event.key === "Enter" && enlarge(event));
byId("previous").addEventListener("click", () => stepThrough(-1));
byId("next").addEventListener("click", () => stepThrough(1));
byId("close").addEventListener("click", () => byId("lightbox").close());
byId("lightbox").addEventListener("keydown", ({ key }) => {
  const by = { ArrowLeft: -1, ArrowRight: 1 }[key];
  if (by) stepThrough(by);
});

take(JSON.parse(byId("data").textContent));
draw();
if (report.revision) {
  showConnection(true);
  setTimeout(watch, LEAST_PAUSE);
}
