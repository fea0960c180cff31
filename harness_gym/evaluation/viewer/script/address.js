// The address holds all that the reader has chosen, as in #episodes?status=failed&episode=0123456789ab.
// Every control changes the address, and the page is drawn from it, so the two cannot disagree.

function address() {
  const [, view, query] = location.hash.match(/^#?([^?]*)\??(.*)$/);
  return { ...Object.fromEntries(new URLSearchParams(query)), view };
}

function link({ view, ...choices }) {
  const query = new URLSearchParams(Object.entries(choices).filter(([, value]) => value !== undefined && value !== ""));
  return `#${view}${query.size ? "?" : ""}${query}`;
}

// A step that Back undoes.
function go(changes) {
  history.pushState(null, "", link({ ...address(), ...changes }));
}

// For what is no step of its own: a letter that is typed, or a choice that the page has made.
function amend(changes) {
  history.replaceState(null, "", link({ ...address(), ...changes }));
}
