// Builds: what each was made from, what became of its rows, and the models that were trained on it.

const modelsOf = (build) => build.runs.flatMap((run) => run.models);

/** The build behind an alias such as `fraud@prod`, or the only one whose id starts with `reference`. */
function findBuild(reference) {
  const id = reference.replace(/^build:/, "");
  const found = store.builds.filter((each) => each.aliases.includes(reference) || each.build.startsWith(id));
  return found.length === 1 ? found[0] : null;
}

function buildFacts(build) {
  return facts([
    ["set", versionLink("set", build.set, build.version)],
    ["backtest as of", build.as_of && when(build.as_of)],
    ["split", build.split?.method],
    ["allowed to leak", build.allow_leak],
    ["engine", build.engine],
    ["libraries", build.libraries && quiet(Object.entries(build.libraries).map((two) => two.join("\u00a0")).join(", "))],
    ["logged as", build.mlflow_run && `runs:/${build.mlflow_run}`],
  ]);
}

function trainedOn({ runs }) {
  if (!runs.length) return quiet("No run is linked to this build.");
  const models = (uris) => (uris.length ? links(uris, (uri) => link(uri, "lineage", uri)) : quiet("not registered"));
  return table(["model", "run"], runs.map((each) => [models(each.models), el("code", {}, each.run)]));
}

function madeFrom({ files, features }) {
  const fileRow = ({ source, file, rows, sha256 }) => [source, file, whole(rows), hash(sha256)];
  return [
    section("Data", table(["source", "file", "rows", "SHA-256"], files.map(fileRow))),
    section(counted(features.length, "feature"), links(features, (pin) => versionLink("feature", ...pin))),
  ];
}

const buildsView = {
  placeholder: "Search builds and models",
  items: () =>
    store.builds.map((build) => ({
      kind: "build",
      name: `${build.set}@${build.version} · ${build.build.slice(0, 8)}`,
      note: [...servedAs(build), when(build.created_at), ...modelsOf(build)].join(" · "),
      words: [build.build, build.author, build.runs.map((each) => each.run)],
      href: address("builds", build.build),
    })),
  find: (parts) => findBuild(parts.join("/")),
  selected: (build) => address("builds", build.build),
  page(build) {
    const { timeline } = versionOf(definitions.get(`set:${build.set}`), build.version);
    const events = eventsOf("set", build.set).filter((event) => [event.build, event.previous].includes(build.build));
    const badges = [
      badge("build", "build"),
      servingBadges(build),
      build.error && badge("damaged", "warning"),
      build.erased && badge("keys erased", "warning"),
      build.outdated && badge("made before a fix to values", "warning"),
    ];
    return [
      title(build.build, badges),
      lead(build.error ?? `Built by ${build.author}, ${when(build.created_at)}`),
      pair(section("Build", buildFacts(build)), section("History", historyList(events))),
      section("Models", trainedOn(build)),
      !build.error && section("Rows", rowSteps(build)),
      timeline && timelineSection(timeline),
      !build.error && madeFrom(build),
      nearbyLineage(nodes.get(`build:${build.build}`)),
    ];
  },
};
