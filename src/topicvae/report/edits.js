// The history of the edits made in the page, its storage in the browser, and its export for `topicvae edit --from`.

const EDITS_FILE_NAME = "topic-edits.csv";
const STORAGE_KEY = `topicvae-edits-${data.treeDigest}`;

/** The argument of `rebuildTree`, oldest first. */
let edits = [];
/** Whether the browser refused to store `edits`, so that a reload would lose them. */
let hasUnsavedEdits = false;

/** Apply the edits that this browser has stored for the same exported tree. */
function loadEdits() {
  try {
    edits = JSON.parse(localStorage.getItem(STORAGE_KEY)) ?? [];
  } catch {
    // Storage is blocked. `setEdits` reports that after the first edit.
  }
  rebuildTree(edits);
}

/** Replace the history, store it, and render the page. */
function setEdits(newEdits) {
  edits = newEdits;
  try {
    localStorage.setItem(STORAGE_KEY, JSON.stringify(edits));
    hasUnsavedEdits = false;
  } catch {
    hasUnsavedEdits = edits.length > 0;
  }
  rebuildTree(edits);
  renderPage();
}

/**
 * Return whether the edits file must state the node's new parent. A subtopic follows a merge of its parent anyway,
 * unless the target has lost its own subtopics: `edit --from` applies moves first, which would remove that target.
 */
function needsMove({ parent, exportedParent }) {
  const hasOwnChild = parent.children.some((child) => child.exportedParent === parent);
  return parent !== resolveMerges(exportedParent) || !hasOwnChild;
}

/** Return the row of a topic in the edits file, or null if the edits leave it unchanged. */
function describeChanges(node) {
  const survivor = resolveMerges(node);
  if (!topics.includes(survivor)) return null; // it has lost its subtopics, whose own rows state that
  const exportedParent = node.exportedParent === root ? null : node.exportedParent.key;
  const name = node.mergedInto ? node.exportedName : node.name;
  const isMoved = !node.mergedInto && needsMove(node);
  if (!node.mergedInto && !isMoved && name === node.exportedName) return null;
  const [parent, mergeInto] = [isMoved ? node.parent.key : exportedParent, node.mergedInto && survivor.key];
  return [node.key, name, parent, mergeInto, node.layer, node.topic, node.exportedName, exportedParent];
}

/** Download the net effect of the edits, with one row per changed topic. */
function downloadEdits() {
  const header = ["id", "name", "parent", "merge_into", "layer", "topic", "exported_name", "exported_parent"];
  downloadCsv(EDITS_FILE_NAME, header, allTopics.map(describeChanges).filter(Boolean));
}
