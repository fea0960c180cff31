// Under --watch: asking the server for news.

const LEAST_PAUSE = 1000;
const IDLE_FACTOR = 4; // The server shares its machine with the run, so it rests four times as long as it works.

function showConnection(isLive) {
  byId("live").className = `tag ${isLive ? "passed" : "invalid"}`;
  update(byId("live"), isLive ? "live" : "not connected");
}

async function watch() {
  const started = performance.now();
  const answer = document.hidden ? undefined : await fetched(`data?since=${report.revision}`);
  const news = answer && JSON.parse(await answer.text());
  setTimeout(watch, Math.max(LEAST_PAUSE, IDLE_FACTOR * (performance.now() - started)));
  if (answer !== undefined) showConnection(Boolean(answer));
  if (news) {
    take(news);
    await draw();
  }
}
