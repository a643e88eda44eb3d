// Builds elements, and updates the page in place. A string only ever becomes a text node.

const HANDLERS = ["onclick", "onsubmit"];

function fill(element, { style, key, ...attributes }, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (HANDLERS.includes(name)) element[name] = value;
    else if (value != null) element.setAttribute(name, value);
  }
  for (const [name, value] of Object.entries(style ?? {})) element.style.setProperty(name, value);
  element.key = key;
  element.append(...present(children));
  return element;
}

const present = (nodes) => nodes.flat(Infinity).filter((node) => node != null && node !== false && node !== "");

// The name may have classes, as in "span.soft.small".
export function h(name, attributes = {}, ...children) {
  const [tag, ...classes] = name.split(".");
  return fill(document.createElement(tag), { class: classes.join(" ") || null, ...attributes }, children);
}

export const svg = (tag, attributes, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

// Keeps the nodes that it can, and so the focus, the selection and what has been scrolled.
export function patch(parent, nodes) {
  const wanted = present(nodes).map((node) => (node instanceof Node ? node : new Text(node)));
  const keys = new Set(wanted.map((node) => node.key));
  for (const old of [...parent.childNodes]) if (old.key != null && !keys.has(old.key)) old.remove();
  const keyed = new Map([...parent.childNodes].filter((old) => old.key != null).map((old) => [old.key, old]));
  let next = parent.firstChild;
  for (const node of wanted) {
    const old = node.key != null ? keyed.get(node.key) : next?.key == null ? next : null;
    if (old?.nodeName !== node.nodeName) {
      parent.insertBefore(node, next);
      continue;
    }
    while (next && next !== old && next.key == null) next = removed(next);
    if (old === next) next = next.nextSibling;
    else parent.insertBefore(old, next);
    update(old, node);
  }
  while (next) next = removed(next);
}

function removed(node) {
  const next = node.nextSibling;
  node.remove();
  return next;
}

function update(old, node) {
  if (node.nodeType === Node.TEXT_NODE) {
    if (old.data !== node.data) old.data = node.data;
    return;
  }
  // Such a box scrolls from its end. While someone reads further up, it stays as it is.
  if (old.hasAttribute("data-holds") && old.scrollTop < -8) return old.setAttribute("data-held", "");
  for (const name of old.getAttributeNames()) if (!node.hasAttribute(name)) old.removeAttribute(name);
  for (const { name, value } of node.attributes) {
    if (old.getAttribute(name) === value) continue;
    // The content security policy forbids the attribute, and allows the object.
    if (name === "style") old.style.cssText = value;
    else old.setAttribute(name, value);
    // What was typed stays until the address says otherwise.
    if (name === "value") old.value = value;
  }
  for (const name of HANDLERS) old[name] = node[name];
  patch(old, [...node.childNodes]);
}
