// The audit log: what happened to a definition, to its builds and to its aliases.

const builds = new Map(store.builds.map((build) => [build.build, build]));
const eventsByName = Map.groupBy(store.events, (event) => `${event.kind}:${event.name}`);
const eventsOf = (kind, name) => eventsByName.get(`${kind}:${name}`) ?? [];

/** A build that has been deleted has no page. */
const buildLink = (id, prefix = "") => (builds.has(id) ? link(prefix + id, "builds", id) : el("s", {}, prefix + id));
const shortCommit = (commit) => commit.replace(/^(\w{8})\w+/, "$1");
const byWhom = ({ author, at }) => `${author}, ${when(at)}`;

/** What an event did, after the version that it concerns. */
function deed(event) {
  const build = event.build && buildLink(event.build);
  const alias = el("b", {}, `${event.name}@${event.alias}`);
  const refreshed = event.times > 1 && `, and refreshed ${counted(event.times - 1, "time")} up to ${when(event.until)}`;
  const deeds = {
    built: ["built as ", build, event.as_of && `, as of ${when(event.as_of)}`],
    published: ["published from ", build, ` to ${event.place}`, refreshed],
    promoted: ["promoted: ", alias, " is now ", build],
    "rolled back": ["rolled back: ", alias, " is again ", build],
    removed: ["lost the alias ", alias],
    linked: ["had a run train on ", build],
    deleted: ["had its build ", build, " deleted"],
    erasing: ["had a key's erasure begin: ", link(`erasure ${event.erasure}`, "erasures")],
    erased: ["had a key erased: ", link(`erasure ${event.erasure}`, "erasures")],
    rewritten: ["had ", build, " rewritten by ", link(`erasure ${event.erasure}`, "erasures")],
    inherited: "inherited a change",
  };
  return deeds[event.action] ?? event.action;
}

/** The store keeps a hash of a feature's code, so it can say that the code changed, and git can say how. */
function codeChange(event) {
  const { settings } = versionOf(definitions.get(`feature:${event.name}`), event.version);
  const code = settings.function ? `The code of ${settings.function}` : `The code or model behind ${settings.transform}`;
  const earlier = eventsOf("feature", event.name).find((each) => each.at < event.at && each.version !== event.version);
  const commits = [earlier?.git_commit, event.git_commit].filter((commit) => /^\w+$/.test(commit ?? ""));
  const diff = new Set(commits).size === 2 && el("code", {}, `git diff ${commits.map(shortCommit).join(" ")}`);
  return el("p", {}, `${code} changed.`, diff && [" See ", diff]);
}

/** Of two lists, only what left and what arrived. Settings keep all their digits. */
function changeLine({ name, before, after }, event) {
  if (name === "revision") return codeChange(event);
  if (Array.isArray(before) && Array.isArray(after)) {
    const only = (some, others) => [...new Set(some.map((item) => shown(item, 17))).difference(others)];
    const [old, now] = [before, after].map((items) => new Set(items.map((item) => shown(item, 17))));
    const [left, arrived] = [only(before, now), only(after, old)];
    if (left.length || arrived.length) {
      const part = (tag, sign, items) => items.length > 0 && [" ", el(tag, {}, `${sign} ${items.join(", ")}`)];
      return el("p", {}, quiet(name), part("del", "−", left), part("ins", "+", arrived));
    }
  }
  const side = (tag, value) => (value === null ? quiet("not set") : el(tag, {}, shown(value, 17)));
  return el("p", {}, quiet(name), " ", side("del", before), " → ", side("ins", after));
}

/** One edit to a source can renew every input of a set, so many new inputs are folded away. */
function changeLines(event) {
  const line = (change) => changeLine(change, event);
  const inputs = event.changes.filter((change) => change.inherited);
  const summary = el("summary", { class: "quiet" }, `${counted(inputs.length, "input")} with another version`);
  return [
    event.changes.filter((change) => !change.inherited).map(line),
    inputs.length > 3 ? el("details", {}, summary, inputs.map(line)) : inputs.map(line),
  ];
}

/** `number` is the version whose events are marked. */
function historyList(events, number) {
  const item = (event) =>
    el(
      "li",
      { class: event.version === number && "shown" },
      el("p", {}, link(`@${event.version}`, "catalogue", event.kind, event.name, event.version), " ", deed(event)),
      el("p", {}, quiet(byWhom(event), event.git_commit && `, commit ${shortCommit(event.git_commit)}`)),
      event.message !== "" && el("p", {}, `“${event.message}”`),
      changeLines(event),
    );
  return paged(el("ol", { class: "history" }), events, item, 6);
}
