// The embedded texts, and the literal search over them, which has the rules of exact_search.py.

/**
 * @typedef {Object} TextRecord
 * @property {number} rowNumber - Counted from 1.
 * @property {string} text
 * @property {string} searchText - `text` in NFKC, which is usually the same string.
 * @property {number} leaf - The finest topic before the edits, or `OUTLIER_LEAF`.
 * @property {number[]} valueIndices - One per facet.
 * @property {number[]} typicality - One per layer.
 * @property {?number[]} point - The [x, y] in [0, 1] of a row that is on the map.
 */

const UNSPACED_SCRIPTS = ["Han", "Hiragana", "Katakana", "Thai", "Lao", "Khmer", "Myanmar", "Tibetan"];
// A character that continues a word. A script without spaces has none, so its terms match as substrings.
const WORD_CHARACTER = `[[\\p{L}\\p{M}\\p{N}]--[${UNSPACED_SCRIPTS.map((name) => `\\p{scx=${name}}`).join("")}]]`;
const WORD_START_PATTERN = new RegExp(`^${WORD_CHARACTER}`, "v");
const WORD_END_PATTERN = new RegExp(`${WORD_CHARACTER}$`, "v");
// The equivalences that the flag `i` lacks.
const SPELLING_VARIANTS = new Map([["ss", "(?:ss|ß)"], ["i", "[iİ]"], ["'", "['’]"]]);

/** @type {TextRecord[]} Empty until `loadRecords` has finished. */
let records = [];
/** The message that replaces the texts until they are loaded, and then an empty string. */
let textStatus = "Loading the texts…";
/** The result of the last search, before the filters. */
let lastSearch = null;

/** Decompress the chunks that embedded_rows.py wrote into `records`, and free their elements. */
async function loadRecords() {
  const chunks = await Promise.all([...document.querySelectorAll(".chunk")].map((element) => {
    const stream = new Response(Uint8Array.fromBase64(element.textContent)).body;
    element.remove();
    return new Response(stream.pipeThrough(new DecompressionStream("gzip"))).json();
  }));
  records = chunks.flat().map(([rowNumber, text, cell, typicality, point]) => (
    { rowNumber, text, searchText: text.normalize("NFKC"), leaf: cell[0], valueIndices: cell.slice(1), typicality, point }
  ));
  lastSearch = null;
}

/** Return the source of one regular expression for each word and quoted phrase of `query`. */
function parseQuery(query) {
  const folded = query.normalize("NFKC").replaceAll("İ", "i").toLowerCase().replaceAll("ß", "ss").replaceAll("’", "'");
  const terms = [...folded.matchAll(/["“”„]([^"“”„]*)["“”„]?|([^\s"“”„]+)/g)]
    .map(([, phrase, word]) => (phrase ?? word).trim().replace(/\s+/g, " "));
  return terms.filter(Boolean).map((term) => {
    const literal = term.replace(/ss|./gu, (part) => SPELLING_VARIANTS.get(part) ?? RegExp.escape(part));
    // A lookbehind after the literal, instead of before it, lets the engine skip most positions.
    const start = WORD_START_PATTERN.test(term) ? `(?<!${WORD_CHARACTER}${literal})` : "";
    return literal + start + (WORD_END_PATTERN.test(term) ? `(?!${WORD_CHARACTER})` : "");
  });
}

/** Return a function that tests whether a text has all the words and phrases of `query`, in any letter case. */
function createMatcher(query) {
  const patterns = parseQuery(query).map((source) => new RegExp(source, "iv"));
  return (text) => patterns.every((pattern) => pattern.test(text));
}

/** Split `text` so that the parts at odd indices are the matches of the terms of `query`. */
function splitAtMatches(text, query) {
  const sources = parseQuery(query).sort((a, b) => b.length - a.length);
  return sources.length ? text.split(new RegExp(`(${sources.join("|")})`, "iv")) : [text];
}

/** Return the records of all topics and of the outliers that match the query and pass the filters. */
function findMatchingRecords() {
  if (lastSearch?.query !== view.query) {
    const isMatch = createMatcher(view.query);
    lastSearch = { query: view.query, records: records.filter(({ searchText }) => isMatch(searchText)) };
  }
  return lastSearch.records.filter(passesFilters);
}

/** Return whether the record is listed under `node`. The root lists the outliers too. */
function isUnderNode({ leaf }, node) {
  return node === root || leafPaths.get(leaf).includes(node);
}

/** Return the number of `selectedRecords` under each node that has any. */
function countRecordsByNode(selectedRecords) {
  const counts = new Map();
  for (const [leaf, { length }] of Map.groupBy(selectedRecords, ({ leaf }) => leaf)) {
    for (const node of new Set([root, ...leafPaths.get(leaf)])) counts.set(node, (counts.get(node) ?? 0) + length);
  }
  return counts;
}

/** Return the number of rows under `node` that pass the filters, and how many of them have their text in the page. */
function measureCoverage(node) {
  return {
    rowCount: node.rowCount + (node === root ? outliers.rowCount : 0),
    embeddedCount: records.filter((record) => isUnderNode(record, node) && passesFilters(record)).length,
  };
}
