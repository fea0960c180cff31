// Full-text search. It reads the episodes' own markup, so the file needs no second copy of their text.

const ESCAPES = { "&": "&amp;", "<": "&lt;", ">": "&gt;", '"': "&quot;", "'": "&#x27;" };
const SETUP = '<details class="fold setup'; // System prompts and the tools on offer, which would match everywhere.
const PACKS_AT_ONCE = 8;
let searched = { words: "", hits: new Map() };

const literal = (words) => words.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&");

// A test for episodes, or null if another search has begun meanwhile. Only new packs are read again.
async function search(words) {
  if (searched.words !== words) searched = { words, hits: new Map() };
  const { hits } = searched;
  const escaped = literal(words.replace(/[&<>"']/g, (letter) => ESCAPES[letter]));
  const pattern = new RegExp(`${escaped}(?<!&[#\\w]*)(?![^<]*>)`, "i"); // Neither in an entity nor in a tag.
  const waiting = [...new Set(report.episodes.map((episode) => episode.pack))].filter((name) => !hits.has(name));

  async function work() {
    while (waiting.length && searched.hits === hits) {
      const name = waiting.pop();
      const pack = await unpack(name);
      if (!pack) continue;
      const found = pack.pieces.map((piece) => !piece.startsWith(SETUP) && pattern.test(piece));
      hits.set(name, pack.episodes.map((places) => places.some((place) => found[place])));
    }
  }

  await Promise.all(Array.from({ length: PACKS_AT_ONCE }, work));
  return searched.hits === hits ? (episode) => hits.get(episode.pack)?.[episode.place] : null;
}

// Marks the words in the open episode, and returns the element that holds the first of them.
function highlight(pane, words) {
  const ranges = [];
  const texts = document.createTreeWalker(pane, NodeFilter.SHOW_TEXT);
  while (words && texts.nextNode()) {
    const node = texts.currentNode;
    for (const match of node.parentElement.closest(".setup") ? [] : node.data.matchAll(new RegExp(literal(words), "gi"))) {
      const [startOffset, endOffset] = [match.index, match.index + match[0].length];
      ranges.push(new StaticRange({ startContainer: node, startOffset, endContainer: node, endOffset }));
    }
  }
  CSS.highlights?.set("found", ranges.reduce((all, range) => all.add(range), new Highlight()));
  return ranges[0]?.startContainer.parentElement;
}
