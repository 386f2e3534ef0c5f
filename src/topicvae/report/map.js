// The map of a sample of the texts: its points, its labels and its downloads. map_controls.js handles its input.

const MAP_PADDING = 20; // in pixels, as are the next three
const MAP_IMAGE_HEIGHT = 640;
const LABEL_WIDTH = 120;
const LABEL_LINE_HEIGHT = 14;
const LABEL_FONT = "600 11px";
const MAP_AREA_PER_LABEL = 15_000; // in square pixels
const MIN_COVERED_POINT_COUNT = 20; // a label would hide fewer points, so it goes above them
const MAX_FITTED_ZOOM = 4;
const MAX_ZOOM = 40;
const DIMMED_COLOR = "#dfe3ea";
const SHADES = ["white 0%", "white 30%", "black 22%", "white 15%", "black 10%"]; // they tell sibling topics apart

/** The point in [0, 1]² at the center of the map, and the magnification. */
let camera = { center: [0.5, 0.5], zoom: 1 };
/** The record whose text is displayed below the map. */
let inspectedRecord = null;
/**
 * The points that pass the filters, grouped by finest topic. A series is active if its points are under the selected
 * node and match the query. The inactive ones come first.
 * @type {{node: TopicNode, isActive: boolean, color: string, records: TextRecord[], anchor: number[]}[]}
 */
let mapSeries = [];

/** Return a quantile of the points of `pointRecords` along each axis. */
function computePointQuantile(pointRecords, fraction) {
  return [0, 1].map((axis) => {
    const values = Float64Array.from(pointRecords, ({ point }) => point[axis]).sort();
    return values[Math.round(fraction * (values.length - 1))];
  });
}

/** Return the record whose point is nearest to `target` after `transform`. */
function findNearestRecord(pointRecords, [x, y], transform = (point) => point) {
  return findMinimum(pointRecords, ({ point }) => {
    const [pointX, pointY] = transform(point);
    return Math.hypot(pointX - x, pointY - y);
  });
}

/** Return the color of the points of a finest topic under the selected node. */
function getPointColor(node) {
  const child = getPathFromRoot(node).find(({ parent }) => parent === view.node);
  if (!child || child === node) return child ? getChildColor(child) : node.color;
  return `color-mix(in oklab, ${getChildColor(child)}, ${SHADES[node.topic % SHADES.length]})`;
}

/** Recompute `mapSeries` for the current view. */
function updateMapSeries() {
  const isMatch = createMatcher(view.query);
  const pointRecords = records.filter((record) => record.point && passesFilters(record));
  const byActivity = Map.groupBy(pointRecords, (record) => isUnderNode(record, view.node) && isMatch(record.searchText));
  mapSeries = [false, true].flatMap((isActive) => {
    const byNode = Map.groupBy(byActivity.get(isActive) ?? [], ({ leaf }) => leafPaths.get(leaf).at(-1));
    return [...byNode].map(([node, nodeRecords]) => ({
      node,
      isActive,
      color: isActive ? getPointColor(node) : DIMMED_COLOR,
      records: nodeRecords,
      anchor: findNearestRecord(nodeRecords, computePointQuantile(nodeRecords, 0.5)).point,
    }));
  });
}

/** Return the records of the active series. */
function listActiveRecords() {
  return mapSeries.filter(({ isActive }) => isActive).flatMap((series) => series.records);
}

/** Point the camera at most of the selected topic's points, or at the whole map if no topic is selected. */
function fitCamera() {
  const pointRecords = records.filter((record) => record.point && isUnderNode(record, view.node));
  camera = { center: [0.5, 0.5], zoom: 1 };
  if (view.node === root || !pointRecords.length) return;
  const [low, high] = [0.05, 0.95].map((fraction) => computePointQuantile(pointRecords, fraction));
  const extent = Math.max(high[0] - low[0], high[1] - low[1]);
  setCamera(low.map((value, axis) => (value + high[axis]) / 2), Math.min(MAX_FITTED_ZOOM, 0.6 / extent));
}

/** Set the camera, limited so that it shows nothing outside the map. */
function setCamera(center, requestedZoom) {
  const zoom = clamp(requestedZoom, 1, MAX_ZOOM);
  camera = { center: center.map((value) => clamp(value, 0.5 / zoom, 1 - 0.5 / zoom)), zoom };
}

/** Return the function from a point to its pixel in a map of this [width, height]. */
function createProjection(size) {
  const { center, zoom } = camera;
  return (point) => size.map((length, axis) => length / 2 + (point[axis] - center[axis]) * zoom * (length - 2 * MAP_PADDING));
}

/** Return the lines of a label: at most two, with an ellipsis if the name is longer. */
function wrapLabel(name) {
  const lines = wrapText(name, LABEL_WIDTH, LABEL_FONT);
  return lines.length > 2 ? [lines[0], `${lines[1]}…`] : lines;
}

