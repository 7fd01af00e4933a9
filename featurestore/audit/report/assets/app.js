// The address after `#` says what is shown, so that links, bookmarks and the back button all work.

const views = new Map([["catalogue", catalogueView], ["lineage", lineageView], ["builds", buildsView]]);
const lists = new Map(); // each view keeps its search

const partsOf = (hash) => hash.slice(1).split("/").map(decodeURIComponent);

function show() {
  const [asked, ...given] = partsOf(location.hash);
  const name = views.has(asked) ? asked : "catalogue";
  const view = views.get(name);
  if (!lists.has(name)) lists.set(name, searchList(view.items(), view.placeholder));
  const list = lists.get(name);
  const parts = given.length || !list.first ? given : partsOf(list.first).slice(1);
  const absent = list.first ? "This report holds no such thing." : "There is nothing here yet.";
  const page = view.page(...parts) ?? lead(absent);

  list.select(view.selected(...parts));
  const main = document.querySelector("main");
  // A list that stays in the page keeps its scroll position.
  if (!list.element.isConnected) main.replaceChildren(list.element, el("article"));
  main.lastChild.replaceWith(el("article", {}, page));
  for (const tab of document.querySelectorAll("nav a")) tab.ariaCurrent = tab.hash === `#${name}` ? "page" : null;
}

const active = (kind) => store.definitions.filter((each) => each.kind === kind && !each.archived).length;
const totals = [counted(active("feature"), "feature"), counted(active("set"), "set"), counted(builds.size, "build")];
document.title = `${store.project}: feature store`;
document.getElementById("project").textContent = store.project;
document.getElementById("summary").textContent = [...totals, when(store.written_at)].join(" · ");
addEventListener("hashchange", show);
show();
