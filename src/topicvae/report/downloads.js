// Downloads of tables as CSV and of charts as PNG.

// Equivalent to `_ESCAPED_CELL_PATTERN` in io/writers.py, in which \s and \d have their Python meanings.
const SPACE_CLASS = "[\\p{White_Space}\\x1c-\\x1f]";
const SIGNED_NUMBER = "[+\\-](?:[.,]?\\p{Nd}[\\p{Nd}.,]*(?:[eE][+\\-]?\\p{Nd}+)?%?)?";
const ESCAPED_CELL_PATTERN = new RegExp(`^'*${SPACE_CLASS}*(?!${SIGNED_NUMBER}${SPACE_CLASS}*$)[=+\\-@＝＋－＠]`, "u");
const IMAGE_WIDTH = 1000; // of the chart in an image, in CSS pixels
const IMAGE_MARGIN = 28;
const IMAGE_SCALE = 2;

/** Prefix an apostrophe to a cell that a spreadsheet could evaluate, or that already looks escaped. */
function escapeCsvCell(cell) {
  return ESCAPED_CELL_PATTERN.test(cell) ? `'${cell}` : cell;
}

/** Format one value. Strings are always quoted, so that a semicolon in one cannot start a cell in any locale. */
function formatCsvCell(value) {
  if (typeof value === "number") return Number.isFinite(value) ? String(Number(value.toFixed(6))) : "";
  return value ? `"${escapeCsvCell(value).replaceAll('"', '""')}"` : "";
}

/** Save a blob in the user's download directory. */
function downloadBlob(fileName, blob) {
  const href = URL.createObjectURL(blob);
  createElement("a", { href, download: fileName }).click();
  URL.revokeObjectURL(href);
}

/** Download a table of strings, numbers and missing values. The byte order mark makes Excel decode it as UTF-8. */
function downloadCsv(fileName, header, rows) {
  const lines = [header, ...rows].map((row) => `${row.map(formatCsvCell).join(",")}\r\n`);
  downloadBlob(fileName, new Blob(["\ufeff", lines.join("")], { type: "text/csv" }));
}

/** Return SVG text elements for `text` wrapped below `top`, and the y coordinate after them. */
function layOutParagraph(text, top, size, weight, fill) {
  const lines = wrapText(text, IMAGE_WIDTH, `${weight} ${size}px`);
  const elements = lines.map((line, index) => createSvgElement(
    "text", { y: top + size * (1 + 1.4 * index), "font-size": size, "font-weight": weight, fill }, line,
  ));
  return [elements, top + 1.4 * size * lines.length + 8];
}

/** Return SVG elements for legend entries in rows below `top`, and the y coordinate after them. */
function layOutLegend(entries, top) {
  let [x, y] = [0, top + 18];
  const elements = entries.flatMap(({ label, color }) => {
    const width = measureText(label, "14px") + 40;
    if (x > 0 && x + width > IMAGE_WIDTH) [x, y] = [0, y + 22];
    x += width;
    return [
      createSvgElement("circle", { cx: x - width + 6, cy: y - 5, r: 6, fill: color }),
      createSvgElement("text", { x: x - width + 18, y, "font-size": 14, fill: TEXT_COLOR }, label),
    ];
  });
  return [elements, y];
}

/**
 * Download a chart as an image that needs no context: it has a title, a note with the filters, and a legend.
 * @param {string} fileName
 * @param {SVGElement} chart - `IMAGE_WIDTH` pixels wide.
 * @param {{title: string, note: string, legend: {label: string, color: string}[]}} captions
 */
async function downloadImage(fileName, chart, { title, note, legend }) {
  const source = [document.title, ...describeFilters()].join(" · ");
  const [titleElements, noteTop] = layOutParagraph(title, 0, 22, 600, TEXT_COLOR);
  const [noteElements, chartTop] = layOutParagraph(`${source}. ${note}`, noteTop, 13, 400, MUTED_COLOR);
  const [legendElements, bottom] = layOutLegend(legend, chartTop + chart.height.baseVal.value);
  chart.setAttribute("y", chartTop);
  const content = createSvgElement("g", { transform: `translate(${IMAGE_MARGIN} ${IMAGE_MARGIN})` },
    ...titleElements, ...noteElements, chart, ...legendElements);
  const [width, height] = [IMAGE_WIDTH, Math.ceil(bottom)].map((size) => size + 2 * IMAGE_MARGIN);
  const svg = createSvg(width, height, [createSvgElement("rect", { width, height, fill: "white" }), content]);

  // XML has no representation of control characters.
  const markup = new XMLSerializer().serializeToString(svg).replace(/[\p{Cc}\p{Cs}\ufffe\uffff]/gu, " ");
  const image = createElement("img", { src: `data:image/svg+xml,${encodeURIComponent(markup)}` });
  await image.decode();
  const canvas = new OffscreenCanvas(IMAGE_SCALE * width, IMAGE_SCALE * height);
  canvas.getContext("2d").drawImage(image, 0, 0, canvas.width, canvas.height);
  downloadBlob(fileName, await canvas.convertToBlob());
}