/** Greedily select labels that do not overlap: those of active series first, and of larger ones first. */
function selectLabels([width, height], project) {
  const candidates = mapSeries.toSorted((a, b) => b.isActive - a.isActive || b.records.length - a.records.length);
  const labels = [];
  for (const { node, isActive, anchor, records: { length } } of candidates) {
    const [anchorX, anchorY] = project(anchor);
    if (anchorX < 0 || anchorX > width || anchorY < 0 || anchorY > height) continue;
    const lines = wrapLabel(node.name);
    const halfWidth = Math.max(...lines.map((line) => measureText(line, LABEL_FONT))) / 2 + 5;
    const halfHeight = (lines.length * LABEL_LINE_HEIGHT) / 2 + 4;
    const x = clamp(anchorX, halfWidth, width - halfWidth);
    const y = clamp(anchorY - (length < MIN_COVERED_POINT_COUNT ? halfHeight + 3 : 0), halfHeight, height - halfHeight);
    const overlaps = (other) => other.node === node || (
      Math.abs(other.x - x) < other.halfWidth + halfWidth && Math.abs(other.y - y) < other.halfHeight + halfHeight
    );
    if (!labels.some(overlaps)) labels.push({ node, x, y, halfWidth, halfHeight, lines, isActive });
    if (labels.length >= Math.max(12, (width * height) / MAP_AREA_PER_LABEL)) break;
  }
  return labels;
}

/** Create a label with a white outline. */
function createLabel({ x, y, lines, isActive }) {
  const attributes = {
    style: `font: ${LABEL_FONT} ${FONT_FAMILY}; paint-order: stroke; stroke: white; stroke-width: 3.5; stroke-linejoin: round`,
    fill: isActive ? TEXT_COLOR : "#778294",
    "text-anchor": "middle",
  };
  return createSvgElement("text", attributes, ...lines.map((line, index) => (
    createSvgElement("tspan", { x, y: y + 4 + (index - (lines.length - 1) / 2) * LABEL_LINE_HEIGHT }, `${line} `)
  )));
}

/** Create the map at a [width, height]. Each series is one path of zero-length segments, which is fast to redraw. */
function createMap(size) {
  const project = createProjection(size);
  const activeCount = listActiveRecords().length || 1;
  const diameter = clamp(0.4 * Math.sqrt((size[0] * size[1] * camera.zoom) / activeCount), 2.5, 7);
  const paths = mapSeries.map(({ isActive, color, records: pointRecords }) => createSvgElement("path", {
    class: isActive ? "active" : "dimmed",
    d: pointRecords.map(({ point }) => `M${project(point).map((value) => value.toFixed(1))}h0`).join(""),
    style: `stroke: ${color}; stroke-width: ${isActive ? diameter : 0.7 * diameter}`,
    "stroke-linecap": "round",
    "stroke-opacity": 0.8,
  }));
  const [cx, cy] = inspectedRecord ? project(inspectedRecord.point) : [];
  const marker = inspectedRecord
    && createSvgElement("circle", { cx, cy, r: 7, fill: "none", stroke: TEXT_COLOR, "stroke-width": 2 });
  return createSvg(...size, [...paths, ...selectLabels(size, project).map(createLabel), marker]);
}

/** Return the [width, height] of the map's element. */
function getMapSize() {
  return [getElement("map").clientWidth, getElement("map").clientHeight];
}

/** Draw the map with the current camera. */
function drawMap() {
  getElement("map").replaceChildren(createMap(getMapSize()));
  getElement("map").classList.toggle("zoomed", camera.zoom > 1);
}

/** Display the text of a record below the map and mark its point, or clear both if `record` is null. */
function inspectRecord(record) {
  inspectedRecord = record;
  getElement("map-text").replaceChildren(...(record ? [createRowItem(record)] : []));
  drawMap();
}

/** Return the note and the legend of the map. */
function describeMap() {
  const pointCount = sum(mapSeries.map((series) => series.records.length));
  let note = `Each point is a row, and similar texts are near each other. Sample: ${formatCount(pointCount)} of `
    + `${formatCount(root.rowCount)} rows that have a topic.`;
  if (view.query) note += ` In color: ${formatCount(listActiveRecords().length)} that match ${view.query}.`;
  const legend = view.node.children.filter(({ rowCount }) => rowCount).map((node) => ({ label: node.name, color: getChildColor(node) }));
  return { note, legend };
}

/** Render the section of the map. Outliers are not on it. */
function renderMap() {
  getElement("map-section").hidden = view.node === outliers;
  if (view.node === outliers) return;
  updateMapSeries();
  const { note, legend } = describeMap();
  getElement("map-note").textContent = textStatus || note;
  getElement("map-legend").replaceChildren(...legend.map(({ label, color }) => (
    createElement("li", {}, createSwatch(color), label)
  )));
  inspectRecord(listActiveRecords().includes(inspectedRecord) ? inspectedRecord : null);
}

/** Download the rows of the colored points, with their coordinates. */
function downloadMap() {
  const activeRecords = listActiveRecords();
  const [header, rows] = tabulateRecords(activeRecords);
  downloadCsv("map.csv", [...header, "x", "y"], rows.map((row, index) => [...row, ...activeRecords[index].point]));
}

/** Download the map with the current camera, at a size that does not depend on the viewport. */
function downloadMapImage() {
  const captions = { title: `${view.node.name}: map of the texts`, ...describeMap() };
  downloadImage("map.png", createMap([IMAGE_WIDTH, MAP_IMAGE_HEIGHT]), captions);
}
