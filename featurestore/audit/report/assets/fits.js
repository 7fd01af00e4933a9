// A fit: its histograms, with each split drawn apart on the same bins, and its parameters.

function fitSection(fit) {
  const learned = fit.values.length + fit.tables.length > 0;
  const hidden = fit.columns - fit.histograms.length;
  return section(
    [`${learned ? "Fitted" : "Computed"} for ${fit.set}`, buildLink(fit.build, "build ")],
    fit.histograms.length > 0 && legend(fit),
    el("div", { class: "charts" }, fit.histograms.map((each) => chart(each, fit.sampled))),
    hidden > 0 && lead(`No histogram for ${counted(hidden, "column")}.`),
    learned && parameters(fit),
  );
}

function legend({ histograms: [{ splits }], sampled }) {
  const entry = ({ name, rows }) =>
    el("span", { class: name }, el("i"), name, quiet(` ${counted(rows, sampled ? "sampled row" : "row")}`));
  return el("p", { class: "legend" }, splits.map(entry), quiet("Each is drawn as shares of its own rows."));
}

/** The share of each split's rows that `count` gives, in words. It is empty if all are none. */
function shares(splits, count) {
  const each = (split) => `${percent(count(split) / split.rows)} of ${split.name}`;
  return splits.some(count) ? splits.map(each).join(", ") : "";
}

const undrawn = ({ rows, missing, counts }) => rows - missing - sum(counts);

function chart(histogram, sampled) {
  const { name, splits, nulls } = histogram;
  const missing = shares(splits, (split) => split.missing) || (sampled && nulls && `${counted(nulls, "row")}, unsampled`);
  return el(
    "figure",
    {},
    el("figcaption", {}, name),
    histogram.edges ? bins(histogram) : bars(histogram),
    lead(missing && `Missing: ${missing}.`),
  );
}

/** Seconds since 1970, with no more of the time of day than they have. */
const instant = (seconds) =>
  new Date(seconds * 1000).toISOString().replace(/(T00:00:00)?\.000Z$|Z$/, "").replace("T", " ");

function bins({ edges, splits, range, is_time: isTime }) {
  const value = isTime ? instant : String;
  const highest = Math.max(...splits.flatMap(({ counts, rows }) => counts.map((count) => count / rows)));
  const step = 10 ** Math.floor(Math.log10(highest)) / 5;
  const top = Math.ceil(highest / step - 1e-9) * step;
  const outline = ({ name, counts, rows }) => {
    const heights = counts.map((count) => (count ? Math.max(count / rows / top, 0.015) : 0));
    return svg("path", { class: name, d: `M0,1 ${heights.map((height) => `V${1 - height} h1`).join(" ")} V1` });
  };
  const tip = (at) => [
    `${value(edges[at])} to under ${value(edges[at + 1])}`,
    ...splits.map(({ name, counts, rows }) => `${name}: ${counted(counts[at], "row")}, ${percent(counts[at] / rows)}`),
  ];
  const bin = (_, at) => svg("rect", { x: at, width: 1, height: 1 }, svg("title", {}, tip(at).join("\n")));
  const [least, most] = range.map(isTime ? instant : (number) => shown(number));
  const frame = { viewBox: `0 0 ${edges.length - 1} 1`, preserveAspectRatio: "none", role: "img" };
  const ends = (name, ...texts) => el("div", { class: name }, texts.map((text) => el("span", {}, text)));
  const outliers = shares(splits, undrawn);
  return [
    el(
      "div",
      { class: "bins" },
      ends("scale", percent(top), percent(top / 2), "0%"),
      svg("svg", { ...frame, "aria-label": `From ${least} to ${most}` }, splits.map(outline), edges.slice(1).map(bin)),
      ends("axis", value(edges[0]), value(edges.at(-1))),
    ),
    lead(outliers && `Outliers not drawn: ${outliers}. The range is ${least} to ${most}.`),
  ];
}

function bars({ labels, splits }) {
  const group = (label, count) => [
    el("hr"),
    el("span", { style: { gridRow: `span ${splits.length}` } }, label),
    splits.map((split) => {
      const share = count(split) / split.rows;
      const title = `${split.name}: ${counted(count(split), "row")}`;
      return [el("i", { class: split.name, style: { width: `${100 * share}%` }, title }), quiet(percent(share))];
    }),
  ];
  const groups = labels.map((label, at) => group(label, (split) => split.counts[at]));
  return el("div", { class: "bars" }, groups, splits.some(undrawn) && group(quiet("all others"), undrawn));
}

function parameters({ values, tables, glossary }) {
  const fitted = ({ title, columns, rows, count, file }) =>
    el(
      "div",
      {},
      el("h3", {}, title),
      table(columns, rows),
      count > rows.length &&
        lead(`The page has room for ${whole(rows.length)} of its ${whole(count)} rows.`
          + (file ? ` All are in the store's file ${file}.` : " `featurestore show --json` gives them all.")),
    );
  return el(
    "div",
    { class: "fit" },
    values.length > 0 && [el("h3", {}, "learned from train"), facts(values.map(([name, value]) => [name, shown(value)]))],
    paged(el("div"), tables, fitted, 5),
    glossary.length > 0 && el("div", { class: "glossary" }, el("h3", {}, "what the names mean"), facts(glossary)),
  );
}
