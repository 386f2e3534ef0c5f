// The selected topic, the query and the filters. The URL's fragment is their only source, so the controls, the numbers
// and the browser's history always agree.

/** @type {{node: TopicNode, query: string, firstPeriod: number, lastPeriod: number, groupValues: number[]}} */
let view = null;

/** Return the URL parameter of a group column. The prefix keeps it distinct from the other parameters. */
function getGroupParameter({ name }) {
  return `group.${name}`;
}

/** Return the view that a URL fragment describes. An unknown value counts as absent. */
function parseView(fragment) {
  const parameters = new URLSearchParams(fragment.slice(1));
  const node = resolveMerges(nodesByKey.get(parameters.get("topic")) ?? root);
  const [first, last] = ["from", "to"].map((name) => periods.labels.indexOf(parameters.get(name)));
  const firstPeriod = Math.max(first, 0);
  return {
    node: topics.includes(node) || (node === outliers && leafRowCounts.has(OUTLIER_LEAF)) ? node : root,
    query: parameters.get("q") ?? "",
    firstPeriod,
    lastPeriod: last < 0 ? lastPeriodIndex : Math.max(firstPeriod, last),
    groupValues: groups.map((group) => group.labels.indexOf(parameters.get(getGroupParameter(group)))),
  };
}

/** Return the URL fragment of the current view with `changes` applied. */
function formatView(changes) {
  const { node, query, firstPeriod, lastPeriod, groupValues } = { ...view, ...changes };
  const entries = [
    ["topic", node !== root && node.key],
    ["q", query],
    ["from", firstPeriod > 0 && periods.labels[firstPeriod]],
    ["to", lastPeriod < lastPeriodIndex && periods.labels[lastPeriod]],
    ...groups.map((group, index) => [getGroupParameter(group), group.labels[groupValues[index]]]),
  ];
  return `#${new URLSearchParams(entries.filter(([, value]) => value))}`;
}

/** Apply `changes` to the view, in a new history entry unless `replace` is true, and render the page. */
function changeView(changes, replace = false) {
  const fragment = formatView(changes);
  history[replace || fragment === formatView({}) ? "replaceState" : "pushState"](null, "", fragment);
  renderPage();
}

/** Scroll the title of the selected node into the viewport if it is outside, or near the bottom. */
function revealTitle() {
  const { top, bottom } = getElement("name").getBoundingClientRect();
  if (top < 0 || bottom > (2 / 3) * innerHeight) document.querySelector("main").scrollIntoView();
}

/** Select a node and show its title, even if it is already selected. */
function selectNode(node) {
  changeView({ node });
  revealTitle();
}

/** Create a button that selects a node and moves the keyboard focus to its title. */
function createNodeLink(node, label = node.name) {
  const onclick = () => {
    selectNode(node);
    getElement("name").focus({ preventScroll: true });
  };
  return createElement("button", { class: "link", dir: "auto", onclick }, label);
}
