// The statistics of trends, as pure functions of row counts. trends.py implements the same method, and docs/trends.md
// explains it.

const TREND_ERROR_RATE = 0.05;
const MIN_POOLED_ROW_COUNT = 30;

/**
 * @typedef {Object} TrendCell - The assigned rows that share a finest topic, a period and all group values.
 * @property {number[]} topics - The indices, below `topicCount`, of the finest topic and its ancestors.
 * @property {number} period - The period's index, or -1 for undated rows, which are ignored.
 * @property {string|number} stratum - Equal for cells with equal group values, such as `valueIndices.join()`. A missing
 *   value is a value of its own. It excludes the columns for which `is_determined_by_date` in trends.py is true.
 * @property {number} rowCount - Several cells may have equal values in all other properties.
 */

/**
 * @typedef {Object} TopicTrend
 * @property {number} earlierShare - The topic's fraction of all rows before `splitPeriod`, without stratification.
 * @property {number} laterShare - The same from `splitPeriod` on.
 * @property {number} change - The Mantel-Haenszel mean over strata of the later share minus the earlier share.
 * @property {number} low - The lower bound of `change`. The intervals of all topics have a joint level of 95%.
 * @property {number} high - The upper bound.
 * @property {string} trend - "rising" or "falling" if the interval excludes 0, "group mix" if only that of the
 *   unstratified change does, and otherwise "no clear change".
 */

/**
 * @typedef {Object} Trends
 * @property {number} splitPeriod - The index of the first later period.
 * @property {number} datedRowCount
 * @property {number} comparedRowCount - The rows in strata that have both earlier and later rows.
 * @property {TopicTrend[]} topics - By topic index.
 * @property {number[]} rising - Topic indices, in descending order of `low`. Ties keep the order of the indices.
 * @property {number[]} falling - Topic indices, in ascending order of `high`.
 */

/**
 * Compare each topic's share of the later rows with its share of the earlier rows of the same stratum.
 * @param {TrendCell[]} cells - The cells that pass the filters.
 * @param {number} topicCount - The number of topics in all layers. Index them finest first.
 * @param {number} periodCount
 * @returns {?Trends} Null if no stratum has rows in two periods.
 */
function computeTrends(cells, topicCount, periodCount) {
  const datedCells = cells.filter(({ period, rowCount }) => period >= 0 && rowCount > 0);
  const strata = [...Map.groupBy(datedCells, ({ stratum }) => stratum).values()];
  const splitPeriod = selectSplitPeriod(strata, periodCount);
  if (!splitPeriod) return null;

  const tables = strata.map((stratumCells) => tabulateHalves(stratumCells, splitPeriod));
  const overall = tabulateHalves(datedCells, splitPeriod);
  const zScore = computeCriticalValue(TREND_ERROR_RATE / overall.topicCounts.size);
  const overallChanges = estimateChanges([overall], topicCount, zScore);
  const topics = estimateChanges(tables, topicCount, zScore).map(({ change, low, high }, topic) => {
    const [earlierShare, laterShare] = overall.totals.map((total, half) => (
      (overall.topicCounts.get(topic)?.[half] ?? 0) / total
    ));
    let trend = overallChanges[topic].low > 0 || overallChanges[topic].high < 0 ? "group mix" : "no clear change";
    if (low > 0) trend = "rising";
    if (high < 0) trend = "falling";
    return { earlierShare, laterShare, change, low, high, trend };
  });
  const selectTopics = (trend) => [...topics.keys()].filter((topic) => topics[topic].trend === trend);
  const countRows = (selected) => selected.reduce((total, { totals }) => total + totals[0] + totals[1], 0);
  return {
    splitPeriod,
    datedRowCount: countRows(tables),
    comparedRowCount: countRows(tables.filter(({ totals }) => totals.every(Boolean))),
    topics,
    rising: selectTopics("rising").sort((a, b) => topics[b].low - topics[a].low),
    falling: selectTopics("falling").sort((a, b) => topics[a].high - topics[b].high),
  };
}

/**
 * State what `computeTrends` compared.
 * @param {Trends} trends
 * @param {string} splitLabel - The label of the period `trends.splitPeriod`.
 * @param {string[]} stratumColumns - The names of the columns that form the strata.
 * @param {string[]} ignoredColumns - The names of the group columns that the date determines.
 * @returns {string}
 */
function describeComparison({ datedRowCount, comparedRowCount }, splitLabel, stratumColumns, ignoredColumns = []) {
  let text = `Rows from ${splitLabel} on are compared with earlier rows`;
  text += stratumColumns.length ? ` that have the same ${stratumColumns.join(" and ")}.` : ".";
  if (comparedRowCount < datedRowCount) {
    const [omitted, total] = [datedRowCount - comparedRowCount, datedRowCount].map((n) => n.toLocaleString("en"));
    text += ` Omitted for lack of such a counterpart: ${omitted} of ${total} rows.`;
  }
  if (ignoredColumns.length) {
    text += ` Not held constant, because the date determines it: ${ignoredColumns.join(", ")}.`;
  }
  return text;
}

