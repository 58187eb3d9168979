// Text reaches the page only as text nodes and properties, and never as markup.

export const $ = (selector, within = document) => within.querySelector(selector);
export const $$ = (selector, within = document) => [...within.querySelectorAll(selector)];

/** Makes an element. Children that are falsy are left out. */
export function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children.filter(Boolean));
  return made;
}

export const button = (properties, ...children) => element("button", {type: "button", ...properties}, ...children);

/** Returns one of the symbols at the end of index.html. */
export function icon(name) {
  const [svg, use] = ["svg", "use"].map(tag => document.createElementNS($("#icons").namespaceURI, tag));
  use.setAttribute("href", `#${name}-icon`);
  svg.append(use);
  return svg;
}

export const tableRow = (heading, ...cells) =>
  element("tr", {}, element("th", {scope: "row"}, heading), ...cells.map(cell => element("td", {}, cell)));

export const isPressed = toggle => toggle.ariaPressed === "true";
export const isTyping = event => event.target.matches("input, textarea, select");
export const topDialog = () => $$("dialog[open]").at(-1);
export const clamp = (value, least, most) => Math.min(Math.max(value, least), most);

/** Gives an element keys, which are named like "ArrowLeft", "e" and "Ctrl+z". Command counts as Ctrl. */
export function onKeys(target, handlers) {
  target.addEventListener("keydown", event => {
    const key = event.key?.length === 1 ? event.key.toLowerCase() : event.key;
    const handler = handlers[event.ctrlKey || event.metaKey ? `Ctrl+${key}` : key];
    // A handler returns false to leave the key to the browser.
    if (handler && !event.altKey && handler(event) !== false) event.preventDefault();
  });
}
