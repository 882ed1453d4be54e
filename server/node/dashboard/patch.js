// Brings the page up to date by changing only what differs, so that a selection, a scroll position
// and a tooltip outlast a poll.

/** @param {Node} node */
function isSelected(node) {
  const selection = getSelection();
  return selection !== null && !selection.isCollapsed && selection.containsNode(node, true);
}

/** An element with a `data-key` stands for the same thing wherever it comes in its list.
 * @param {Node} node */
const keyOf = (node) => (node instanceof Element ? node.getAttribute("data-key") : null);

/** Replacing a text would move an end of the selection that lies in it to its start.
 * @param {Text} node @param {string} text */
function setText(node, text) {
  if (node.data === text) return;
  const selection = getSelection();
  const { anchorNode, anchorOffset = 0, focusNode, focusOffset = 0 } = selection ?? {};
  const oldLength = node.length;
  node.data = text;
  if (!anchorNode || !focusNode || (anchorNode !== node && focusNode !== node)) return;
  /** @param {Node} end @param {number} offset */
  const fit = (end, offset) => (end === node && (offset === oldLength || offset > text.length) ? text.length : offset);
  selection?.setBaseAndExtent(anchorNode, fit(anchorNode, anchorOffset), focusNode, fit(focusNode, focusOffset));
}

/** @param {Node} shown @param {Node} wanted Of the same kind. */
function update(shown, wanted) {
  if (shown instanceof Text && wanted instanceof Text) setText(shown, wanted.data);
  if (!(shown instanceof Element && wanted instanceof Element)) return;
  for (const name of shown.getAttributeNames()) if (!wanted.hasAttribute(name)) shown.removeAttribute(name);
  for (const { name, value } of wanted.attributes) {
    if (shown.getAttribute(name) !== value) shown.setAttribute(name, value);
  }
  patch(shown, [...wanted.childNodes]);
}

/** Makes the children of `parent` look like `content`.
 * @param {Element} parent @param {(Node | string)[]} content */
export function patch(parent, content) {
  const old = [...parent.childNodes];
  const byKey = new Map(old.map((node) => [keyOf(node), node]));
  const unkeyed = old.filter((node) => keyOf(node) === null).values();
  const nodes = content.map((item) => {
    const wanted = typeof item === "string" ? new Text(item) : item;
    const key = keyOf(wanted);
    const shown = key === null ? unkeyed.next().value : byKey.get(key);
    byKey.delete(key);
    if (shown?.nodeName !== wanted.nodeName) return wanted;
    update(shown, wanted);
    return shown;
  });

  const kept = new Set(nodes);
  for (const node of old.filter((node) => !kept.has(node))) {
    // A row that someone is about to copy stays, and is marked as out of date.
    if (node instanceof Element && keyOf(node) !== null && isSelected(node)) node.classList.add("gone");
    else node.remove();
  }
  // Moving a node drops its selection, so the order waits until there is none.
  const keepsOrder = isSelected(parent);
  let next = parent.firstChild;
  for (const node of nodes) {
    if (node === next || (keepsOrder && node.parentNode === parent)) next = node.nextSibling;
    else parent.insertBefore(node, next);
  }
}

/** @param {string} id */
export const byId = (id) => /** @type {HTMLElement} */ (document.getElementById(id));

/** @param {string} id @param {(Node | string)[]} content */
export const fill = (id, ...content) => patch(byId(id), content);
