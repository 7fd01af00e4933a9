// The address after `#` says what is shown, so that links, bookmarks and the back button all work.

// A view has a `page`. One with a list also has its `items`, and can `find` what an address names.
const views = new Map([
  ["catalogue", catalogueView],
  ["lineage", lineageView],
  ["builds", buildsView],
  ["live", liveView],
  ["erasures", erasuresView],
]);
const lists = new Map(); // each view keeps its search
const main = document.querySelector("main");

/** A link that was cut short can end in part of an escape, which is dropped. */
function decoded(part) {
  try {
    return decodeURIComponent(part);
  } catch {
    return decoded(part.slice(0, part.lastIndexOf("%")));
  }
}

const partsOf = (hash) => hash.slice(1).split("/").map(decoded).filter(Boolean);

/** The name of the view that an address asks for, and the rest of it. With no view's name, one is looked for. */
function route(parts) {
  if (views.has(parts[0])) return [parts[0], parts.slice(1)];
  const name = parts.length > 0 && ["catalogue", "builds", "lineage"].find((each) => views.get(each).find(parts));
  return [name || "catalogue", parts];
}

function show() {
  const [name, given] = route(partsOf(location.hash));
  const view = views.get(name);
  if (view.items && !lists.has(name)) lists.set(name, searchList(view.items(), view.placeholder));
  const list = lists.get(name);
  const found = list?.first && view.find(given.length ? given : partsOf(list.first).slice(1));
  const absent = given.length ? [title("Not found"), lead(`This report holds no “${given.join("/")}”.`)] : null;
  const article = el("article", {}, found || !list ? view.page(found) : (absent ?? lead("There is nothing here yet.")));

  // A list that stays in the page keeps its scroll position.
  if (list?.element.isConnected) main.lastChild.replaceWith(article);
  else main.replaceChildren(...(list ? [list.element] : []), article);
  list?.select(found && view.selected(found));
  for (const tab of document.querySelectorAll("nav a")) tab.ariaCurrent = tab.hash === `#${name}` ? "page" : null;
  document.title = [article.querySelector("h1")?.textContent, store.project].filter(Boolean).join(" · ");
  // On a narrow screen the list is above the page.
  if (given.length) article.scrollIntoView();
  else scrollTo(0, 0);
}

const focusTitle = () => document.querySelector("h1")?.focus({ preventScroll: true });

function follow() {
  const wasPicking = document.activeElement.id === "version";
  show();
  if (wasPicking) document.getElementById("version")?.focus({ preventScroll: true });
  else if (partsOf(location.hash).length > 1) focusTitle();
}

const active = (kind) => store.definitions.filter((each) => each.kind === kind && !each.archived).length;
const totals = [counted(active("feature"), "feature"), counted(active("set"), "set"), counted(builds.size, "build")];
document.getElementById("project").textContent = store.project;
document.getElementById("summary").textContent = [...totals, when(store.written_at)].join(" · ");
document.getElementById("skip").addEventListener("click", (event) => {
  event.preventDefault();
  main.lastChild.scrollIntoView();
  focusTitle();
});
history.scrollRestoration = "manual";
addEventListener("hashchange", follow);
show();
