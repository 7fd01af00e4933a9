// A fit: its histograms and its parameters.

const percent = (share) => `${(100 * share).toFixed(1)}%`;

function fitSection(fit) {
  const learned = Object.keys(fit.parameters).length > 0;
  const heading = `${learned ? "Fitted" : "Computed"} for ${fit.set}`;
  const charts = el("div", { class: "charts" }, fit.histograms.map((each) => chart(each, fit.sampled)));
  const hidden = fit.columns - fit.histograms.length;
  return section(
    [heading, link(`build ${fit.build}`, "builds", fit.build)],
    el("div", { class: "fit" }, charts, learned && parameters(fit.parameters)),
    hidden > 0 && lead(`No histogram for ${counted(hidden, "column")}.`),
  );
}

function chart(histogram, sampled) {
  const { name, rows, missing } = histogram;
  const gaps = missing ? `, ${percent(missing / rows)} missing` : "";
  const note = ` · ${counted(rows, sampled ? "sampled row" : "row")}${gaps}`;
  const caption = el("figcaption", {}, el("b", {}, name), quiet(note));
  return el("figure", {}, caption, histogram.edges ? bins(histogram) : bars(histogram));
}

function bins({ edges, counts, outliers, range, is_time: isTime }) {
  const most = Math.max(...counts);
  const digits = shown(edges[0], 4) === shown(edges[1], 4) ? 12 : 4;
  const value = (number) => (isTime ? when(new Date(number * 1000).toISOString()) : shown(number, digits));
  const edge = (at) => value(edges[at]);
  const bin = (count, at) =>
    el("i", {
      style: { height: count ? `max(1px, ${percent(count / most)})` : 0 },
      title: `${edge(at)} to ${edge(at + 1)}: ${counted(count, "row")}`,
    });
  const axis = [0, counts.length].map((at) => el("span", {}, edge(at)));
  const note = `Not drawn: ${counted(outliers, "outlier")}. The range is ${range.map(value).join(" to ")}.`;
  return [el("div", { class: "bins" }, counts.map(bin)), el("div", { class: "axis" }, axis), outliers > 0 && quiet(note)];
}

function bars({ labels, counts, rows, missing }) {
  const others = rows - missing - counts.reduce((sum, count) => sum + count, 0);
  const bar = (label, count) => [
    el("span", { title: label }, label),
    el("i", { style: { width: percent(count / rows) }, title: counted(count, "row") }),
    quiet(percent(count / rows)),
  ];
  const shownBars = labels.map((label, at) => bar(label, counts[at]));
  return el("div", { class: "bars" }, shownBars, others > 0 && bar("all others", others));
}

const isTable = (value) => isObject(value) && Array.isArray(value.rows) && "row_count" in value;
const holdsTable = (value) => isTable(value) || (isObject(value) && Object.values(value).some(isTable));

function parameters(values) {
  const entries = Object.entries(values);
  const block = ([name, value]) => [el("h3", {}, name), isTable(value) ? fittedTable(value) : parameters(value)];
  const plain = entries.filter(([, value]) => !holdsTable(value));
  return el("div", {}, facts(plain), entries.filter(([, value]) => holdsTable(value)).map(block));
}

function fittedTable({ rows, row_count: count, file }) {
  return [
    table(Object.keys(rows[0] ?? {}), rows.map(Object.values)),
    count > rows.length && lead(`The first ${rows.length} of ${counted(count, "row")}. All are in ${file}.`),
  ];
}
