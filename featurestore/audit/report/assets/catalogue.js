// Features, sets and sources: what each is, how it was fitted, what uses it, and how it came to be so.

const definitions = new Map(store.definitions.map((each) => [`${each.kind}:${each.name}`, each]));
const versionOf = (definition, number) => definition.versions.find((version) => version.number === Number(number));
const KINDS = ["feature", "set", "source"];

/** The definition and the version that `[kind:]name[@pin]` stands for. A pin is a number, a hash or an alias. */
function findVersion(reference) {
  const [, kind, name, pin] = reference.match(/^(?:(feature|set|source):)?([^@]*)@?(.*)$/s);
  const isPinned = (definition, version) =>
    version.number === Number(pin || definition.current)
    || (pin.length >= 6 && version.hash.startsWith(pin))
    || (definition.kind === "set" && version.number === findBuild(`${name}@${pin}`)?.version);
  const named = (kind ? [kind] : KINDS).flatMap((each) => definitions.get(`${each}:${name}`) ?? []);
  const pairs = named.flatMap((definition) => definition.versions.map((version) => [definition, version]));
  return pairs.find((each) => isPinned(...each));
}

function catalogueItem(definition) {
  const { kind, name, current, archived, location, versions } = definition;
  const { settings, description, computes, owner, tags } = versionOf(definition, current);
  const note = [`@${current}`, archived && "archived", settings.transform ?? kind, description || computes];
  const past = [versions.map((each) => each.description), eventsOf(kind, name).map((event) => event.message)];
  return {
    kind,
    name,
    note: note.filter(Boolean).join(" · "),
    words: [owner, location, tags, computes, shown(Object.values(settings), 17), past],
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
  return el("select", { id: "version", "aria-label": "Version", onchange }, versions.map(option).reverse());
}

function definitionFacts(definition, version, node) {
  const read = new Map(node.inputs.map((edge) => [edge.node.name, edge.node]));
  const reference = (text) => (read.has(text) ? el("a", { href: pageOf(read.get(text)) }, text) : el("span", {}, text));
  const setting = ([name, value]) =>
    [name, ["source", "features", "label", "input"].includes(name) ? links([value].flat(), reference, 30) : value];
  const defaults = shown(version.defaults, 17);
  const entries = [
    [version.number === definition.current ? "location" : "location today", definition.location],
    ...Object.entries(version.settings).map(setting),
    ["by default", defaults && quiet(defaults)],
    ["owner", version.owner],
    ["hash", hash(version.hash)],
    ["builds", version.builds.length ? links(version.builds.toReversed(), (id) => buildLink(id), 6) : quiet("none")],
  ];
  return facts(entries, 17);
}

/** Every version of a set that reads this version, built or not. */
function usedBy(node) {
  const row = (set) => {
    const definition = definitions.get(`set:${set.name}`);
    const { builds: ids } = versionOf(definition, set.version);
    const isCurrent = set.version === definition.current && !definition.archived;
    const edge = set.inputs.find((each) => each.node === node);
    const roles = { label: "as its label", keep: "as a kept column", rows: "for its rows" };
    const how = edge ? (roles[edge.role] ?? "as a feature") : "through others";
    const name = el("span", {}, versionLink("set", set.name, set.version), !isCurrent && quiet(" (not current)"));
    const built = ids.length ? links(ids.toReversed(), (id) => buildLink(id), 3) : quiet("not built");
    return { isCurrent, cells: [name, how, built] };
  };
  const rows = walk([node], "readers", Infinity).filter((each) => each.kind === "set").map(row);
  const ordered = rows.reverse().sort((a, b) => b.isCurrent - a.isCurrent).map((each) => each.cells);
  return section("Used by", rows.length ? table(["set", "how", "builds"], ordered) : quiet("No set uses this version."));
}

const catalogueView = {
  placeholder: "Search definitions and history",
  items: () =>
    KINDS.flatMap((kind) =>
      store.definitions.filter((each) => each.kind === kind).sort((a, b) => a.archived - b.archived).map(catalogueItem),
    ),
  find(parts) {
    const kind = KINDS.includes(parts[0]) && parts.length > 1 ? `${parts[0]}:` : "";
    return findVersion(kind + parts.slice(kind ? 1 : 0).join("@"));
  },
  selected: ([{ kind, name }]) => address("catalogue", kind, name),
  page([definition, version]) {
    const { kind, name } = definition;
    const node = nodes.get(`${kind}:${name}@${version.number}`);
    const own = kind === "set" ? version.builds.map((id) => builds.get(id)) : [];
    const gains = version.gain ? [{ name, ...version.gain }] : (version.gains ?? []);
    const badges = [
      badge(kind, kind),
      definition.archived && badge("archived"),
      version.number !== definition.current && badge("not current", "warning"),
      version.settings.allow_leak && badge("allowed to leak", "warning"),
      version.settings.refresh === "live" && badge("takes pushed rows", "live"),
      own.map(servingBadges),
      version.tags.map((tag) => badge(tag)),
    ];
    return [
      title(name, badges, versionPicker(definition, version.number)),
      version.computes && el("p", { class: "computes" }, version.computes),
      lead(version.description),
      pair(
        section("Definition", definitionFacts(definition, version, node)),
        section("History", historyList(eventsOf(kind, name), version.number)),
      ),
      version.timeline && timelineSection(version.timeline, own.findLast((build) => !build.as_of)),
      gains.length > 0 && gainsSection(gains),
      kind !== "set" && usedBy(node),
      version.fits.map(fitSection),
      nearbyLineage(node),
    ];
  },
};