/**
 * Compute the points of a chart of one topic's share. Consecutive periods are pooled until they have 30 rows.
 * @param {number[]} counts - The topic's rows in each period.
 * @param {number[]} totals - All rows in each period.
 * @returns {{period: number, firstPeriod: number, lastPeriod: number, count: number, total: number, share: number,
 *   low: number, high: number}[]} One point per pool, and none below 30 rows in all. `period`, at which to plot it, is
 *   the pool's period with the most rows. `low` and `high` bound the 95% Wilson interval of `share`.
 */
function computeShareSeries(counts, totals) {
  const pools = [];
  let pending = [];
  const sumOver = (values, pool) => pool.reduce((total, period) => total + values[period], 0);
  totals.forEach((total, period) => {
    if (total) pending.push(period);
    if (sumOver(totals, pending) < MIN_POOLED_ROW_COUNT) return;
    pools.push(pending);
    pending = [];
  });
  pools.at(-1)?.push(...pending);

  const zSquared = computeCriticalValue(TREND_ERROR_RATE) ** 2;
  return pools.map((pool) => {
    const [count, total] = [sumOver(counts, pool), sumOver(totals, pool)];
    const center = (count + zSquared / 2) / (total + zSquared);
    const margin = Math.sqrt(zSquared * ((count * (total - count)) / total + zSquared / 4)) / (total + zSquared);
    return {
      period: pool.reduce((largest, period) => (totals[period] > totals[largest] ? period : largest)),
      firstPeriod: pool[0],
      lastPeriod: pool.at(-1),
      count,
      total,
      share: count / total,
      low: Math.max(0, center - margin),
      high: Math.min(1, center + margin),
    };
  });
}

/** Return the first later period of the split with the largest total Mantel-Haenszel weight, or 0 if none has any. */
function selectSplitPeriod(strata, periodCount) {
  const weights = new Float64Array(periodCount);
  for (const cells of strata) {
    const totals = new Float64Array(periodCount);
    for (const { period, rowCount } of cells) totals[period] += rowCount;
    const total = totals.reduce((a, b) => a + b);
    let earlier = 0;
    totals.forEach((rowCount, period) => {
      weights[period] += (earlier * (total - earlier)) / total;
      earlier += rowCount;
    });
  }
  // Of splits that tie up to rounding error, the last one starts at a period that has rows.
  const threshold = Math.max(0, ...weights) * (1 - 1e-9);
  return threshold && weights.findLastIndex((weight) => weight >= threshold);
}

/** Count the [earlier, later] rows of `cells`, in all and for each topic that has any. */
function tabulateHalves(cells, splitPeriod) {
  const table = { totals: [0, 0], topicCounts: new Map() };
  for (const { topics, period, rowCount } of cells) {
    const half = Number(period >= splitPeriod);
    table.totals[half] += rowCount;
    for (const topic of topics) {
      if (!table.topicCounts.has(topic)) table.topicCounts.set(topic, [0, 0]);
      table.topicCounts.get(topic)[half] += rowCount;
    }
  }
  return table;
}

/** Return each topic's Mantel-Haenszel difference of shares, and its interval, from one table per stratum. */
function estimateChanges(tables, topicCount, zScore) {
  const sums = Array.from({ length: topicCount }, () => ({ excess: 0, nullVariance: 0, sampleVariance: 0 }));
  let totalWeight = 0;
  for (const { totals: [earlierTotal, laterTotal], topicCounts } of tables) {
    if (!earlierTotal || !laterTotal) continue;
    const total = earlierTotal + laterTotal;
    const weight = (earlierTotal * laterTotal) / total;
    totalWeight += weight;
    for (const [topic, [earlierCount, laterCount]] of topicCounts) {
      const [earlier, later] = [earlierCount / earlierTotal, laterCount / laterTotal];
      const pooled = (earlierCount + laterCount) / total;
      sums[topic].excess += weight * (later - earlier);
      sums[topic].nullVariance += (weight * pooled * (1 - pooled) * total) / (total - 1);
      sums[topic].sampleVariance += weight ** 2
        * ((earlier * (1 - earlier)) / earlierTotal + (later * (1 - later)) / laterTotal);
    }
  }
  return sums.map(({ excess, nullVariance, sampleVariance }) => {
    const margin = zScore * Math.sqrt(Math.max(nullVariance, sampleVariance)) + 0.5; // with continuity correction
    return {
      change: excess / totalWeight,
      low: Math.max(-1, (excess - margin) / totalWeight),
      high: Math.min(1, (excess + margin) / totalWeight),
    };
  });
}

/** Return the z for which a standard normal variable lies outside [-z, z] with probability `errorRate`. */
function computeCriticalValue(errorRate) {
  let [low, high] = [0, 8];
  while (high - low > 1e-12) {
    const z = (low + high) / 2;
    let series = 0; // P(|Z| < z) = 2 pdf(z) (z + z^3 / 3 + z^5 / (3 * 5) + ...)
    for (let term = z, divisor = 3; term > 1e-17; term *= (z * z) / divisor, divisor += 2) series += term;
    if (Math.sqrt(2 / Math.PI) * Math.exp((-z * z) / 2) * series < 1 - errorRate) low = z;
    else high = z;
  }
  return low;
}
