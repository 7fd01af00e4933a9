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
const versionLink = (kind, name, number) => link(`${name}@${number}`, "catalogue", kind, name, number);
const badge = (text, kind = "") => el("span", { class: `badge ${kind}` }, text);
const quiet = (...children) => el("span", { class: "quiet" }, children);
const section = (heading, ...children) => el("section", {}, el("h2", {}, heading), children);
const pair = (...sections) => el("div", { class: "pair" }, sections);
const title = (text, ...children) => el("div", { class: "title" }, el("h1", { tabindex: -1 }, text), children);
const lead = (text) => (text ? el("p", { class: "lead" }, text) : null);
const hash = (text) => el("code", { title: text }, text.slice(0, 16));

const whole = (count) => count.toLocaleString("en");
const counted = (count, noun) => `${whole(count)} ${noun}${count === 1 ? "" : "s"}`;
const sum = (numbers) => numbers.reduce((total, number) => total + number, 0);
const joined = (texts) => new Intl.ListFormat("en-GB").format(texts);
const when = (time) => `${new Date(time).toISOString().slice(0, -8).replace("T", " ")} UTC`;
const isObject = (value) => value !== null && typeof value === "object" && !Array.isArray(value);

/** Only none is 0%, and only all is 100%. */
function percent(share) {
  if (share > 0 && share < 0.001) return "<0.1%";
  return share < 1 && share > 0.999 ? ">99.9%" : `${Number((100 * share).toFixed(1))}%`;
}

/** Any JSON value, on one line. A fraction is rounded to `digits`, but keeps its whole part and two decimals. */
function shown(value, digits = 6) {
  const nested = (item) => (Array.isArray(item) ? `[${shown(item, digits)}]` : shown(item, digits));
  if (Array.isArray(value)) return value.map(nested).join(", ");
  if (isObject(value)) return Object.entries(value).map(([name, item]) => `${name}: ${nested(item)}`).join(", ");
  if (typeof value !== "number") return String(value ?? "NULL");
  return String(Number(value.toPrecision(Math.min(17, Math.max(digits, Math.log10(Math.abs(value)) + 3)))));
}

/** Names and values. A value is an element or JSON; an empty one is left out. */
function facts(entries, digits) {
  const rows = entries
    .map(([name, value]) => [name, value instanceof Node ? value : shown(value ?? "", digits)])
    .filter(([, value]) => value !== "");
  return el("dl", {}, rows.map(([name, value]) => [el("dt", {}, name), el("dd", {}, value)]));
}

/** Adds `items` to `parent` a page at a time. `wrap` makes the button for the rest a fit child of `parent`. */
function paged(parent, items, draw, size = PAGE, wrap = (button) => button) {
  fill(parent, {}, items.slice(0, size).map(draw));
  if (items.length > size) {
    const onclick = () => {
      const next = parent.children.length - 1;
      more.remove();
      const first = paged(parent, items.slice(size), draw, PAGE, wrap).children[next];
      fill(first, { tabindex: first.href ? null : -1 }, []).focus({ preventScroll: true });
    };
    const more = wrap(el("button", { onclick }, `Show more (${whole(items.length - size)})`));
    parent.append(more);
  }
  return parent;
}

const links = (items, draw, size) => paged(el("div", { class: "links" }), items, draw, size);

/** A cell is an element or JSON. The header stays in view, and a long table can be searched. */
function table(headers, rows) {
  const text = (value) => (value instanceof Node ? value.textContent : shown(value));
  const cell = (value) =>
    el("td", { title: typeof value === "number" && value }, value instanceof Node ? value : text(value));
  const wrap = (button) => el("tr", {}, el("td", { colspan: headers.length }, button));
  const [body, count] = [el("tbody"), quiet()];
  let texts;

  function draw(query) {
    if (query) texts ??= rows.map((row) => row.map(text).join(" ").toLowerCase());
    const found = query ? rows.filter((_, at) => texts[at].includes(query)) : rows;
    count.textContent = `${query ? `${whole(found.length)} of ` : ""}${counted(rows.length, "row")}`;
    body.replaceChildren();
    paged(body, found, (row) => el("tr", {}, row.map(cell)), 5 * PAGE, wrap);
  }

  draw("");
  const oninput = (event) => draw(event.target.value.trim().toLowerCase());
  const search = el("input", { type: "search", placeholder: "Search rows", "aria-label": "Search rows", oninput });
  const head = el("thead", {}, el("tr", {}, headers.map((header) => el("th", { scope: "col" }, header))));
  return [
    rows.length > 10 && el("div", { class: "filter" }, search, count),
    el("div", { class: "scroll" }, el("table", {}, head, body)),
  ];
}
