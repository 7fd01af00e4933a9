// A label's timeline, the rows that a build left out, and the gains that `discover` measured.

const ROW_STEPS = {
  erased: "They belonged to a key that was erased.",
  revisions: "They are later states of an event, or deleted events.",
  where: "They do not meet the set's condition.",
  duplicates: "They repeat an earlier row.",
  immature: "Their label is known later than its source is complete. They are not negatives.",
  gap: "They fall in the gap before a split's start.",
  purged: "Their label is known only after the next split starts.",
  missing: "They hold a NULL.",
  outliers: "They are train rows beyond the bounds.",
  resample: "The classes of the train rows were balanced.",
};

/** From the source's rows to the splits, step by step. */
function rowSteps({ source_rows: first, row_changes: changes, rows, split }) {
  const signed = (count) => `${count > 0 ? "+" : count < 0 ? "−" : ""}${whole(Math.abs(count))}`;
  const steps = Object.entries(changes).map(([step, count]) => [step, signed(count), quiet(ROW_STEPS[step] ?? "")]);
  const start = (name) => (split?.method === "time" && split[name] ? `From ${when(split[name])}.` : "");
  const sizes = Object.entries(rows).map(([name, count]) => [el("b", {}, name), whole(count), quiet(start(name))]);
  return table(["step", "rows", ""], [["source", whole(first), ""], ...steps, ...sizes]);
}

/** `build`, if there is one, says how many rows the label's timing cost. */
function timelineSection({ windows, labels }, build) {
  const span = (kind, name, note) => el("li", { class: kind }, el("b", {}, name), quiet(note));
  const line = ({ name, within, settle }) =>
    el(
      "ol",
      { class: "timeline" },
      span("feature", "features", windows.length ? `look back over ${joined(windows)}` : "see only the past"),
      span("moment", "the row's time", ""),
      within && span("label", "label window", `${within}, read by ${name}`),
      settle && span("settling", "settling", `${settle} for late rows and corrections`),
      span("moment", "label known", ""),
    );
  const lost = (step) => [step, `${counted(Math.abs(build.row_changes[step] ?? 0), "row")} left out. ${ROW_STEPS[step]}`];
  const isCounted = build && !build.error;
  return section(
    ["The label's timeline", isCounted && buildLink(build.build, "build ")],
    labels.map(line),
    isCounted && facts(["immature", "purged"].map(lost)),
  );
}

function gainsSection(gains) {
  const most = Math.max(...gains.map(({ gain }) => gain));
  const bar = (gain) => el("i", { style: { width: `${(60 * Math.max(gain, 0)) / most}%` } });
  const row = ({ name, gain, score }) => [
    definitions.has(`feature:${name}`) ? link(name, "catalogue", "feature", name) : name,
    el("div", { class: "gain" }, `${gain < 0 ? "" : "+"}${gain.toFixed(4)}`, bar(gain)),
    score.toFixed(4),
  ];
  return section(
    "What discover measured",
    table(["added in this order", "gain", `${gains[0].metric} after`], gains.map(row)),
    lead("These gains are from the search's own folds, so having been chosen flatters them."),
  );
}
