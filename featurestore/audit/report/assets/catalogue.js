// Features, sets and sources: what each is, how it was fitted, and how it came to be so.

const definitions = new Map(store.definitions.map((each) => [`${each.kind}:${each.name}`, each]));
const versionOf = (definition, number) => definition.versions.find((version) => version.number === Number(number));

function catalogueItem(definition) {
  const { kind, name, current, archived, description, owner, tags, location } = definition;
  const { settings } = versionOf(definition, current);
  return {
    kind,
    name,
    note: [`@${current}`, archived && "archived", settings.transform ?? kind, description].filter(Boolean).join(" · "),
    words: [owner, location, ...tags, JSON.stringify(Object.values(settings))],
    href: address("catalogue", kind, name),
  };
}

function versionPicker({ kind, name, current, versions }, number) {
  const option = (each) =>
    el(
      "option",
      { value: each.number, selected: each.number === number },
      `version ${each.number}${each.number === current ? " (current)" : ""}`,
    );
  const onchange = (event) => location.assign(address("catalogue", kind, name, event.target.value));
  return el("select", { "aria-label": "Version", onchange }, versions.map(option).reverse());
}

/** Of two lists, only what left and what arrived. Settings keep all their digits. */
function changeLine({ name, before, after }) {
  if (Array.isArray(before) && Array.isArray(after)) {
    const only = (some, others) => some.filter((item) => !others.includes(item));
    const [left, arrived] = [only(before, after), only(after, before)];
    if (left.length || arrived.length) {
      const part = (tag, sign, items) => items.length > 0 && [" ", el(tag, {}, `${sign} ${shown(items, 17)}`)];
      return el("p", {}, quiet(name), part("del", "−", left), part("ins", "+", arrived));
    }
  }
  const side = (tag, value) => (value === null ? quiet("not set") : el(tag, {}, shown(value, 17)));
  return el("p", {}, quiet(name), " ", side("del", before), " → ", side("ins", after));
}

function historyList({ kind, name, history }, number) {
  const item = (event) =>
    el(
      "li",
      { class: event.version === number && "shown" },
      el(
        "p",
        {},
        link(`@${event.version}`, "catalogue", kind, name, event.version),
        ` ${event.action} `,
        quiet(`by ${event.author}, ${when(event.at)}`),
        event.git_commit && quiet(`, commit ${event.git_commit.replace(/^(\w{8})\w+/, "$1")}`),
      ),
      event.message !== "" && el("p", {}, `“${event.message}”`),
      event.changes.map(changeLine),
    );
  return paged(el("ol", { class: "history" }), history, item, 10);
}

function definitionFacts(definition, { hash, settings, builds }) {
  const buildLinks = paged(el("div", { class: "links" }), [...builds].reverse(), (id) => link(id, "builds", id), 6);
  const entries = [
    ["location", definition.location],
    ...Object.entries(settings),
    ["owner", definition.owner],
    ["hash", el("code", { title: hash }, hash.slice(0, 16))],
    ["builds", builds.length ? buildLinks : quiet("none")],
  ];
  return facts(entries, 17);
}

const catalogueView = {
  placeholder: "Search names, tags, settings",
  items: () =>
    ["feature", "set", "source"].flatMap((kind) =>
      store.definitions.filter((each) => each.kind === kind).sort((a, b) => a.archived - b.archived).map(catalogueItem),
    ),
  selected: (kind, name) => address("catalogue", kind, name),
  page(kind, name, number) {
    const definition = definitions.get(`${kind}:${name}`);
    const version = definition && versionOf(definition, number ?? definition.current);
    if (!version) return null;
    const badges = [
      badge(kind, kind),
      definition.archived && badge("archived"),
      version.settings.allow_leak && badge("allowed to leak", "warning"),
      definition.tags.map((tag) => badge(tag)),
    ];
    return [
      title(name, badges, versionPicker(definition, version.number)),
      lead(definition.description),
      el(
        "div",
        { class: "pair" },
        section("Definition", definitionFacts(definition, version)),
        section("History", historyList(definition, version.number)),
      ),
      version.fits.map(fitSection),
      nearbyLineage(`${kind}:${name}@${version.number}`),
    ];
  },
};
