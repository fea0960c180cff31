// Making elements, and changing the page with as little disturbance as can be.

const SVG_TAGS = new Set(["svg", "rect", "line"]);
const byId = (id) => document.getElementById(id);
const number = (value) => value.toLocaleString("en");
const count = (value, noun) => `${number(value)} ${noun}${value === 1 ? "" : "s"}`;
// It rounds a half as Python does.
const percent = new Intl.NumberFormat("en", { style: "percent", roundingMode: "halfEven", useGrouping: false }).format;
const decimal = (value) => (value === undefined ? "-" : String(Number(value.toPrecision(3))));
const signed = (value) => (value === undefined ? "-" : `${value <= -0.005 ? "-" : "+"}${Math.abs(value).toFixed(2)}`);

// A string among the children is always text. An attribute whose name starts with "--" is a CSS variable.
function element(tag, attributes = {}, ...children) {
  const made = SVG_TAGS.has(tag) ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("--")) made.style.setProperty(name, value);
    else if (value !== false && value !== undefined) made.setAttribute(name, value);
  }
  for (const child of nodesOf(children)) made.append(child);
  return made;
}

function nodesOf(children) {
  return children.flat(Infinity).filter(Boolean).map((child) => (child instanceof Node ? child : new Text(child)));
}

// Only for markup that Python has written, which escapes whatever came from an episode.
function parsed(markup) {
  return [...Object.assign(document.createElement("template"), { innerHTML: markup }).content.childNodes];
}

// Gives `parent` these children. Nodes that are already there stay, and with them the scroll, the focus, the
// selection and the open folds. They are matched by `data-key`, and otherwise by their order.
function update(parent, ...children) {
  const old = keyed([...parent.childNodes]);
  const wanted = keyed(nodesOf(children));
  for (const [key, node] of old) if (!wanted.has(key)) node.remove();
  let next = parent.firstChild;
  for (const [key, fresh] of wanted) {
    const node = old.get(key) ?? fresh;
    if (!node.isEqualNode(fresh)) patch(node, fresh);
    if (node === next) next = next.nextSibling;
    else parent.insertBefore(node, next);
  }
}

function keyed(nodes) {
  const seen = new Map();
  return new Map(nodes.map((node) => {
    const name = `${node.nodeName} ${node.dataset?.key}`;
    seen.set(name, (seen.get(name) ?? 0) + 1);
    return [`${name} ${seen.get(name)}`, node];
  }));
}

function patch(node, fresh) {
  if (node instanceof Text) {
    node.data = fresh.data;
    return;
  }
  for (const name of node.getAttributeNames()) if (name !== "open" && !fresh.hasAttribute(name)) node.removeAttribute(name);
  for (const { name, value } of fresh.attributes) {
    if (name === "style") node.style.cssText = value; // The page's policy refuses the attribute.
    else if (node.getAttribute(name) !== value) node.setAttribute(name, value);
  }
  update(node, [...fresh.childNodes]);
}

// Each option is a value and its words. A value from the address that is not among them is shown all the same.
function setOptions(select, options, value = "") {
  const all = options.some(([known]) => known === value) ? options : [...options, [value, `${value} (not here)`]];
  update(select, all.map(([each, words]) => element("option", { value: each, "data-key": each }, words)));
  if (select.value !== value) select.value = value;
}

function setText(input, value = "") {
  if (input.value !== value) input.value = value;
}

function table(head, body, attributes = {}) {
  return element("div", { class: "wide" }, element("table", attributes, element("thead", {}, element("tr", {}, head)), body));
}

function shareBar(share) {
  return element("svg", { class: "bar", "aria-hidden": true },
    element("rect", { class: "track", width: "100%", height: "100%" }),
    element("rect", { width: percent(share), height: "100%" }));
}
