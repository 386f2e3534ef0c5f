// The chart of shares over time, the table of its values at a cursor, and their downloads.

const MAX_TREND_CHILDREN = 5;
const TREND_HEIGHT = 280; // in pixels, as are the next two
const TREND_IMAGE_HEIGHT = 420;
const TREND_MARGIN = { top: 10, right: 12, bottom: 26, left: 44 };
const TICK_STEPS = [0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2];
const MAX_TICK_COUNT = 6;

/** The index of the point whose values are displayed. It is clamped when the chart is rendered. */
let trendCursor = Infinity;

/** Return the series of the selected topic, and of its children that change most or else are largest. */
function computeTrendSeries() {
  const getChange = (node) => (hasClearChange(node) ? Math.abs(node.trend.change) : 0);
  const children = view.node.children.toSorted((a, b) => getChange(b) - getChange(a)).slice(0, MAX_TREND_CHILDREN);
  return getComparedNodes(children).map((node) => ({
    node,
    label: node.name,
    color: node === view.node ? TEXT_COLOR : getChildColor(node),
    points: computeShareSeries(node.facetCounts[PERIOD_FACET], root.facetCounts[PERIOD_FACET]),
  }));
}

/** Return the color of a child of the selected node. The children of a topic need colors other than its own. */
function getChildColor(node) {
  return view.node === root ? node.color : COLORS[view.node.children.indexOf(node) % COLORS.length];
}

/** Return the x coordinate of each of `points` in a chart of this width. */
function computePointPositions(points, width) {
  const times = points.map(({ period }) => Date.parse(data.periodStarts[period]));
  const plotWidth = width - TREND_MARGIN.left - TREND_MARGIN.right;
  return times.map((time) => TREND_MARGIN.left + (plotWidth * (time - times[0])) / (times.at(-1) - times[0]));
}

/** Create as many period labels as fit below the chart without overlapping. */
function createPeriodLabels(points, positions, width, height) {
  let minimumX = -Infinity;
  return points.flatMap(({ period }, index) => {
    const [label, x] = [periods.labels[period], positions[index]];
    const labelWidth = measureText(label);
    if (x < minimumX || x + labelWidth / 2 > width) return [];
    minimumX = x + labelWidth + 24;
    return createSvgElement("text", { x, y: height - 6, "text-anchor": "middle" }, label);
  });
}

/** Create a line with an uncertainty band for each series, and a cursor at the point `cursor` if it is defined. */
function createTrendChart(series, width, height, cursor) {
  const { top, right, bottom, left } = TREND_MARGIN;
  const maxShare = Math.max(...series.flatMap(({ points }) => points.map(({ high }) => high)));
  const step = TICK_STEPS.find((candidate) => maxShare / candidate <= MAX_TICK_COUNT);
  const stepCount = Math.ceil(maxShare / step - 1e-9);
  const getY = (share) => height - bottom - ((height - top - bottom) * share) / (step * stepCount);
  const positions = computePointPositions(series[0].points, width);
  const listVertices = (points, field) => points.map((point, index) => `${positions[index]},${getY(point[field])}`);

  const grid = Array.from({ length: stepCount + 1 }, (_, tick) => [
    createSvgElement("path", { d: `M${left} ${getY(tick * step)}H${width - right}`, stroke: tick ? "#e7eaf0" : NEUTRAL_COLOR }),
    createSvgElement("text", { x: left - 6, y: getY(tick * step) + 4, "text-anchor": "end" },
      `${Number((100 * tick * step).toFixed(1))}%`),
  ]);
  const bands = series.map(({ points, color }) => createSvgElement("polygon", {
    points: [...listVertices(points, "low"), ...listVertices(points, "high").reverse()].join(" "), fill: color, opacity: 0.1,
  }));
  const lines = series.map(({ points, color }) => createSvgElement("polyline", {
    points: listVertices(points, "share").join(" "), fill: "none", stroke: color, "stroke-width": 2, "stroke-linejoin": "round",
  }));
  const cursorElements = cursor === undefined ? [] : [
    createSvgElement("path", { d: `M${positions[cursor]} ${top}V${height - bottom}`, stroke: NEUTRAL_COLOR }),
    ...series.map(({ points, color }) => createSvgElement(
      "circle", { cx: positions[cursor], cy: getY(points[cursor].share), r: 4, fill: color, stroke: "white" },
    )),
  ];
  const labels = createPeriodLabels(series[0].points, positions, width, height);
  return createSvg(width, height, [...grid.flat(), ...labels, ...bands, ...lines, ...cursorElements]);
}

