// Builds nodes. A string always becomes a text node, so no name can turn into markup.

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (value != null) node.setAttribute(name, value);
  }
  node.append(...children.flat(Infinity).filter(Boolean));
  return node;
}

export const html = (tag, attributes = {}, ...children) =>
  fill(document.createElement(tag), attributes, children);

export const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

export const muted = (...children) => html("span", { class: "muted" }, children);

export const note = (...children) => html("small", {}, children);

/** A long class name wraps between its words. */
export const wrappable = (name) =>
  name.split(/(?=[A-Z][a-z])|(?<=[a-z]_)/).map((word, index) => [index > 0 && html("wbr"), word]);

export const runbookLink = ({ runbook }) =>
  runbook && html("a", { href: `runbooks/${runbook}.md` }, "Runbook");

export const card = (id, title, items) =>
  items.length > 0 &&
  html("section", { class: "card", id }, html("h2", {}, title), html("ul", {}, items));

export const item = (name, figure, ...below) =>
  html(
    "li",
    {},
    html(
      "div",
      { class: "bar" },
      html("span", {}, name),
      html("span", { class: "number" }, figure),
    ),
    below,
  );

export const figure = (name, value, detail) =>
  html("div", {}, html("dt", {}, name), html("dd", {}, value, html("small", {}, detail)));

/** A bar that is `ratio` full, with a tick at the ratio `threshold`. */
export function meter(ratio, { severity }, threshold) {
  const at = (part) => `${(100 * Math.min(1, part)).toFixed(1)}%`;
  return svg(
    "svg",
    { class: `meter ${severity ?? ""}`, "aria-hidden": "true" },
    svg("rect", { class: "track", y: 2, width: "100%", height: 8, rx: 2 }),
    svg("rect", { class: "used", y: 2, width: at(ratio || 0), height: 8, rx: 2 }),
    threshold && svg("rect", { class: "limit", x: at(threshold), width: 2, height: 12 }),
  );
}

/** Like replaceChildren, but what has not changed stays, with its focus, selection and scroll. */
export function update(parent, ...children) {
  patch(parent, html("div", {}, children));
}

function patch(parent, model) {
  const [olds, news] = [[...parent.childNodes], [...model.childNodes]];
  olds.slice(news.length).forEach((node) => node.remove());
  news.forEach((node, index) => {
    const old = olds[index];
    if (!old) parent.append(node);
    else if (old.nodeName !== node.nodeName) old.replaceWith(node);
    else if (old.nodeType === Node.TEXT_NODE) {
      if (old.data !== node.data) old.data = node.data;
    } else {
      for (const name of old.getAttributeNames()) {
        if (!node.hasAttribute(name)) old.removeAttribute(name);
      }
      for (const { name, value } of node.attributes) {
        if (old.getAttribute(name) !== value) old.setAttribute(name, value);
      }
      patch(old, node);
    }
  });
}
