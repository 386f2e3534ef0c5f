// Zooming, panning and point selection on the map, by mouse, touch and keyboard.

const ZOOM_STEP = 1.6;
const PAN_STEP = 60; // in pixels, as are the next two
const MAX_TAP_MOVEMENT = 6;
const MAX_TAP_DISTANCE = 24;

/** The last [x, y] of each pressed pointer, by ID. */
const pointerPositions = new Map();
/** The distance in pixels that the pointers have moved since the first one was pressed. */
let gestureDistance = 0;

/** Multiply the zoom by `factor`, and move the point at the pixel `from` to the pixel `to`. Both default to the center. */
function transformCamera(factor, from = getMapCenter(), to = from) {
  const zoom = clamp(camera.zoom * factor, 1, MAX_ZOOM);
  const center = getMapSize().map((length, axis) => camera.center[axis]
    + ((from[axis] - length / 2) / camera.zoom - (to[axis] - length / 2) / zoom) / (length - 2 * MAP_PADDING));
  setCamera(center, zoom);
  drawMap();
}

/** Return the pixel at the center of the map. */
function getMapCenter() {
  return getMapSize().map((length) => length / 2);
}

/** Inspect the colored point nearest to a pixel if it is within `maxDistance`, and otherwise none. */
function inspectPixel([x, y], maxDistance) {
  const project = createProjection(getMapSize());
  const record = findNearestRecord(listActiveRecords(), [x, y], project);
  const [pointX, pointY] = record ? project(record.point) : [];
  inspectRecord(Math.hypot(pointX - x, pointY - y) <= maxDistance ? record : null);
  if (inspectedRecord) getElement("map-text").scrollIntoView({ block: "nearest" });
}

/** Return the midpoint of the first two pressed pointers, and their distance, which is 0 for a single pointer. */
function measurePointers() {
  const [first, second = first] = pointerPositions.values();
  const midpoint = first.map((value, axis) => (value + second[axis]) / 2);
  return [midpoint, Math.hypot(first[0] - second[0], first[1] - second[1])];
}

/** Start a tap, a drag or a pinch. */
function handleMapPointerDown({ pointerId, offsetX, offsetY, button, currentTarget }) {
  if (button !== 0) return;
  gestureDistance = pointerPositions.size ? Infinity : 0;
  pointerPositions.set(pointerId, [offsetX, offsetY]);
  currentTarget.setPointerCapture(pointerId);
}

/** Pan with one pointer, and pan and zoom with two. */
function handleMapPointerMove({ pointerId, offsetX, offsetY }) {
  if (!pointerPositions.has(pointerId)) return;
  const [from, oldSpan] = measurePointers();
  pointerPositions.set(pointerId, [offsetX, offsetY]);
  const [to, span] = measurePointers();
  gestureDistance += Math.hypot(to[0] - from[0], to[1] - from[1]);
  transformCamera(oldSpan ? span / oldSpan : 1, from, to);
}

/** End a gesture, and inspect a point if it was a tap. */
function handleMapPointerEnd({ type, pointerId, offsetX, offsetY }) {
  const isTap = pointerPositions.delete(pointerId) && type === "pointerup" && gestureDistance <= MAX_TAP_MOVEMENT;
  if (isTap) inspectPixel([offsetX, offsetY], MAX_TAP_DISTANCE);
}

/** Zoom if Ctrl is pressed, as in a touchpad's pinch, or if the map has the focus. Otherwise the page scrolls. */
function handleMapWheel(event) {
  if (!event.ctrlKey && !event.metaKey && document.activeElement !== event.currentTarget) return;
  event.preventDefault();
  transformCamera(ZOOM_STEP ** clamp(-event.deltaY / 50, -1, 1), [event.offsetX, event.offsetY]);
}

/** Pan with the arrow keys, zoom with plus and minus, and inspect the central point with Enter. */
function handleMapKeyDown(event) {
  if (event.ctrlKey || event.metaKey || event.altKey) return;
  const [x, y] = getMapCenter();
  const direction = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] }[event.key];
  const factor = { "+": ZOOM_STEP, "=": ZOOM_STEP, "-": 1 / ZOOM_STEP }[event.key];
  if (direction) transformCamera(1, [x + PAN_STEP * direction[0], y + PAN_STEP * direction[1]], [x, y]);
  else if (factor) transformCamera(factor);
  else if (event.key === "Enter") inspectPixel([x, y], Infinity);
  else return;
  event.preventDefault();
}

/** Attach the event handlers of the map and its buttons. */
function initializeMap() {
  initializeElement(getElement("map"), {
    onpointerdown: handleMapPointerDown,
    onpointermove: handleMapPointerMove,
    onpointerup: handleMapPointerEnd,
    onpointercancel: handleMapPointerEnd,
    onwheel: handleMapWheel,
    onkeydown: handleMapKeyDown,
  }, []);
  getElement("zoom-in").onclick = () => transformCamera(ZOOM_STEP);
  getElement("zoom-out").onclick = () => transformCamera(1 / ZOOM_STEP);
  getElement("zoom-reset").onclick = () => transformCamera(0);
}