/** State what the chart shows, and which rows it pools or omits. */
function describeTrendChart([{ points }]) {
  const undatedRowCount = root.rowCount - sum(root.facetCounts[PERIOD_FACET]);
  const sentences = [
    `Share of each ${periods.name}'s rows, with a 95% interval.`,
    view.node.children.length > MAX_TREND_CHILDREN && `The ${MAX_TREND_CHILDREN} topics that change most, or are largest.`,
    points.some(({ firstPeriod, lastPeriod }) => firstPeriod < lastPeriod)
      && `A ${periods.name} with fewer than ${MIN_POOLED_ROW_COUNT} rows is pooled with its neighbors.`,
    undatedRowCount && `Rows with no date: ${formatCount(undatedRowCount)}.`,
  ];
  return sentences.filter(Boolean).join(" ");
}

/** Render the values at the cursor, as a table that is also the chart's legend and as the slider's value. */
function renderTrendValues(series) {
  const point = series[0].points[trendCursor];
  const rows = series.map(({ label, color, points: { [trendCursor]: { share, count, low, high } } }) => (
    [[createSwatch(color), label], formatCount(count), formatPercent(share), `${formatPercent(low)}–${formatPercent(high)}`]
  ));
  const title = `${formatPeriodRange(point)}: ${formatQuantity(point.total, "row")}`;
  getElement("trend-values").replaceChildren(...createTableSections([title, "Rows", "Share", "Interval"], rows));
  initializeElement(getElement("trend"), {
    "aria-valuemax": series[0].points.length - 1,
    "aria-valuenow": trendCursor,
    "aria-valuetext": [title, ...rows.map(([[, label], , share]) => `${label}: ${share}`)].join(". "),
  }, []);
}

/** Render the section, which is hidden unless there are two points to connect. */
function renderTrend() {
  const series = view.node === outliers ? [] : computeTrendSeries();
  const pointCount = series[0]?.points.length ?? 0;
  getElement("time").hidden = pointCount < 2;
  if (pointCount < 2) return;
  const element = getElement("trend");
  const drawCursor = (index) => {
    trendCursor = clamp(index, 0, pointCount - 1);
    element.replaceChildren(createTrendChart(series, element.clientWidth, TREND_HEIGHT, trendCursor));
    renderTrendValues(series);
  };
  element.onpointerdown = element.onpointermove = ({ offsetX }) => {
    const positions = computePointPositions(series[0].points, element.clientWidth);
    drawCursor(findMinimum([...positions.keys()], (index) => Math.abs(positions[index] - offsetX)));
  };
  element.onkeydown = (event) => {
    const step = { ArrowLeft: -1, ArrowRight: 1, Home: -Infinity, End: Infinity }[event.key];
    if (!step || event.altKey || event.metaKey) return;
    event.preventDefault();
    drawCursor(trendCursor + step);
  };
  getElement("time-note").textContent = `${describeTrendChart(series)} Select a point, or use the arrow keys, for its values.`;
  drawCursor(trendCursor);
}

/** Download every point of the chart. */
function downloadTrend() {
  const header = ["id", "name", "period", "rows", "period_rows", "share", "low", "high"];
  const rows = computeTrendSeries().flatMap(({ node, points }) => points.map((point) => (
    [node.key, node.name, formatPeriodRange(point), point.count, point.total, point.share, point.low, point.high]
  )));
  downloadCsv("over-time.csv", header, rows);
}

/** Download the chart at a size that does not depend on the viewport. */
function downloadTrendImage() {
  const series = computeTrendSeries();
  const captions = { title: `${view.node.name}, over time`, note: describeTrendChart(series), legend: series };
  downloadImage("over-time.png", createTrendChart(series, IMAGE_WIDTH, TREND_IMAGE_HEIGHT), captions);
}
