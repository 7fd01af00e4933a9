// The store's data, and the pieces that views are made of. Text enters the page only as text, never as markup.

const store = JSON.parse(document.getElementById("data").textContent);
const PAGE = 100; // items that a long list shows at a time

/** Sets attributes and `on...` listeners, and adds children. Children that are null or false are left out. */
function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) node.addEventListener(name.slice(2), value);
    else if (name === "style") Object.assign(node.style, value);
    else if (value != null && value !== false) node.setAttribute(name, value);
  }
  for (const child of children.flat(Infinity)) {
    if (child != null && child !== false) node.append(child);
  }
  return node;
}

const el = (tag, attributes = {}, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

const address = (...parts) => "#" + parts.map(encodeURIComponent).join("/");
const link = (text, ...parts) => el("a", { href: address(...parts) }, text);
const badge = (text, kind = "") => el("span", { class: `badge ${kind}` }, text);
const quiet = (text) => el("span", { class: "quiet" }, text);
const section = (heading, ...children) => el("section", {}, el("h2", {}, heading), children);
const title = (text, ...children) => el("div", { class: "title" }, el("h1", {}, text), children);
const lead = (text) => (text ? el("p", { class: "lead" }, text) : null);

const when = (time) => `${time.slice(0, 16).replace("T", " ")} UTC`;
const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
const isObject = (value) => value !== null && typeof value === "object" && !Array.isArray(value);

/** Any JSON value, on one line. Fractions are rounded to `digits`. */
function shown(value, digits = 6) {
  const nested = (item) => (Array.isArray(item) ? `[${shown(item, digits)}]` : shown(item, digits));
  if (Array.isArray(value)) {
    const more = value.length > 40 ? ` and ${value.length - 40} more` : "";
    return value.slice(0, 40).map(nested).join(", ") + more;
  }
  if (isObject(value)) return Object.entries(value).map(([name, item]) => `${name}: ${nested(item)}`).join(", ");
  return String(typeof value === "number" && !Number.isInteger(value) ? Number(value.toPrecision(digits)) : value);
}

/** Names and values. A value is an element or JSON; an empty one is left out. */
function facts(entries, digits) {
  const rows = entries
    .map(([name, value]) => [name, value instanceof Node ? value : shown(value ?? "", digits)])
    .filter(([, value]) => value !== "");
  return el("dl", {}, rows.map(([name, value]) => [el("dt", {}, name), el("dd", {}, value)]));
}

function table(headers, rows) {
  const cell = (value) => el("td", {}, value instanceof Node ? value : shown(value));
  const head = el("tr", {}, headers.map((header) => el("th", {}, header)));
  return el("div", { class: "scroll" }, el("table", {}, head, rows.map((row) => el("tr", {}, row.map(cell)))));
}

/** Adds `items` to `parent` a page at a time. */
function paged(parent, items, draw, size = PAGE) {
  fill(parent, {}, items.slice(0, size).map(draw));
  if (items.length > size) {
    const onclick = (event) => {
      event.target.remove();
      paged(parent, items.slice(size), draw, PAGE);
    };
    parent.append(el("button", { onclick }, `Show more (${(items.length - size).toLocaleString("en")})`));
  }
  return parent;
}

/** A searchable list. An item has `kind`, `name`, `note`, `href` and the `words` by which it is found. */
function searchList(items, placeholder) {
  const texts = items.map((item) => [item.name, item.note, item.words].flat().join(" ").toLowerCase());
  const kinds = [...new Set(items.map((item) => item.kind))];
  const input = el("input", { type: "search", placeholder, "aria-label": placeholder, oninput: refresh });
  const options = kinds.map((kind) => el("option", { value: kind }, `${kind}s`));
  const filter = el("select", { "aria-label": "Kind", onchange: refresh }, el("option", { value: "" }, "all"), options);
  const [count, results] = [quiet(""), el("div", { class: "results" })];
  let current = null;

  function row({ kind, name, note, href }) {
    const attributes = { class: kind, href, title: name, "aria-current": href === current };
    return el("a", attributes, el("b", {}, name), el("small", {}, note));
  }

  function refresh() {
    const query = input.value.trim().toLowerCase();
    const words = query.split(/\s+/);
    const found = items.filter(
      (item, at) => (!filter.value || item.kind === filter.value) && words.every((word) => texts[at].includes(word)),
    );
    const closeness = ({ name }) => (name.toLowerCase() === query) + name.toLowerCase().includes(query);
    count.textContent = `${found.length.toLocaleString("en")} of ${items.length.toLocaleString("en")}`;
    results.replaceChildren();
    paged(results, found.sort((a, b) => closeness(b) - closeness(a)), row);
  }

  function select(href) {
    current = href;
    for (const each of results.querySelectorAll("a")) {
      each.ariaCurrent = each.getAttribute("href") === href ? "true" : null;
    }
  }

  refresh();
  const controls = el("div", { class: "search" }, input, el("div", {}, count, kinds.length > 1 && filter));
  return { element: el("aside", {}, controls, results), first: items[0]?.href, select };
}
