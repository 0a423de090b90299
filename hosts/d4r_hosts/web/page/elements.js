/**
 * Returns one of the page's own elements.
 * @template {HTMLElement} [Kind=HTMLButtonElement]
 * @param {string} id
 * @param {new () => Kind} [kind]
 */
export function element(id, kind) {
  const found = document.getElementById(id);
  if (!(found instanceof (kind ?? HTMLElement))) throw new TypeError(`The page has no fitting #${id}.`);
  return /** @type {Kind} */ (found);
}
