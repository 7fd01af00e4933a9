// The searchable list at the side of a view.

/** A word without an English plural's ending, so that "delays" finds "delay", and "category" finds "categories". */
const stem = (word) => word.replace(/(?<=\p{L}{3})(ies|es|s|y)$/u, "");

/** An item has `kind`, `name`, `note`, `href` and the `words` by which it is found. Enter opens the best match. */
function searchList(items, placeholder) {
  const texts = items.map((item) => [item.name, item.note, item.words].flat(Infinity).join(" ").toLowerCase());
  const kinds = [...new Set(items.map((item) => item.kind))];
  const onkeydown = (event) => event.key === "Enter" && results.querySelector("a")?.click();
  const input = el("input", { type: "search", placeholder, "aria-label": placeholder, oninput: refresh, onkeydown });
  const options = kinds.map((kind) => el("option", { value: kind }, `${kind}s`));
  const filter = el("select", { "aria-label": "Kind", onchange: refresh }, el("option", { value: "" }, "all"), options);
  const [count, results] = [el("span", { class: "quiet", role: "status" }), el("div", { class: "results" })];
  let current = null;

  function row({ kind, name, note, href }) {
    const attributes = { class: kind, href, "aria-current": href === current };
    return el("a", attributes, el("b", {}, name), el("small", { title: note }, note));
  }

  function refresh() {
    const query = input.value.trim().toLowerCase();
    const stems = query.split(/\s+/).map(stem);
    const found = items.filter(
      (item, at) => (!filter.value || item.kind === filter.value) && stems.every((each) => texts[at].includes(each)),
    );
    const within = (text) => stems.filter((each) => text.toLowerCase().includes(each)).length;
    const closeness = ({ name, note }) => 8 * (name.toLowerCase() === query) + 2 * within(name) + within(note);
    count.textContent = `${whole(found.length)} of ${whole(items.length)}`;
    results.replaceChildren();
    paged(results, found.sort((a, b) => closeness(b) - closeness(a)), row);
  }

  function select(href) {
    current = href;
    for (const each of results.querySelectorAll("a")) {
      each.ariaCurrent = each.getAttribute("href") === href ? "true" : null;
      const [row, list] = each.ariaCurrent ? [each, results].map((node) => node.getBoundingClientRect()) : [];
      if (row && (row.top < list.top || row.bottom > list.bottom)) results.scrollTop += row.top - list.top;
    }
  }

  refresh();
  const controls = el("div", { class: "search" }, input, el("div", {}, count, kinds.length > 1 && filter));
  return { element: el("aside", {}, controls, results), first: items[0]?.href, select };
}
