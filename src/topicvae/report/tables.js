// The tables of rising and falling topics, of shares by group and of nearest topics, and their downloads.

const INITIAL_CHANGE_COUNT = 5; // in each direction
const NEAREST_TOPIC_COUNT = 5;
const PSEUDOCOUNT = 5; // shrinks the color of a table cell with few rows toward white
const GROUP_COLUMNS_FRACTION = 0.73; // of a table's width
const MIN_GROUP_COLUMN_WIDTH = 50; // in pixels, as are the next three
const MAX_GROUP_COLUMN_WIDTH = 130;
const GROUP_COLUMN_PADDING = 8;
const SECTION_PADDING = 24;

let showsAllChanges = false;

/** Return the nodes of a chart or table: the selected topic and `children`, without the root or an only child. */
function getComparedNodes(children) {
  if (view.node === root) return children;
  return view.node.children.length > 1 ? [view.node, ...children] : [view.node];
}

/** Return a link to a topic, followed by the name of its parent if that is not the selected node. */
function createTopicCell(node) {
  const hasDetail = node.parent !== root && node.parent !== view.node && node !== view.node;
  return initializeElement(createNodeLink(node), {}, [hasDetail && createDetail(`in ${node.parent.name}`)]);
}

/** Return the selected topic and its descendants: rising, then falling, each in ranked order, and then the others. */
function rankChanges() {
  const ranked = [...trends.rising, ...trends.falling].map((index) => allTopics[index]);
  return [...new Set([...ranked, ...topics])].filter((node) => getPathFromRoot(node).includes(view.node));
}

/** Create a row of the ranking. */
function createChangeRow(node) {
  const { earlierShare, laterShare, change, low, high, trend } = node.trend;
  return [
    createTopicCell(node),
    formatPercent(earlierShare),
    formatPercent(laterShare),
    [
      createElement("strong", { class: hasClearChange(node) ? trend : "" }, formatPoints(change)),
      createDetail(`${formatPoints(low)} to ${formatPoints(high)}`),
    ],
  ];
}

/** State what the ranking compares under the current filters. */
function describeRanking() {
  const listNames = (isStratum) => (
    listUnfilteredGroups().filter((group) => group.isStratum === isStratum).map(({ name }) => name)
  );
  return describeComparison(trends, periods.labels[trends.splitPeriod], listNames(true), listNames(false));
}

/** State the results that the ranking has no row for. */
function summarizeChanges(nodes) {
  const mixCount = nodes.filter(({ trend }) => trend.trend === "group mix").length;
  const sentences = [
    !nodes.some(hasClearChange) && "No clear rise or fall.",
    mixCount && `The share of ${formatQuantity(mixCount, "topic")} changes overall, but not clearly within the groups.`,
  ];
  return sentences.filter(Boolean).join(" ");
}

/** Render the ranking of the topics of all layers under the selected node. */
function renderChanges() {
  getElement("changes").hidden = !trends || view.node === outliers;
  if (getElement("changes").hidden) return;
  const nodes = rankChanges();
  // An only child has the same numbers as its parent.
  const descendants = nodes.filter((node) => node !== view.node && node.parent.children.length > 1);
  const lists = ["rising", "falling"].map((trend) => descendants.filter((node) => node.trend.trend === trend));
  const displayed = lists.flatMap((list) => list.slice(0, showsAllChanges ? Infinity : INITIAL_CHANGE_COUNT));
  const rows = [...(view.node === root ? [] : [view.node]), ...displayed].map(createChangeRow);
  const header = ["Topic", "Earlier", "Later", ["Change", createDetail("95% interval")]];

  const isStratified = listUnfilteredGroups().some(({ isStratum }) => isStratum);
  const unit = isStratified ? "percentage points within these groups; Earlier and Later cover all rows" : "percentage points";
  getElement("changes-note").textContent = describeRanking() + (rows.length ? ` The change is in ${unit}.` : "");
  getElement("ranking").replaceChildren(...(rows.length ? createTableSections(header, rows) : []));
  getElement("changes-summary").textContent = summarizeChanges(nodes);
  getElement("show-changes").hidden = lists.every(({ length }) => length <= INITIAL_CHANGE_COUNT);
  getElement("show-changes").textContent = showsAllChanges ? "Show fewer" : `Show all ${lists.flat().length}`;
}

/** Download the change of every topic under the selected node. */
function downloadChanges() {
  const header = ["id", "name", "trend", "earlier_share", "later_share", "change", "change_low", "change_high", "comparison"];
  const comparison = [describeRanking(), ...describeFilters()].join(" ");
  const rows = rankChanges().map(({ key, name, trend: { trend, earlierShare, laterShare, change, low, high } }) => (
    [key, name, trend, earlierShare, laterShare, change, low, high, comparison]
  ));
  downloadCsv("changes.csv", header, rows);
}

