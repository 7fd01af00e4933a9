// The graph around some nodes, in layers from the sources on the left to the models on the right.

const BOX = { least: 110, height: 40, padding: 9, gapX: 36, gapY: 12 };
const LAYER_SIZE = 15; // nodes of one layer, before the rest are folded into one

const nodes = new Map(store.nodes.map((node) => [node.id, { ...node, inputs: [], readers: [] }]));
for (const [from, to, role] of store.edges) {
  nodes.get(from).readers.push({ node: nodes.get(to), role });
  nodes.get(to).inputs.push({ node: nodes.get(from), role });
}

/** The nodes within `reach` steps of `starts`, along their `inputs` or their `readers`. */
function walk(starts, direction, reach) {
  const distances = new Map(starts.map((start) => [start, 0]));
  for (const [node, distance] of distances) {
    for (const next of distance < reach ? node[direction] : []) {
      if (!distances.has(next.node)) distances.set(next.node, distance + 1);
    }
  }
  return [...distances.keys()];
}

/** Each node goes after all its inputs, and then as near to its readers as it can. */
function layersOf(members) {
  const depths = new Map();
  const among = (edges) => edges.map((edge) => edge.node).filter((node) => members.has(node));
  const depth = (node) => {
    if (!depths.has(node)) depths.set(node, among(node.inputs).reduce((most, n) => Math.max(most, depth(n) + 1), 0));
    return depths.get(node);
  };
  const layers = [];
  for (const node of [...members].sort((a, b) => depth(b) - depth(a))) {
    const nearest = among(node.readers).reduce((least, reader) => Math.min(least, depth(reader)), Infinity);
    if (nearest < Infinity) depths.set(node, nearest - 1);
    (layers[depth(node)] ??= []).push(node);
  }
  return layers.filter(Boolean);
}

const ruler = el("canvas").getContext("2d");
ruler.font = `12.5px ${getComputedStyle(document.body).fontFamily}`;

/** The line above a node's label. A column's says which version of its source it is in. */
const noteOf = (node) => node.transform ?? (node.source ? `column of ${node.source}` : node.kind);

/** A layer is as wide as its longest label, so that no name is cut. */
function widthOf(layer) {
  const widths = layer.flatMap((node) => [ruler.measureText(node.label).width, 0.85 * ruler.measureText(noteOf(node)).width]);
  return widths.reduce((most, width) => Math.max(most, width + 2 * BOX.padding), BOX.least);
}

/** Where each node goes. Those past the size of their layer share one last place. */
function arrange(layers, focus, sizes) {
  const places = new Map();
  const folds = [];
  const rows = layers.map((layer, at) => Math.min(layer.length, sizes[at] + 1));
  const [height, widths] = [Math.max(...rows), layers.map(widthOf)];
  const pull = (node) => {
    const ys = [...node.inputs, ...node.readers].map((edge) => places.get(edge.node)?.y).filter((y) => y != null);
    return focus.includes(node) ? -1 : ys.reduce((sum, y) => sum + y, 0) / (ys.length || 1);
  };
  const middle = layers.findIndex((layer) => layer.includes(focus[0]));
  for (const at of [...layers.keys()].sort((a, b) => Math.abs(a - middle) - Math.abs(b - middle))) {
    const pulls = new Map(layers[at].map((node) => [node, pull(node)]));
    const ordered = layers[at].sort((a, b) => pulls.get(a) - pulls.get(b));
    const place = (row) => ({
      x: sum(widths.slice(0, at)) + at * BOX.gapX,
      width: widths[at],
      layer: at,
      y: (row + (height - rows[at]) / 2) * (BOX.height + BOX.gapY),
    });
    const kept = ordered.length > rows[at] ? rows[at] - 1 : ordered.length;
    const fold = { ...place(kept), count: ordered.length - kept };
    ordered.forEach((node, row) => places.set(node, row < kept ? place(row) : fold));
    if (fold.count) folds.push(fold);
  }
  return { places, folds, height, width: sum(widths) + (layers.length - 1) * BOX.gapX + 4 };
}

function box({ x, y, width }, attributes, label, note) {
  return svg(
    "a",
    attributes,
    svg("rect", { x, y, width, height: BOX.height, rx: 6 }),
    svg("text", { class: "kind", x: x + BOX.padding, y: y + 15 }, note),
    svg("text", { x: x + BOX.padding, y: y + 31 }, label),
  );
}

function curve(from, to, role) {
  const [x1, y1, x2, y2] = [from.x + from.width, from.y + BOX.height / 2, to.x, to.y + BOX.height / 2];
  const skips = to.layer - from.layer > 1;
  // An edge that skips a layer runs in the gap between two rows, so that it does not seem to touch a node.
  const lane = y1 + (y2 >= y1 ? 1 : -1) * (BOX.height + BOX.gapY) / 2;
  const bend = (xa, ya, xb, yb) => `C${(xa + xb) / 2},${ya} ${(xa + xb) / 2},${yb} ${xb},${yb}`;
  const route = skips
    ? `${bend(x1, y1, x1 + BOX.gapX, lane)} H${x2 - BOX.gapX} ${bend(x2 - BOX.gapX, lane, x2, y2)}`
    : bend(x1, y1, x2, y2);
  return svg("path", { d: `M${x1},${y1} ${route}`, class: role && "aside" }, role && svg("title", {}, role));
}

