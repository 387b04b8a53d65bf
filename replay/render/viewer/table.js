// A table with a total. It sorts all its rows, however few it shows.

const FIRST_ROWS = 10;
const MORE_ROWS = 100;

/**
 * @typedef {object} Column
 * @property {string} title
 * @property {(group: Group) => number | string} value What it sorts by.
 * @property {(group: Group) => string} [show]
 * @property {(group: Group) => string | undefined} [link]
 * @property {boolean} [isName]
 * @property {boolean} [isSpare] A phone has no room for it.
 */

/** @param {string} title @param {string} name @returns {Column} */
function countColumn(title, name, isSpare = true) {
  return { title, value: ({ sums }) => sums[name], show: ({ sums }) => WHOLE.format(sums[name]), isSpare };
}

/** @param {string} title @param {Sums} total @returns {Column} */
function costColumn(title, total, head = "", isSpare = false) {
  return { title, value: ({ sums }) => sums[`${head}cost`], show: ({ sums }) => costOf(sums, head, needsFine(total)), isSpare };
}

/** @param {string} title @param {string} part @param {string} whole @returns {Column} */
function shareColumn(title, part, whole, isSpare = false) {
  return { title, value: ({ sums }) => sums[part] / (sums[whole] || 1), show: ({ sums }) => percent(sums[part], sums[whole]), isSpare };
}

/**
 * @param {View} view
 * @param {string} id Names its order and length in the address.
 * @param {Column[]} columns
 * @param {Group[]} groups
 * @param {Group | null} total
 * @param {string | null} order The title of the column that it is sorted by at first.
 */
function table(view, id, columns, groups, total, order) {
  const asked = view.get(`sort.${id}`) ?? `-${order}`;
  const [sorting, isFalling] = [columns.find(({ title }) => title === asked.slice(1)), asked[0] === "-"];
  const sorted = sorting ? inOrder(groups, sorting, isFalling) : groups;
  const shown = Math.max(Number(view.get(`rows.${id}`)) || 0, FIRST_ROWS);
  /** @param {Column} column */
  const classes = (column) => [column.isName && "name", column.isSpare && "spare"].filter(Boolean).join(" ");

  const heads = columns.map((column) => {
    const falls = column === sorting ? !isFalling : !column.isName;
    const href = view.with({ [`sort.${id}`]: `${falls ? "-" : "+"}${column.title}` });
    const order = column === sorting && (isFalling ? "descending" : "ascending");
    return make("th", { class: classes(column), scope: "col", "aria-sort": order }, make("a", { href, id: `sort.${id}.${column.title}` }, column.title));
  });
  const body = sorted.slice(0, shown).map((group) => {
    const cells = columns.map((column) => {
      const [text, href] = [column.show?.(group) ?? String(column.value(group)), column.link?.(group)];
      return make("td", { class: classes(column) }, href ? make("a", { href, id: `${id}.${column.title}.${group.name}` }, text) : text);
    });
    return make("tr", {}, cells);
  });
  const sums = total && columns.map((column, at) => make("td", { class: classes(column) }, at ? !column.isName && column.show?.(total) : "Total"));
  const left = sorted.length - shown;
  const more = { class: "more", id: `rows.${id}`, href: view.with({ [`rows.${id}`]: String(shown + MORE_ROWS) }) };
  return [
    make("table", {}, make("thead", {}, make("tr", {}, heads)), make("tbody", {}, body), sums && make("tfoot", {}, make("tr", {}, sums))),
    left > 0 && make("a", more, left > MORE_ROWS ? `Show ${MORE_ROWS} of ${WHOLE.format(left)} more` : `Show ${left} more`),
  ];
}

/** @param {Group[]} groups @param {Column} column @param {boolean} isFalling */
function inOrder(groups, column, isFalling) {
  const keyed = groups.map((group) => ({ group, key: column.value(group) }));
  keyed.sort((one, other) => (Number(one.key > other.key) - Number(one.key < other.key)) * (isFalling ? -1 : 1));
  return keyed.map(({ group }) => group);
}
