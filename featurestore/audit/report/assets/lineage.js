// The graph around one node, in layers from the sources on the left to the models on the right.

const BOX = { width: 150, height: 40, gapX: 36, gapY: 12, characters: 18 };
const LAYER_SIZE = 15; // nodes of one layer, before the rest are folded into one

const nodes = new Map(store.nodes.map((node) => [node.id, { ...node, inputs: [], readers: [] }]));
for (const [from, to, role] of store.edges) {
  nodes.get(from).readers.push({ node: nodes.get(to), role });
  nodes.get(to).inputs.push({ node: nodes.get(from), role });
}

/** The nodes within `reach` steps of `start`, along its `inputs` or its `readers`. */
function walk(start, direction, reach) {
  const distances = new Map([[start, 0]]);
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

/** Where each node goes. Those past the size of their layer share one last place. */
function arrange(layers, focus, sizes) {
  const places = new Map();
  const folds = [];
  const rows = layers.map((layer, at) => Math.min(layer.length, sizes[at] + 1));
  const height = Math.max(...rows);
  const pull = (node) => {
    const ys = [...node.inputs, ...node.readers].map((edge) => places.get(edge.node)?.y).filter((y) => y != null);
    return node === focus ? -1 : ys.reduce((sum, y) => sum + y, 0) / (ys.length || 1);
  };
  const middle = layers.findIndex((layer) => layer.includes(focus));
  for (const at of [...layers.keys()].sort((a, b) => Math.abs(a - middle) - Math.abs(b - middle))) {
    const pulls = new Map(layers[at].map((node) => [node, pull(node)]));
    const ordered = layers[at].sort((a, b) => pulls.get(a) - pulls.get(b));
    const place = (row) => ({
      x: at * (BOX.width + BOX.gapX),
      y: (row + (height - rows[at]) / 2) * (BOX.height + BOX.gapY),
    });
    const kept = ordered.length > rows[at] ? rows[at] - 1 : ordered.length;
    const fold = { ...place(kept), layer: at, count: ordered.length - kept };
    ordered.forEach((node, row) => places.set(node, row < kept ? place(row) : fold));
    if (fold.count) folds.push(fold);
  }
  return { places, folds, height };
}

function box({ x, y }, attributes, label, note) {
  const half = BOX.characters / 2 - 1;
  const text = label.length > BOX.characters ? `${label.slice(0, half)}…${label.slice(-half)}` : label;
  return svg(
    "a",
    attributes,
    svg("title", {}, label),
    svg("rect", { x, y, width: BOX.width, height: BOX.height, rx: 6 }),
    svg("text", { class: "kind", x: x + 9, y: y + 15 }, note),
    svg("text", { x: x + 9, y: y + 31 }, text),
  );
}

function curve(from, to, role) {
  const [x1, y1, x2, y2] = [from.x + BOX.width, from.y + BOX.height / 2, to.x, to.y + BOX.height / 2];
  const skips = x2 - x1 > BOX.gapX;
  // An edge that skips a layer runs in the gap between two rows, so that it does not seem to touch a node.
  const lane = y1 + (y2 >= y1 ? 1 : -1) * (BOX.height + BOX.gapY) / 2;
  const bend = (xa, ya, xb, yb) => `C${(xa + xb) / 2},${ya} ${(xa + xb) / 2},${yb} ${xb},${yb}`;
  const route = skips
    ? `${bend(x1, y1, x1 + BOX.gapX, lane)} H${x2 - BOX.gapX} ${bend(x2 - BOX.gapX, lane, x2, y2)}`
    : bend(x1, y1, x2, y2);
  return svg("path", { d: `M${x1},${y1} ${route}`, class: role && "aside" }, role && svg("title", {}, role));
}

/** `hrefOf` says where a click on a node leads. */
function graph(focus, reach, hrefOf, size = LAYER_SIZE) {
  const layers = layersOf(new Set([...walk(focus, "inputs", reach.inputs), ...walk(focus, "readers", reach.readers)]));
  const sizes = layers.map(() => size);
  const holder = el("div", { class: "scroll" });

  function draw() {
    const { places, folds, height } = arrange(layers, focus, sizes);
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
      const attributes = { class: `${node.kind} ${node === focus ? "focus" : ""}`, href: hrefOf(node), ...hover };
      return box(place, attributes, node.label, node.transform ?? node.kind);
    };
    const foldBox = (fold) => {
      const onclick = (event) => {
        event.preventDefault();
        sizes[fold.layer] += PAGE;
        draw();
      };
      return box(fold, { href: "", onclick }, `${fold.count.toLocaleString("en")} more`, "click to show");
    };
    const width = layers.length * (BOX.width + BOX.gapX) - BOX.gapX + 4;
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

function nearbyLineage(id) {
  if (!nodes.has(id)) return null;
  const node = nodes.get(id);
  // A build has one input, its set, and the set's own page shows the rest.
  const reach = { inputs: node.kind === "build" ? 1 : 2, readers: 2 };
  return section(["Lineage", link("Whole graph", "lineage", id)], graph(node, reach, pageOf, 4));
}

const KIND_ORDER = ["model", "build", "set", "feature", "source", "column", "run"];

const lineageView = {
  placeholder: "Search the graph",
  items: () =>
    [...nodes.values()]
      .reverse()
      .sort((a, b) => KIND_ORDER.indexOf(a.kind) - KIND_ORDER.indexOf(b.kind))
      .map((node) => ({
        kind: node.kind,
        name: node.label,
        note: [node.kind, node.transform ?? node.source ?? (node.kind === "build" && node.inputs[0]?.node.label)]
          .filter(Boolean)
          .join(" · "),
        href: address("lineage", node.id),
      })),
  selected: (id) => address("lineage", id),
  page(id) {
    const node = nodes.get(id);
    if (!node) return null;
    const href = pageOf(node);
    const details = href !== address("lineage", id) && el("a", { class: "aside", href }, "Details");
    const [inputs, readers] = ["inputs", "readers"].map((way) => walk(node, way, Infinity).length - 1);
    return [
      title(node.label, badge(node.kind, node.kind), details),
      lead(`${inputs} upstream, ${readers} downstream. Click a node to follow it.`),
      el("section", {}, graph(node, { inputs: Infinity, readers: Infinity }, (each) => address("lineage", each.id))),
      lead("A dashed line is not a plain input, but a key, a time or a label. Point at it to see which."),
    ];
  },
};
