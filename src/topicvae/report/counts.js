// The row counts and trends of the topics under the current filters.

const PERIOD_FACET = 0;
const ALL_VALUES = -1;
const lastPeriodIndex = periods.labels.length - 1;
const totalRowCount = sum(data.cellCounts);

const cells = data.cellCounts.map((rowCount, index) => {
  const [leaf, ...valueIndices] = data.cellColumns.map((column) => column[index]);
  const stratum = valueIndices.filter((_, facet) => data.facets[facet].isStratum).join();
  return { leaf, valueIndices, stratum, rowCount };
});
/** The unfiltered number of rows of each finest topic that has any. */
const leafRowCounts = new Map([...Map.groupBy(cells, ({ leaf }) => leaf)].map(([leaf, leafCells]) => (
  [leaf, sum(leafCells.map(({ rowCount }) => rowCount))]
)));

/** @type {?Trends} */
let trends = null;

/** Return whether a cell or a record passes the filters. Any period filter excludes undated rows. */
function passesFilters({ valueIndices }) {
  const { firstPeriod, lastPeriod, groupValues } = view;
  const period = valueIndices[PERIOD_FACET];
  const isInRange = !hasPeriodFilter() || (period >= firstPeriod && period <= lastPeriod);
  return isInRange && groupValues.every((value, group) => value === ALL_VALUES || value === valueIndices[group + 1]);
}

/** Return whether From or To excludes a period. */
function hasPeriodFilter() {
  return view.firstPeriod > 0 || view.lastPeriod < lastPeriodIndex;
}

/** Return the group columns whose filter is "All". */
function listUnfilteredGroups() {
  return groups.filter((_, group) => view.groupValues[group] === ALL_VALUES);
}

/** Return a description of each active filter, such as "stars: 1". */
function describeFilters() {
  const descriptions = view.groupValues.flatMap((value, group) => (
    value === ALL_VALUES ? [] : `${groups[group].name}: ${groups[group].labels[value]}`
  ));
  return hasPeriodFilter() ? [...descriptions, formatPeriodRange(view)] : descriptions;
}

/** Format an inclusive range of period indices. */
function formatPeriodRange({ firstPeriod, lastPeriod }) {
  return [...new Set([firstPeriod, lastPeriod])].map((period) => periods.labels[period]).join(" to ");
}

/** Recompute `trends` and each node's `rowCount`, `facetCounts` and `trend`, and sort its children. */
function updateCounts() {
  const nodes = [root, outliers, ...topics];
  for (const node of nodes) {
    node.rowCount = 0;
    node.facetCounts = data.facets.map((facet) => facet.labels.map(() => 0));
  }
  const filteredCells = cells.filter(passesFilters);
  for (const { leaf, valueIndices, rowCount } of filteredCells) {
    for (const node of leafPaths.get(leaf)) {
      node.rowCount += rowCount;
      valueIndices.forEach((value, facet) => {
        if (value >= 0) node.facetCounts[facet][value] += rowCount;
      });
    }
  }
  nodes.forEach((node) => node.children.sort((a, b) => b.rowCount - a.rowCount));
  updateTrends(filteredCells.filter(({ leaf }) => leaf !== OUTLIER_LEAF));
}

/** Recompute `trends` and each topic's `trend` from cells that are not outliers. */
function updateTrends(assignedCells) {
  const topicIndices = new Map([...leafPaths].map(([leaf, path]) => [leaf, path.slice(1).map(({ index }) => index)]));
  const trendCells = assignedCells.map(({ leaf, valueIndices, stratum, rowCount }) => (
    { topics: topicIndices.get(leaf), period: valueIndices[PERIOD_FACET], stratum, rowCount }
  ));
  trends = computeTrends(trendCells, allTopics.length, periods.labels.length);
  topics.forEach((node) => (node.trend = trends?.topics[node.index]));
}

/** Return whether the node's share rises or falls by more than its uncertainty. */
function hasClearChange({ trend }) {
  return trend?.trend === "rising" || trend?.trend === "falling";
}

/** Return the node's fraction of the rows that pass the filters and have a topic. */
function getShare(node) {
  return node.rowCount / root.rowCount;
}
