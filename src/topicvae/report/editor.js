// The controls that rename, merge and move the selected topic.

/**
 * Open the dialog that adds an edit of the selected topic.
 * @param {"rename"|"merge"|"move"} type
 * @param {string} label - The label of `field`.
 * @param {HTMLInputElement|HTMLSelectElement} field - Its value becomes the edit's.
 * @param {function(string): string} findError - Returns the reason to refuse a value, or an empty string.
 */
function openEditDialog(type, label, field, findError = () => "") {
  const { key, name } = view.node;
  getElement("dialog-title").textContent = `${getElement(type).textContent} “${name}”`;
  getElement("dialog-field").replaceChildren(label, field);
  getElement("dialog-error").textContent = "";
  getElement("dialog-form").onsubmit = (event) => {
    const value = field.value.trim().replace(/\s+/g, " ");
    const error = findError(value);
    getElement("dialog-error").textContent = error;
    if (error) event.preventDefault();
    else if (type !== "rename" || value !== name) setEdits([...edits, { type, key, value }]);
  };
  getElement("dialog").showModal();
}

/** Return the reason why the selected topic cannot have this name, or an empty string. */
function findNameError(name) {
  if (!name) return "Enter a name.";
  const other = topics.find((node) => node !== view.node && node.name.toLowerCase() === name.toLowerCase());
  return other ? `Topic ${other.key} is already called “${other.name}”. Choose another name.` : "";
}

/** Create a drop-down list of topics. */
function createTopicSelect(nodes) {
  const options = nodes.map(({ key, name }) => createElement("option", { value: key }, `${name} (${key})`));
  return createElement("select", {}, ...options);
}

/** Return the topics into which `node` can be merged, nearest first. */
function listMergeTargets(node) {
  const sameLayer = topics.filter((other) => other.layer === node.layer && other !== node);
  return [...new Set([...findNearestTopics(node).map(({ topic }) => topic), ...sameLayer])];
}

/** Return the topics under which `node` can be moved, in alphabetical order. */
function listMoveTargets(node) {
  const targets = topics.filter((other) => other.layer === node.layer + 1 && other !== node.parent);
  return targets.sort((a, b) => a.name.localeCompare(b.name));
}

/** Render the edit buttons of the selected topic, and the bar that summarizes the edits. */
function renderEditor() {
  const { node } = view;
  getElement("edit-actions").hidden = !isTopic(node);
  getElement("merge").hidden = !isTopic(node) || !listMergeTargets(node).length;
  getElement("move").hidden = !listMoveTargets(node).length;
  getElement("edits").hidden = !edits.length;
  getElement("edits-status").textContent = formatQuantity(edits.length, "edit")
    + (hasUnsavedEdits ? ", which this browser cannot store: a reload discards edits." : ", saved in this browser only.");
}

/** Attach the event handlers of the editor. */
function initializeEditor() {
  getElement("edits-command").textContent = formatCommand("edit", data.modelArgument, "--from", EDITS_FILE_NAME);
  getElement("rename").onclick = () => {
    const field = createElement("input", { value: view.node.name, maxlength: data.maxNameLength, dir: "auto" });
    openEditDialog("rename", "New name", field, findNameError);
    field.select();
  };
  getElement("merge").onclick = () => {
    openEditDialog("merge", "Merge into (nearest first)", createTopicSelect(listMergeTargets(view.node)));
  };
  getElement("move").onclick = () => openEditDialog("move", "New parent", createTopicSelect(listMoveTargets(view.node)));
  getElement("dialog-cancel").onclick = () => getElement("dialog").close();
  getElement("undo").onclick = () => setEdits(edits.slice(0, -1));
  getElement("download-edits").onclick = downloadEdits;
  addEventListener("beforeunload", (event) => hasUnsavedEdits && event.preventDefault());
  addEventListener("storage", ({ key }) => {
    if (key !== STORAGE_KEY) return;
    getElement("dialog").close(); // another tab has changed the tree that the dialog refers to
    loadEdits();
    renderPage();
  });
}