/** The graph around the nodes in `focus`. `hrefOf` says where a click on a node leads. */
function graph(focus, reach, hrefOf, size = LAYER_SIZE) {
  const layers = layersOf(new Set([...walk(focus, "inputs", reach.inputs), ...walk(focus, "readers", reach.readers)]));
  const sizes = layers.map(() => size);
  const holder = el("div", { class: "scroll" });

  function draw() {
    const { places, folds, height, width } = arrange(layers, focus, sizes);
    const edges = new Map();
    for (const [node, from] of places) {
      for (const { node: reader, role } of node.readers.filter((edge) => places.has(edge.node))) {
        const to = places.get(reader);
        const key = [from.x, from.y, to.x, to.y].join();
        if (!edges.has(key)) edges.set(key, { ends: [from, to], path: curve(from, to, role) });
      }
    }
    const light = (place) => edges.forEach(({ ends, path }) => path.classList.toggle("lit", ends.includes(place)));
    const nodeBox = ([node, place]) => {
      const hover = { onmouseenter: () => light(place), onmouseleave: () => light(null) };
      const attributes = { class: `${node.kind} ${focus.includes(node) ? "focus" : ""}`, href: hrefOf(node), ...hover };
      return box(place, attributes, node.label, noteOf(node));
    };
    const foldBox = (fold) => {
      const onclick = (event) => {
        event.preventDefault();
        sizes[fold.layer] += PAGE;
        draw();
        holder.querySelector(".focus").focus({ preventScroll: true });
      };
      return box(fold, { href: "", onclick }, `${whole(fold.count)} more`, "click to show");
    };
    const viewBox = `-2 -8 ${width} ${height * (BOX.height + BOX.gapY) + 4}`;
    const style = { maxWidth: `${width}px`, minWidth: `${width * 0.8}px` };
    const paths = [...edges.values()].map((edge) => edge.path);
    const boxes = [...places].filter(([, place]) => !folds.includes(place)).map(nodeBox);
    holder.replaceChildren(svg("svg", { class: "graph", viewBox, style }, paths, boxes, folds.map(foldBox)));
  }

  draw();
  requestAnimationFrame(() => {
    const { left, width } = holder.querySelector(".focus").getBoundingClientRect();
    holder.scrollLeft = left - holder.getBoundingClientRect().left - (holder.clientWidth - width) / 2;
  });
  return holder;
}

/** A node's own page, or for what has none, its lineage. */
function pageOf(node) {
  if (node.kind === "build") return address("builds", node.name);
  return node.version ? address("catalogue", node.kind, node.name, node.version) : address("lineage", node.id);
}

function nearbyLineage(node) {
  // A build has one input, its set, and the set's own page shows the rest.
  const reach = { inputs: node.kind === "build" ? 1 : 2, readers: 2 };
  return section(["Lineage", link("Whole graph", "lineage", node.id)], graph([node], reach, pageOf, 4));
}

const KIND_ORDER = ["model", "build", "set", "feature", "source", "column", "run"];
// As on the command line, a name stands for all its versions, and a column for itself in each version of its source.
const nameOf = (node) => (node.version || node.source ? `${node.kind}:${node.name}` : node.id);
const nodesByName = Map.groupBy([...nodes.values()].reverse(), nameOf);

/** A column in each version of its source. One version may spell it in another letter case. */
function everyVersionOf({ name }) {
  const exact = nodesByName.get(`column:${name}`);
  const isRespelled = (node) =>
    node.source && node.name.toLowerCase() === name.toLowerCase() && exact.every((each) => each.source !== node.source);
  return [...exact, ...[...nodes.values()].filter(isRespelled)];
}

/** The nodes that a reference stands for. Its kind may be left out, and it may be cut short if only one name fits. */
function findNodes(reference) {
  const build = findBuild(reference);
  const ids = [reference, ...KIND_ORDER.map((kind) => `${kind}:${reference}`), build && `build:${build.build}`];
  const starting = [...nodesByName.keys()].filter((name) => name.startsWith(reference));
  const id = ids.find((each) => nodesByName.has(each) || nodes.has(each)) ?? (starting.length === 1 && starting[0]);
  const found = nodesByName.get(id) ?? (nodes.has(id) && [nodes.get(id)]);
  return found && found[0].source ? everyVersionOf(found[0]) : found;
}

const lineageView = {
  placeholder: "Search the graph",
  items: () =>
    [...nodesByName]
      .sort(([, [a]], [, [b]]) => KIND_ORDER.indexOf(a.kind) - KIND_ORDER.indexOf(b.kind))
      .map(([name, [node, ...older]]) => ({
        kind: node.kind,
        name: node.version ? node.name : node.label,
        note: [
          node.kind,
          node.transform ?? (node.kind === "build" && node.inputs[0]?.node.label),
          older.length > 0 && counted(older.length + 1, "version"),
        ].filter(Boolean).join(" · "),
        href: address("lineage", name),
      })),
  find: (parts) => findNodes(parts.join("/")),
  selected: ([node]) => address("lineage", nameOf(node)),
  page(focus) {
    const [node, everything] = [focus[0], { inputs: Infinity, readers: Infinity }];
    const [inputs, readers] = ["inputs", "readers"].map((way) => walk(focus, way, Infinity).length - focus.length);
    const isOneOfMany = nodesByName.get(nameOf(node)).length > focus.length;
    const asides = [
      isOneOfMany && link("Every version", "lineage", nameOf(node)),
      pageOf(node) !== address("lineage", node.id) && el("a", { href: pageOf(node) }, "Details"),
    ];
    const versions = focus.length > 1 ? `, of ${counted(focus.length, "version")}` : "";
    return [
      title(versions ? node.name : node.label, badge(node.kind, node.kind), el("div", { class: "links" }, asides)),
      lead(`${whole(inputs)} upstream and ${whole(readers)} downstream${versions}. Click a node to follow it.`),
      el("section", {}, graph(focus, everything, (each) => address("lineage", each.id))),
      lead("A dashed line is not a plain input, but a key, a time or a label. Point at it to see which."),
    ];
  },
};
