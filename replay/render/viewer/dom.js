// Makes elements. Text only ever becomes text nodes, so no name can turn into markup.

/** @typedef {Node | string | false | null | undefined} Child */

/**
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {Record<string, string | false | null | undefined>} attributes
 * @param {(Child | Child[])[]} children
 */
function make(tag, attributes = {}, ...children) {
  const element = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) if (typeof value === "string") element.setAttribute(name, value);
  for (const child of children.flat()) if (child) element.append(child);
  return element;
}

/** @param {string} title @param {(Child | Child[])[]} children */
function card(title, ...children) {
  return make("section", { "aria-label": title }, make("h3", {}, title), ...children);
}

/** @param {[title: string, value: string, note?: string][]} items */
function figures(items) {
  const entries = items.map(([title, value, note]) =>
    make("div", {}, make("dt", {}, title), make("dd", {}, value, note && make("small", {}, note))),
  );
  return make("dl", { class: "figures" }, entries);
}
