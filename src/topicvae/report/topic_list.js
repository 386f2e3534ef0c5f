// The expandable list of all topics, and its downloads.

const MAX_INITIAL_ITEM_COUNT = 20;
const BAR_PITCH = 30; // in pixels, as is the next one
const BAR_LABEL_WIDTH = 320;

const expandedNodes = new Set();

/** Expand the largest topics while the list stays short, if it is beside the selected topic, not above it. */
function expandBroadestTopics() {
  if (getComputedStyle(document.querySelector("nav")).position !== "sticky") return;
  let itemCount = root.children.length;
  for (const node of root.children) {
    itemCount += node.children.length;
    if (itemCount <= MAX_INITIAL_ITEM_COUNT) expandedNodes.add(node);
  }
}

/** Return whether the query matches the name and the top words of a topic. */
function matchesTopic(node, isMatch) {
  return isMatch([node.name, ...node.words].join(", "));
}

/** Create the button that expands and collapses a node. */
function createToggleButton(node, isExpanded) {
  const onclick = () => {
    expandedNodes[isExpanded ? "delete" : "add"](node);
    renderTopicList();
  };
  const aria = { "aria-expanded": isExpanded, "aria-label": `Topics under ${node.name}` };
  return createElement("button", { id: `toggle-${node.key}`, class: "toggle", ...aria, onclick }, "▸");
}

/** Create the indicator of a clear change in share, in percentage points. */
function createChangeIndicator({ trend, change }) {
  const text = `${trend === "rising" ? "▲" : "▼"} ${formatPoints(change).slice(1)}`;
  return createElement("span", { class: `change ${trend}` }, text);
}

/** Create the button that selects a node, with its name, its numbers and a bar for its row count. */
function createTopicButton(node, matchCounts) {
  const barWidth = isTopic(node) ? (96 * node.rowCount) / (root.children[0].rowCount || 1) : 0;
  const attributes = {
    id: `topic-${node.key}`,
    class: "topic",
    "aria-current": node === view.node,
    style: `--topic-color: ${node.color}; --bar-width: ${barWidth}%`,
    onclick: () => selectNode(node),
  };
  return createElement("button", attributes,
    createElement("span", { class: "name", dir: "auto" }, node.name),
    view.query
      ? createElement("mark", {}, formatCount(matchCounts.get(node) ?? 0))
      : hasClearChange(node) && createChangeIndicator(node.trend),
    createElement("span", { class: "count" }, formatCount(node.rowCount)),
    createElement("span", { class: "share" }, node !== outliers && formatPercent(getShare(node))));
}

/** Render the list and its legend. A query hides the topics that have no match in their rows, names or top words. */
function renderTopicList() {
  const matchCounts = countRecordsByNode(view.query ? findMatchingRecords() : []);
  const isMatch = createMatcher(view.query);
  const isVisible = (node) => !view.query || node === view.node || matchCounts.has(node)
    || matchesTopic(node, isMatch) || node.children.some(isVisible);
  const createItem = (node) => {
    const children = node === root ? [] : node.children.filter(isVisible); // the root's children are its siblings here
    const isExpanded = children.length > 0 && expandedNodes.has(node);
    return createElement("li", {},
      createElement("div", { class: "row" },
        children.length > 0 && createToggleButton(node, isExpanded), createTopicButton(node, matchCounts)),
      isExpanded && createElement("ul", {}, ...children.map(createItem)));
  };
  const nodes = [...root.children, ...(leafRowCounts.has(OUTLIER_LEAF) ? [outliers] : [])].filter(isVisible);
  const focusedId = document.activeElement.id;
  getElement("tree").replaceChildren(...[root, ...nodes].map(createItem));
  if (focusedId) getElement(focusedId)?.focus({ preventScroll: true });

  let legend = "Rows, and share of the rows that have a topic.";
  if (view.query) legend = nodes.length ? "Matching rows, all rows, and share." : "No topic has a match.";
  else if (topics.some(hasClearChange)) legend += ` ▲▼ Change in points from ${periods.labels[trends.splitPeriod]} on.`;
  getElement("legend").textContent = legend;
}

/** Scroll the list, but not the page, so that it shows the selected topic. */
function revealSelectedItem() {
  const nav = document.querySelector("nav");
  const { offsetTop, offsetHeight } = getElement(`topic-${view.node.key}`);
  nav.scrollTop = clamp(nav.scrollTop, offsetTop + offsetHeight - nav.clientHeight, offsetTop);
}

/** Download every topic under the current filters, each followed by its subtopics. */
function downloadTopics() {
  const listSubtree = (node) => [node, ...node.children.flatMap(listSubtree)];
  const header = ["id", "name", "parent", "parent_name", "rows", "share", "trend", "change", "description", "words"];
  const rows = root.children.flatMap(listSubtree).map((node) => {
    const { key, name, parent, rowCount, trend, description, words } = node;
    const parentCells = parent === root ? [null, null] : [parent.key, parent.name];
    return [key, name, ...parentCells, rowCount, getShare(node), trend?.trend, trend?.change, description, words.join(", ")];
  });
  downloadCsv("topics.csv", header, rows);
}

/** Download a bar chart of the subtopics of the selected topic, or of its siblings if it has none. */
function downloadTopicsImage() {
  const parent = view.node.children.length ? view.node : view.node.parent;
  const maxBarWidth = IMAGE_WIDTH - BAR_LABEL_WIDTH - 140;
  const elements = parent.children.flatMap((node, index) => {
    const [y, width] = [index * BAR_PITCH, (maxBarWidth * node.rowCount) / (parent.children[0].rowCount || 1)];
    const [label, ...overflow] = wrapText(node.name, BAR_LABEL_WIDTH - 30, "14px");
    const textAttributes = { y: y + 20, "font-size": 14, fill: TEXT_COLOR };
    return [
      createSvgElement("text", { ...textAttributes, x: BAR_LABEL_WIDTH - 10, "text-anchor": "end" },
        overflow.length ? `${label}…` : label),
      createSvgElement("rect", { x: BAR_LABEL_WIDTH, y: y + 4, width, height: BAR_PITCH - 8, fill: node.color }),
      createSvgElement("text", { ...textAttributes, x: BAR_LABEL_WIDTH + width + 8 },
        `${formatPercent(getShare(node))} (${formatCount(node.rowCount)})`),
    ];
  });
  const note = `Share of the ${formatCount(root.rowCount)} rows that have a topic, and number of rows.`;
  const chart = createSvg(IMAGE_WIDTH, parent.children.length * BAR_PITCH, elements);
  downloadImage("topics.png", chart, { title: parent.name, note, legend: [] });
}
