// Element builders and formatters. User text is never inserted as HTML. html.py concatenates all scripts into one.

const FONT_FAMILY = "system-ui, sans-serif";
const TEXT_COLOR = "#1c2430";
const MUTED_COLOR = "#566173";
const COUNT_FORMAT = new Intl.NumberFormat("en");
const measuringContext = document.createElement("canvas").getContext("2d");

/** Return the element with this ID. */
function getElement(id) {
  return document.getElementById(id);
}

/**
 * Set the attributes of an element, append its children, and return it.
 * @param {Element} element
 * @param {Object} attributes - A name that starts with "on" sets an event handler.
 * @param {Array<Node|string|null|false>} children - Strings become text nodes. Falsy values are skipped.
 */
function initializeElement(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element[name] = value;
    else element.setAttribute(name, value);
  }
  children.forEach((child) => child && element.append(child));
  return element;
}

/** Create an HTML element. The arguments after `tag` are those of `initializeElement`. */
function createElement(tag, attributes, ...children) {
  return initializeElement(document.createElement(tag), attributes, children);
}

/** Create an SVG element. The arguments after `tag` are those of `initializeElement`. */
function createSvgElement(tag, attributes, ...children) {
  return initializeElement(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

/** Create the root of a chart. It has no CSS, so that it looks the same in a downloaded image. */
function createSvg(width, height, children) {
  const attributes = { width, height, "font-family": FONT_FAMILY, "font-size": 12, fill: MUTED_COLOR };
  return createSvgElement("svg", attributes, ...children);
}

/** Return the head and the body of a table. Each row is an array of cell contents, of which the first is its header. */
function createTableSections(header, rows) {
  const createRow = ([first, ...others]) => createElement("tr", {},
    createElement("th", { scope: "row" }, ...[first].flat()),
    ...others.map((cell) => (cell instanceof HTMLTableCellElement ? cell : createElement("td", {}, ...[cell].flat()))));
  const headerCells = header.map((cell) => createElement("th", { scope: "col" }, ...[cell].flat()));
  return [
    createElement("thead", {}, createElement("tr", {}, ...headerCells)),
    createElement("tbody", {}, ...rows.map(createRow)),
  ];
}

/** Create the secondary line of a table cell. */
function createDetail(text) {
  return createElement("small", {}, text);
}

/** Create a legend entry's color sample. */
function createSwatch(color) {
  return createElement("span", { class: "swatch", style: `background: ${color}` });
}

/** Return the width in pixels of `text` in a font such as "600 12px". */
function measureText(text, font = "12px") {
  measuringContext.font = `${font} ${FONT_FAMILY}`;
  return measuringContext.measureText(text).width;
}

/** Wrap `text` into lines of at most `width` pixels, at word boundaries in any script. */
function wrapText(text, width, font) {
  const lines = [""];
  for (const { segment, isWordLike } of new Intl.Segmenter("en", { granularity: "word" }).segment(text)) {
    if (isWordLike && lines.at(-1) && measureText(lines.at(-1) + segment, font) > width) lines.push(segment);
    else lines[lines.length - 1] += segment;
  }
  return lines.map((line) => line.trim());
}

/** Format a count with thousands separators. */
function formatCount(count) {
  return COUNT_FORMAT.format(count);
}

/** Format a count followed by a regular noun, such as "1 row" or "2 rows". */
function formatQuantity(count, noun) {
  return `${formatCount(count)} ${noun}${count === 1 ? "" : "s"}`;
}

/** Format a fraction as a percentage, or NaN as a dash. */
function formatPercent(fraction) {
  return Number.isNaN(fraction) ? "–" : `${(100 * fraction).toFixed(1)}%`;
}

/** Format a difference of fractions as signed percentage points. */
function formatPoints(difference) {
  return `${difference < 0 ? "−" : "+"}${(100 * Math.abs(difference)).toFixed(1)}`;
}

/** Format a `topicvae` command for a POSIX shell. */
function formatCommand(...commandArguments) {
  const quote = (text) => (/^[\w./@:=-]+$/.test(text) ? text : `'${text.replaceAll("'", "'\\''")}'`);
  return ["topicvae", ...commandArguments.map(quote)].join(" ");
}

/** Return the sum of an array of numbers. */
function sum(numbers) {
  return numbers.reduce((total, number) => total + number, 0);
}

/** Return `value`, limited to the interval from `low` to `high`. */
function clamp(value, low, high) {
  return Math.min(high, Math.max(low, value));
}

/** Return the item with the lowest `getCost(item)`, or undefined if there are none. */
function findMinimum(items, getCost) {
  return items.reduce((best, item) => (getCost(item) < getCost(best) ? item : best), items[0]);
}
