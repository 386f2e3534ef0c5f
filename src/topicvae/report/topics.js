// The embedded data, and the topic tree after the edits made in the page. html.py defines "facet" and "cell".

/**
 * @typedef {Object} ReportData
 * @property {{topic: number, name: string, description: string, words: string[], parent: ?number}[][]} layers
 *   - The topics of each layer, finest first.
 * @property {number[][]} topicVectors - The centroid of the texts of each finest topic, by topic index.
 * @property {{name: string, labels: string[], isStratum: boolean}[]} facets - The period, then the group columns.
 * @property {string[]} periodStarts - The first day of each period.
 * @property {number[][]} cellColumns - The distinct cells, transposed: the finest topics, then one array per facet.
 * @property {number[]} cellCounts - The number of rows in each cell.
 * @property {string} treeDigest - Identifies `layers`, so that stored edits apply to no other tree.
 * @property {number} maxNameLength
 * @property {string} modelArgument - The model in a `topicvae` command.
 * @property {string[]} dataArguments - The data file in a `topicvae` command, and the options for reading it.
 */

/**
 * @typedef {Object} TopicNode
 * @property {string} key - "layer.topic", "all" or "outliers".
 * @property {number} [index] - The position in `allTopics`.
 * @property {number} layer
 * @property {string} name
 * @property {string[]} words
 * @property {string} color - The color of the node's ancestor in the broadest layer.
 * @property {TopicNode} [parent]
 * @property {TopicNode[]} children - In descending order of `rowCount`.
 * @property {string} exportedName - The name before the edits.
 * @property {TopicNode} exportedParent - The parent before the edits.
 * @property {?TopicNode} mergedInto
 * @property {number} rowCount - The number of rows that pass the filters.
 * @property {number[][]} facetCounts - `rowCount` by facet and value index.
 * @property {?TopicTrend} trend
 */

const COLORS = [
  "#2a78c7", "#e8710a", "#2e9e4f", "#d63a3a", "#8e5bc9", "#17a2b8", "#d352ac", "#a39a12",
  "#8c564b", "#3b4497", "#ee8f9a", "#5c7a2e", "#0f6f6a", "#f0b429", "#8f2456", "#7fb2e5",
];
const NEUTRAL_COLOR = "#9aa4b3";
const OUTLIER_LEAF = -1;

/** @type {ReportData} */
const data = JSON.parse(getElement("data").textContent);
const [periods, ...groups] = data.facets;
const broadestLayer = data.layers.length - 1;

const root = { key: "all", name: "All topics", layer: broadestLayer, words: [], children: [], color: NEUTRAL_COLOR };
const outliers = { ...root, key: "outliers", name: "Outliers", children: [], parent: root };
const allTopics = data.layers.flatMap((layerTopics, layer) => layerTopics.map(({ name, parent, ...fields }) => (
  { ...fields, key: `${layer}.${fields.topic}`, layer, exportedName: name, parentKey: `${layer + 1}.${parent}` }
)));
const nodesByKey = new Map([root, outliers, ...allTopics].map((node) => [node.key, node]));
allTopics.forEach((node, index) => {
  node.index = index;
  node.exportedParent = nodesByKey.get(node.parentKey) ?? root;
  if (node.layer === broadestLayer) node.color = COLORS[node.topic % COLORS.length];
});

/** The topics that remain after the edits, finest first. */
let topics = [];
/** By a cell's finest topic, the nodes that count its rows, broadest first. The root counts no outliers. */
let leafPaths = new Map();

/**
 * Apply `edits` to the exported tree. A topic that loses all its subtopics is removed.
 * @param {{type: "rename"|"merge"|"move", key: string, value: string}[]} edits - `value` is a name or a topic's key.
 */
function rebuildTree(edits) {
  root.children = [];
  for (const node of allTopics) {
    Object.assign(node, { name: node.exportedName, parent: node.exportedParent, mergedInto: null, children: [] });
  }
  for (const { type, key, value } of edits) {
    const node = nodesByKey.get(key);
    if (type === "rename") node.name = value;
    else if (type === "merge") node.mergedInto = nodesByKey.get(value);
    else node.parent = nodesByKey.get(value);
  }
  topics = [];
  for (const node of allTopics) {
    if (node.mergedInto || (node.layer > 0 && !node.children.length)) continue;
    node.parent = resolveMerges(node.parent);
    node.parent.children.push(node);
    topics.push(node);
  }
  for (const node of topics) node.color = getPathFromRoot(node)[1].color;
  const leaves = allTopics.filter(({ layer }) => layer === 0);
  leafPaths = new Map(leaves.map((leaf) => [leaf.topic, getPathFromRoot(resolveMerges(leaf))]));
  leafPaths.set(OUTLIER_LEAF, [outliers]);
}

/** Return the topic that has the rows of `node` after all merges. */
function resolveMerges(node) {
  return node.mergedInto ? resolveMerges(node.mergedInto) : node;
}

/** Return the nodes from `root` to `node`, inclusive, or an empty array if `node` is undefined. */
function getPathFromRoot(node) {
  return node ? [...getPathFromRoot(node.parent), node] : [];
}

/** Return whether `node` is a topic, and not the root or the outliers. */
function isTopic(node) {
  return node !== root && node !== outliers;
}

/** Return the other topics of the node's layer, in descending order of the cosine similarity of their centroids. */
function findNearestTopics(node) {
  const vectors = new Map(topics.filter(({ layer }) => layer === node.layer).map((topic) => [topic, []]));
  for (const [leaf, rowCount] of leafRowCounts) {
    const vector = vectors.get(leafPaths.get(leaf).at(-1 - node.layer));
    if (vector) data.topicVectors[leaf].forEach((value, axis) => (vector[axis] = (vector[axis] ?? 0) + rowCount * value));
  }
  const nodeVector = vectors.get(node);
  const computeSimilarity = (vector) => (
    sum(vector.map((value, axis) => value * nodeVector[axis])) / Math.hypot(...vector) / Math.hypot(...nodeVector)
  );
  return [...vectors]
    .map(([topic, vector]) => ({ topic, similarity: computeSimilarity(vector) }))
    .filter(({ topic, similarity }) => topic !== node && !Number.isNaN(similarity)) // a topic may have no rows
    .sort((a, b) => b.similarity - a.similarity);
}
