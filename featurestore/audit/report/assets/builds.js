// Builds: what each was made from, and the models that were trained on it.

const builds = new Map(store.builds.map((build) => [build.build, build]));
const modelsOf = (build) => build.runs.flatMap((run) => run.models);

function buildFacts(build) {
  const sizes = Object.entries(build.rows).map(([split, count]) => `${count.toLocaleString("en")} ${split}`);
  return facts([
    ["set", link(`${build.set}@${build.version}`, "catalogue", "set", build.set, build.version)],
    ["rows", sizes],
    ["row changes", build.row_changes],
    ["split", build.split],
    ["allowed to leak", build.allow_leak],
    ["engine", build.engine],
    ["libraries", quiet(Object.entries(build.libraries ?? {}).map((pair) => pair.join("\u00a0")).join(", "))],
    ["logged as", build.mlflow_run && `runs:/${build.mlflow_run}`],
  ]);
}

function trainedOn({ runs }) {
  if (!runs.length) return quiet("No run is linked to this build.");
  const models = (uris) =>
    el("div", { class: "links" }, uris.length ? uris.map((uri) => link(uri, "lineage", uri)) : quiet("not registered"));
  return table(["model", "run"], runs.map((each) => [models(each.models), el("code", {}, each.run)]));
}

function madeFrom({ files, features }) {
  const fileRow = ({ source, file, rows, sha256 }) => [
    source,
    file,
    rows.toLocaleString("en"),
    el("code", { title: sha256 }, sha256.slice(0, 16)),
  ];
  const feature = ([name, number]) => link(`${name}@${number}`, "catalogue", "feature", name, number);
  return el(
    "div",
    { class: "pair" },
    section("Data", table(["source", "file", "rows", "SHA-256"], files.map(fileRow))),
    section(counted(features.length, "feature"), paged(el("div", { class: "links" }), features, feature)),
  );
}

const buildsView = {
  placeholder: "Search builds and models",
  items: () =>
    store.builds.map((build) => ({
      kind: "build",
      name: `${build.set}@${build.version} · ${build.build.slice(0, 8)}`,
      note: [when(build.created_at), ...modelsOf(build).map((uri) => uri.replace("models:/", ""))].join(" · "),
      words: [build.build, build.author, ...modelsOf(build), ...build.runs.map((each) => each.run)],
      href: address("builds", build.build),
    })),
  selected: (id) => address("builds", id),
  page(id) {
    const build = builds.get(id);
    if (!build) return null;
    return [
      title(id, badge("build", "build"), build.error && badge("damaged", "warning")),
      lead(build.error ?? `Built by ${build.author}, ${when(build.created_at)}`),
      el("div", { class: "pair" }, section("Build", buildFacts(build)), section("Models", trainedOn(build))),
      !build.error && madeFrom(build),
      nearbyLineage(`build:${id}`),
    ];
  },
};
