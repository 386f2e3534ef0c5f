// The header, the heading of the selected topic, and the start of the page.

const DISPLAYED_WORD_COUNT = 12;
const SEARCH_DELAY = 150; // in milliseconds after the last keystroke

/** The drop-down filters, each with the function that returns its selected index for `view`. */
const filterControls = [];
let searchTimer = null;

/**
 * Add a drop-down filter to the header.
 * @param {string} label
 * @param {string[]} options
 * @param {function(): number} getIndex - Returns the option that the view selects.
 * @param {function(number): Object} getChanges - Returns the changes to the view for a newly selected option.
 */
function addFilter(label, options, getIndex, getChanges) {
  const onchange = ({ target }) => changeView(getChanges(target.selectedIndex));
  const select = createElement("select", { autocomplete: "off", onchange },
    ...options.map((option) => createElement("option", {}, option)));
  filterControls.push({ select, getIndex });
  getElement("clear").before(createElement("label", {}, label, select));
}

/** Apply the search field after a pause in typing. Refining a query adds no history entry. */
function handleSearchInput({ target }) {
  clearTimeout(searchTimer);
  searchTimer = setTimeout(() => {
    searchTimer = null;
    const query = parseQuery(target.value).length ? target.value.trim() : "";
    if (query !== view.query) changeView({ query }, Boolean(query && view.query));
  }, SEARCH_DELAY);
}

/** Create the filters, and attach the handlers of the header's controls. */
function initializeHeader() {
  groups.forEach(({ name, labels }, group) => addFilter(name, ["All", ...labels], // option 0 maps to ALL_VALUES
    () => view.groupValues[group] + 1, (option) => ({ groupValues: view.groupValues.with(group, option - 1) })));
  if (periods.labels.length > 1) {
    // Each end of the range pushes the other one, so that the range is never reversed.
    addFilter("From", periods.labels, () => view.firstPeriod,
      (option) => ({ firstPeriod: option, lastPeriod: Math.max(option, view.lastPeriod) }));
    addFilter("To", periods.labels, () => view.lastPeriod,
      (option) => ({ firstPeriod: Math.min(option, view.firstPeriod), lastPeriod: option }));
  }
  getElement("search").oninput = handleSearchInput;
  getElement("clear").onclick = () => changeView({ ...parseView(""), node: view.node });
}

/** Make the controls display the view, and state how many rows pass the filters. */
function renderHeader() {
  filterControls.forEach(({ select, getIndex }) => (select.selectedIndex = getIndex()));
  const search = getElement("search");
  if (!searchTimer && search.value.trim() !== view.query) search.value = view.query;
  const hasFilters = describeFilters().length > 0;
  getElement("clear").disabled = !hasFilters && !view.query;

  let summary = formatQuantity(totalRowCount, "row");
  if (hasFilters) summary = `${formatCount(root.rowCount + outliers.rowCount)} of ${summary}`;
  if (outliers.rowCount) {
    summary += `: ${formatCount(root.rowCount)} in topics and ${formatQuantity(outliers.rowCount, "outlier")}`;
  }
  if (view.query && !textStatus) {
    const { embeddedCount, rowCount } = measureCoverage(root);
    summary += `. Matches: ${embeddedCount < rowCount ? "at least " : ""}${formatCount(findMatchingRecords().length)}`;
  }
  getElement("summary").textContent = `${summary}.`;
}

/** Return the line below the title of the selected node. */
function describeSelectedNode() {
  const { node } = view;
  const rows = formatQuantity(node.rowCount, "row");
  if (node === outliers) return `${rows} · Outliers fit no topic, and count toward no share.`;
  if (node !== root) return `Topic ${node.key} · ${rows} · ${formatPercent(getShare(node))}`;
  const counts = [...data.layers.keys()].map((layer) => topics.filter((topic) => topic.layer === layer).length);
  const sizes = counts.reverse().map((count, depth) => formatQuantity(count, ["topic", "subtopic"][depth] ?? "finer topic"));
  return `${sizes.join(" › ")}. Select one to explore or edit it.`;
}

/** Render the breadcrumbs, the name, the description and the top words of the selected node. */
function renderHeading() {
  const { node } = view;
  const breadcrumbs = getPathFromRoot(node.parent).flatMap((ancestor) => [createNodeLink(ancestor), " › "]);
  getElement("breadcrumbs").replaceChildren(...breadcrumbs);
  getElement("name").textContent = node.name;
  getElement("description").textContent = node.description ?? "";
  getElement("size").textContent = describeSelectedNode();
  const words = node.words.slice(0, DISPLAYED_WORD_COUNT);
  getElement("words").replaceChildren(...words.map((word) => createElement("span", {}, word)));
}

/** Render the parts whose layout depends on the width of the viewport. */
function renderFigures() {
  renderTrend();
  renderMap();
  renderGroups();
}

/** Read the view from the URL, and render everything. */
function renderPage() {
  const previousNode = view?.node ?? root;
  view = parseView(location.hash);
  displayedRowCount = INITIAL_ROW_COUNT;
  if (view.node !== previousNode) {
    getPathFromRoot(view.node).forEach((node) => expandedNodes.add(node));
    showsAllChanges = false;
    fitCamera();
  }
  updateCounts();
  renderHeader();
  renderTopicList();
  renderHeading();
  renderEditor();
  // The rows come before the figures if they are search results, or else if there is nothing about time to show first.
  getElement(view.query || (view.node !== root && !trends) ? "words" : "groups").after(getElement("texts"));
  renderRowList();
  renderChanges();
  renderNearestTopics();
  renderFigures();
  if (view.node !== previousNode) {
    revealSelectedItem();
    revealTitle();
  }
}

/** Attach the handlers of the buttons in the topic list and in the sections. */
function initializeButtons() {
  const handlers = {
    skip: () => getElement("name").focus(),
    "show-more": () => {
      displayedRowCount += ROW_COUNT_INCREMENT;
      renderRowList();
    },
    "show-changes": () => {
      showsAllChanges = !showsAllChanges;
      renderChanges();
    },
    "download-topics": downloadTopics,
    "download-topics-image": downloadTopicsImage,
    "download-rows": downloadRows,
    "download-changes": downloadChanges,
    "download-nearest": downloadNearestTopics,
    "download-trend": downloadTrend,
    "download-trend-image": downloadTrendImage,
    "download-map": downloadMap,
    "download-map-image": downloadMapImage,
  };
  Object.entries(handlers).forEach(([id, handler]) => (getElement(id).onclick = handler));
}

/** Load the texts, which follow this script in the file, and render the page again with them. */
async function handleDocumentLoaded() {
  try {
    await loadRecords();
    textStatus = "";
  } catch (error) {
    textStatus = `Cannot read the texts: the file is incomplete, or the browser is outdated (${error.message}).`;
  }
  fitCamera();
  renderPage();
  document.body.ariaBusy = false;
}

history.scrollRestoration = "manual"; // a restored position could hide the title
initializeHeader();
initializeButtons();
initializeEditor();
initializeMap();
loadEdits();
renderPage();
expandBroadestTopics(); // it needs the order by row count
renderTopicList();
addEventListener("popstate", renderPage);
addEventListener("DOMContentLoaded", handleDocumentLoaded);
let renderedWidth = getElement("groups").clientWidth;
addEventListener("resize", () => {
  if (renderedWidth === getElement("groups").clientWidth) return; // a phone's toolbar changes only the height
  renderedWidth = getElement("groups").clientWidth;
  renderFigures();
});