/** Create a table cell with a share and its count, colored by the log ratio of `count` to `expectedCount`. */
function createShareCell(count, total, expectedCount) {
  const logRatio = Math.log2((count + PSEUDOCOUNT) / (expectedCount + PSEUDOCOUNT));
  const opacity = Math.min(0.4, Math.abs(logRatio) / 4);
  const style = `background: rgb(${logRatio > 0 ? "31 119 220" : "232 113 10"} / ${opacity})`;
  return createElement("td", { style }, formatPercent(count / total), createDetail(formatCount(count)));
}

/** Return the width in pixels that the column of a group's value needs. */
function measureGroupColumn(label) {
  const wordWidth = Math.max(...label.split(/(?<=-)|\s/).map((word) => measureText(word, "600 12px")));
  return clamp(wordWidth + GROUP_COLUMN_PADDING, MIN_GROUP_COLUMN_WIDTH, MAX_GROUP_COLUMN_WIDTH);
}

/** Split a group's value indices into the fewest runs of similar length whose columns fit beside the topic names. */
function splitColumns(values, widths) {
  const availableWidth = GROUP_COLUMNS_FRACTION * (getElement("groups").clientWidth - SECTION_PADDING);
  for (let runCount = 1; ; runCount++) {
    const getStart = (run) => Math.ceil((run * values.length) / runCount);
    const runs = Array.from({ length: runCount }, (_, run) => values.slice(getStart(run), getStart(run + 1)));
    const fits = runs.every((run) => sum(run.map((value) => widths[value])) <= availableWidth);
    if (fits || runCount >= values.length) return runs;
  }
}

/** Create the columns of a table of shares, whose widths are proportional to `widths`. */
function createColumnGroup(widths) {
  const fractions = [1 - GROUP_COLUMNS_FRACTION, ...widths.map((width) => (GROUP_COLUMNS_FRACTION * width) / sum(widths))];
  const columns = fractions.map((fraction) => createElement("col", { style: `width: ${100 * fraction}%` }));
  return createElement("colgroup", {}, ...columns);
}

/** Create the section that compares the topics' shares between the values of a group column. */
function createGroupSection(group) {
  const facet = data.facets.indexOf(group);
  const totals = root.facetCounts[facet];
  const values = [...totals.keys()].filter((value) => totals[value]);
  const nodes = getComparedNodes(view.node.children);
  const widths = group.labels.map(measureGroupColumn);
  const createSections = (run) => createTableSections(
    ["Topic", ...run.map((value) => [group.labels[value], createDetail(formatCount(totals[value]))])],
    nodes.map((node) => {
      const counts = node.facetCounts[facet];
      const overallShare = sum(counts) / sum(totals);
      const shareCells = run.map((value) => createShareCell(counts[value], totals[value], overallShare * totals[value]));
      return [node === view.node ? "This topic" : createNodeLink(node), ...shareCells];
    }),
  );
  const createTable = (run) => createElement("table", { class: "shares" },
    createColumnGroup(run.map((value) => widths[value])), ...createSections(run));
  const onclick = () => downloadCsv("groups.csv", ["id", "name", group.name, "rows", "group_rows", "share"],
    nodes.flatMap(({ key, name, facetCounts: { [facet]: counts } }) => values.map((value) => (
      [key, name, group.labels[value], counts[value], totals[value], counts[value] / totals[value]]
    ))));
  const attributes = { class: "action download", "aria-label": `Download the shares by ${group.name} as CSV`, onclick };
  const note = "Share and number of each group's rows. Blue is above the topic's overall share, and orange is below.";
  return createElement("section", {},
    createElement("div", { class: "heading" },
      createElement("h3", {}, `By ${group.name}`), createElement("button", attributes, "CSV")),
    createElement("p", { class: "note" }, note),
    ...(values.length ? splitColumns(values, widths) : []).map(createTable));
}

/** Render one section for each group column that has no filter. */
function renderGroups() {
  const hasShares = view.node !== outliers && root.rowCount > 0;
  getElement("groups").replaceChildren(...(hasShares ? listUnfilteredGroups().map(createGroupSection) : []));
}

/** Render the nearest topics of the selected topic: the first one, and the next ones if they are similar at all. */
function renderNearestTopics() {
  const nearest = isTopic(view.node) ? findNearestTopics(view.node).slice(0, NEAREST_TOPIC_COUNT) : [];
  const rows = nearest.filter(({ similarity }, rank) => rank === 0 || similarity > 0).map(({ topic, similarity }) => (
    [createTopicCell(topic), formatCount(topic.rowCount), similarity.toFixed(2)]
  ));
  getElement("nearest").hidden = !rows.length;
  getElement("nearest-topics").replaceChildren(...createTableSections(["Topic", "Rows", "Similarity"], rows));
}

/** Download the other topics of the selected topic's layer, nearest first. */
function downloadNearestTopics() {
  const rows = findNearestTopics(view.node).map(({ topic, similarity }) => (
    [topic.key, topic.name, topic.rowCount, similarity]
  ));
  downloadCsv("nearest-topics.csv", ["id", "name", "rows", "similarity"], rows);
}
