// Builds and updates the page. Strings only ever become text nodes and attribute values.

const SVG_TAGS = new Set(["svg", "path", "rect", "line"]);

// h("td.number", {title: "..."}, child, ...). The attributes are optional. A child may be a list,
// and one that is null, undefined or false is left out.
export function h(selector, ...rest) {
  const [tag, ...classes] = selector.split(".");
  const element = SVG_TAGS.has(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  const isPresent = (value) => value !== null && value !== undefined && value !== false;
  if (classes.length > 0) element.setAttribute("class", classes.join(" "));
  if (rest[0]?.constructor === Object) {
    for (const [name, value] of Object.entries(rest.shift())) {
      if (isPresent(value)) element.setAttribute(name, value);
    }
  }
  element.append(...rest.flat(Infinity).filter(isPresent));
  return element;
}

// Gives `parent` these children, but keeps the nodes that it has where it can, and with them the
// user's focus, selection and place.
export function update(parent, ...children) {
  patchChildren(parent, h("div", ...children));
}

function patchChildren(parent, model) {
  const wanted = [...model.childNodes];
  while (parent.childNodes.length > wanted.length) parent.lastChild.remove();
  for (const [i, node] of wanted.entries()) {
    const old = parent.childNodes[i];
    if (old === undefined) parent.append(node);
    else if (old.nodeName !== node.nodeName) old.replaceWith(node);
    else if (old.nodeType === Node.ELEMENT_NODE) patchElement(old, node);
    else if (old.data !== node.data) old.data = node.data;
  }
}

function patchElement(element, model) {
  for (const name of element.getAttributeNames()) {
    if (!model.hasAttribute(name)) element.removeAttribute(name);
  }
  for (const { name, value } of model.attributes) {
    if (element.getAttribute(name) !== value) element.setAttribute(name, value);
  }
  const { value } = model;
  patchChildren(element, model);
  if (element.matches("input, select") && element !== document.activeElement) element.value = value;
}
