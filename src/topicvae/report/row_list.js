// The list of the selected topic's typical or matching rows, and its download.

const INITIAL_ROW_COUNT = 5;
const ROW_COUNT_INCREMENT = 20;
const EXCERPT_LENGTH = 420; // in UTF-16 code units
const EXCERPT_CONTEXT_LENGTH = 120; // before the first match
const MAX_MATCHING_TOPIC_COUNT = 6;

let displayedRowCount = INITIAL_ROW_COUNT;

/** Return the text nodes of `text`, with the matches of the query highlighted. */
function highlightMatches(text) {
  return splitAtMatches(text, view.query).map((part, index) => (index % 2 ? createElement("mark", {}, part) : part));
}

/** Return about `EXCERPT_LENGTH` characters of `text` that contain its first match, cut at spaces where it has any. */
function createExcerpt(text) {
  if (text.length <= EXCERPT_LENGTH) return text;
  const [before, match] = splitAtMatches(text, view.query);
  const isMatchLate = match && before.length + match.length > EXCERPT_LENGTH - EXCERPT_CONTEXT_LENGTH;
  const start = isMatchLate ? Math.max(0, before.length - EXCERPT_CONTEXT_LENGTH) : 0;
  let excerpt = text.slice(start, start + EXCERPT_LENGTH);
  if (start > 0) excerpt = excerpt.replace(/^(\S{0,30} |\p{Cs})?/u, "…");
  return start + EXCERPT_LENGTH < text.length ? excerpt.replace(/( \S{0,30}|\p{Cs})?$/u, "…") : excerpt;
}

/** Create the list item of a record: an excerpt that expands to the whole text, its facet values and its topic. */
function createRowItem({ rowNumber, text, leaf, valueIndices }) {
  const node = leafPaths.get(leaf).at(-1);
  const excerpt = createExcerpt(text);
  const paragraph = createElement("p", { dir: "auto", tabindex: -1 }, ...highlightMatches(excerpt));
  const onclick = ({ target }) => {
    paragraph.replaceChildren(...highlightMatches(text));
    paragraph.focus({ preventScroll: true });
    target.remove();
  };
  const fields = data.facets.flatMap(({ name, labels }, facet) => {
    const label = labels[valueIndices[facet]];
    if (label === undefined) return [];
    return facet === PERIOD_FACET ? label : `${name}: ${label}`;
  });
  return createElement("li", {}, paragraph, createElement("p", { class: "metadata" },
    createElement("span", {}, [`Row ${formatCount(rowNumber)}`, ...fields].join(" · ")),
    node !== view.node && createNodeLink(node),
    excerpt !== text && createElement("button", { class: "link", onclick }, "Full text")));
}

/** Return the selected node's records that match the query and the filters, most typical first and outliers last. */
function findSelectedRecords() {
  const { layer } = view.node;
  const getScore = ({ leaf, typicality }) => (leaf === OUTLIER_LEAF ? -1 : typicality[layer]);
  const selected = findMatchingRecords().filter((record) => isUnderNode(record, view.node));
  return selected.sort((a, b) => getScore(b) - getScore(a) || a.rowNumber - b.rowNumber);
}

/** Return up to `count` records with distinct texts, alternating between the subtopics of the selected node. */
function selectTypicalRecords(sortedRecords, count) {
  const depth = getPathFromRoot(view.node).length;
  const lists = Map.groupBy(sortedRecords, ({ leaf }) => leafPaths.get(leaf)[depth]);
  const { children } = view.node;
  const orderedLists = children.length ? children.map((child) => lists.get(child) ?? []) : [sortedRecords];
  const recordsByText = new Map();
  for (let rank = 0; recordsByText.size < count && orderedLists.some((list) => list[rank]); rank++) {
    for (const record of orderedLists.map((list) => list[rank])) {
      if (record && !recordsByText.has(record.text)) recordsByText.set(record.text, record);
    }
  }
  return [...recordsByText.values()].slice(0, count);
}

/** Create links to the finest topics with the most matches, or back to all matches if a topic is selected. */
function createMatchingTopicLinks() {
  const counts = countRecordsByNode(findMatchingRecords());
  const isMatch = createMatcher(view.query);
  const nodes = view.node !== root ? [root] : topics
    .filter((node) => node.layer === 0 && (counts.has(node) || matchesTopic(node, isMatch)))
    .sort((a, b) => (counts.get(b) ?? 0) - (counts.get(a) ?? 0))
    .slice(0, MAX_MATCHING_TOPIC_COUNT);
  return nodes.map((node) => createNodeLink(node, `${node.name} · ${formatCount(counts.get(node) ?? 0)}`));
}

/** State how many rows match, and whether some of the selected node's rows are not in the page. */
function renderRowCount(matchCount) {
  const { node, query } = view;
  const { embeddedCount, rowCount } = measureCoverage(node);
  const isPartial = embeddedCount < rowCount;
  const coverage = `the page has the texts of ${formatCount(embeddedCount)} of these ${formatCount(rowCount)} rows.`;
  let note = isPartial ? `The download is partial: ${coverage}` : "";
  if (query) {
    note = `${formatQuantity(matchCount, "matching row")}${node === root ? "" : " in this topic"}.`;
    if (isPartial) note += ` This count is partial: ${coverage}`;
  }
  getElement("texts-note").textContent = textStatus || note;
  getElement("partial").hidden = !(isPartial && query) || Boolean(textStatus);
  // The space keeps a query that starts with a hyphen from being parsed as an option.
  getElement("search-command").textContent = formatCommand("search", data.modelArgument, query.replace(/^-/, " -"),
    "--data", ...data.dataArguments, "--exact", "--out", "rows.xlsx");
}

/** Render the section of rows. */
function renderRowList() {
  const { query } = view;
  const selected = findSelectedRecords();
  const listed = query ? selected : selectTypicalRecords(selected, displayedRowCount + 1);
  getElement("texts-title").textContent = query ? `Search results for ${query}` : "Typical texts";
  renderRowCount(selected.length);
  getElement("search-scope").hidden = !query || !(trends || groups.length);
  getElement("download-rows").disabled = !selected.length;
  getElement("matching-topics").replaceChildren(...(query ? createMatchingTopicLinks() : []));
  getElement("rows").replaceChildren(...listed.slice(0, displayedRowCount).map(createRowItem));
  getElement("show-more").hidden = listed.length <= displayedRowCount;
}

/** Return the header and the rows of a table of records, with their facet values and their topic in every layer. */
function tabulateRecords(selectedRecords) {
  const facets = [...data.facets.entries()].filter(([, { labels }]) => labels.length);
  const layers = [...data.layers.keys()].reverse();
  const header = [
    "row_number", "text", ...facets.map(([, { name }]) => name),
    ...layers.flatMap((layer) => [`topic_${layer}`, `topic_${layer}_name`]),
  ];
  const rows = selectedRecords.map(({ rowNumber, text, leaf, valueIndices }) => {
    const path = leafPaths.get(leaf).slice(1);
    const topicCells = layers.flatMap((_, depth) => [path[depth]?.topic, path[depth]?.name]);
    return [rowNumber, text, ...facets.map(([facet, { labels }]) => labels[valueIndices[facet]]), ...topicCells];
  });
  return [header, rows];
}

/** Download all of the selected records, not only the displayed ones. */
function downloadRows() {
  const { embeddedCount, rowCount } = measureCoverage(view.node);
  downloadCsv(embeddedCount < rowCount ? "rows-partial.csv" : "rows.csv", ...tabulateRecords(findSelectedRecords()));
}
