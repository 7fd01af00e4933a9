// What is live, where each alias points, and what has been erased.

const servedAs = (build) => [...(store.live.some((each) => each.build === build.build) ? ["live"] : []), ...build.aliases];
const servingBadges = (build) => servedAs(build).map((name) => badge(name, "live"));
const why = (event) => el("span", {}, byWhom(event), event.message !== "" && el("div", {}, `“${event.message}”`));

function publicationSection(event) {
  return section(
    [event.name, badge("live", "live")],
    facts([
      ["build", buildLink(event.build)],
      ["set", versionLink("set", event.name, event.version)],
      ["online store", event.place],
      ["history as of", when(event.as_of)],
      ["keys", whole(event.keys)],
      ["published by", why(event)],
    ]),
  );
}

/** `last` is the alias's last move. */
function aliasSection([alias, [last]]) {
  return section(
    [alias, badge("alias")],
    facts([
      ["build", buildLink(last.build)],
      ["set", versionLink("set", last.name, last.version)],
      ["build before", last.previous && buildLink(last.previous)],
      [`${last.action} by`, why(last)],
    ]),
  );
}

const liveView = {
  page() {
    const moves = Map.groupBy(store.events.filter((event) => event.alias), (event) => `${event.name}@${event.alias}`);
    const aliases = [...moves].filter(([, [last]]) => last.action !== "removed");
    return [
      title("Live"),
      lead(
        store.live.length
          ? "A server of a set's name gives its live build, and a server of an alias gives the alias's."
          : "No set has been published.",
      ),
      lead(`${aliases.length ? "This is" : "No build has an alias,"} as the log stood at ${when(store.written_at)}.`),
      pair(store.live.map(publicationSection), aliases.map(aliasSection)),
    ];
  },
};

function erasureSection([number, events]) {
  const [begun, finished] = ["erasing", "erased"].map((action) => events.find((event) => event.action === action));
  const rewritten = events.filter((event) => event.action === "rewritten");
  const row = (event) => [buildLink(event.build), versionLink("set", event.name, event.version), whole(event.rows)];
  return section(
    [`Erasure ${number}`, events[0] !== finished && badge("not finished: run erase again", "warning")],
    facts([
      ["source", link(begun.name, "catalogue", "source", begun.name)],
      ["begun by", why(begun)],
      ["finished", finished && when(finished.at)],
      ["the key's rows", finished && whole(Math.max(...events.map((event) => (event.build ? 0 : (event.rows ?? 0)))))],
    ]),
    rewritten.length > 0 && table(["rewritten build", "set", "rows removed"], rewritten.map(row)),
  );
}

const erasuresView = {
  page() {
    const erasures = [...Map.groupBy(store.events.filter((event) => event.erasure), (event) => event.erasure)];
    return [
      title("Erasures"),
      lead(erasures.length ? "The store keeps only a keyed hash of an erased key." : "No key has been erased."),
      paged(el("div"), erasures, erasureSection, 20),
    ];
  },
};
