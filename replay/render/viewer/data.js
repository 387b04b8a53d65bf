// The figures that replay made, and the two things that are done with them: picking and adding up.

/**
 * @typedef {Record<string, number>} Sums
 * @typedef {Record<string, any[]>} Columns
 * @typedef {object} Data
 * @property {string[]} days Every day, from the first of the period before.
 * @property {[string, string][][]} periods The whole range, and each month, each with the one before it.
 * @property {string} heldFrom Calls before this day were left out of the page. Empty if none were.
 * @property {string[]} keys What can be filtered by.
 * @property {number} unitsADollar
 * @property {{id: string[], session: string[], top: number[], keys: Record<string, (string | null)[]>}} sessions
 * @property {{day: number[], session: number[], names: Record<string, string[]>,
 *   named: Record<string, number[]>, sums: Record<string, number[]>}} facts
 * @property {Record<number, string | Columns>} trees By session. A string is deflated.
 * @property {number | null} opens The session of a page that has just one.
 */

/** @type {Data} */
const data = JSON.parse(document.getElementById("data")?.textContent ?? "");
const facts = data.facts;
const [FIRST_DAY, LAST_DAY] = data.periods[0]?.[0] ?? ["", ""];
const TOPS = data.sessions.top.map(String);
const ALL_ROWS = facts.day.map((_, row) => row);

/** How to get a row's value for a key. One that has none has "".
 * @param {string} key
 * @returns {(row: number) => string} */
function valueFor(key) {
  if (key === "day") return (row) => data.days[facts.day[row]];
  if (key === "session") return (row) => TOPS[facts.session[row]];
  const [names, numbers, ofSessions] = [facts.names[key], facts.named[key], data.sessions.keys[key]];
  return numbers ? (row) => names[numbers[row]] : (row) => ofSessions[facts.session[row]] ?? "";
}

/** @param {[string, string]} days The first and the last.
 * @param {Map<string, string>} filters */
function rowsIn([first, last], filters) {
  const isWanted = data.days.map((day) => first <= day && day <= last);
  let rows = ALL_ROWS.filter((row) => isWanted[facts.day[row]]);
  for (const [key, wanted] of filters) {
    const value = valueFor(key);
    rows = rows.filter((row) => value(row) === wanted);
  }
  return rows;
}

/** @param {number[]} rows
 * @returns {Sums} */
function sumsOf(rows) {
  // A sum is worked out when it is first read, as a table shows few of them.
  return new Proxy(/** @type {Sums} */ ({}), {
    get: (known, /** @type {string} */ name) => (known[name] ??= sumOf(rows, name)),
  });
}

/** @param {number[]} rows @param {string} name */
function sumOf(rows, name) {
  if (name === "sessions") return new Set(rows.map((row) => facts.session[row])).size;
  const column = facts.sums[name];
  let sum = 0;
  if (column) for (const row of rows) sum += column[row];
  return sum;
}

/** @param {number[]} rows
 * @param {(row: number) => string} value */
function split(rows, value) {
  /** @type {Map<string, number[]>} */
  const groups = new Map();
  for (const row of rows) {
    const name = value(row);
    groups.get(name)?.push(row) ?? groups.set(name, [row]);
  }
  return groups;
}

/** @typedef {{name: string, rows: number[], sums: Sums}} Group */

/** @param {number[]} rows
 * @param {string} key
 * @returns {Group[]} */
function groupsOf(rows, key) {
  return [...split(rows, valueFor(key))].map(([name, own]) => ({ name, rows: own, sums: sumsOf(own) }));
}

/** @param {string} day
 * @param {number} days */
function later(day, days) {
  return new Date(Date.parse(day) + days * 864e5).toISOString().slice(0, 10);
}

/** How many days a range has. @param {[string, string]} days */
function lengthOf([first, last]) {
  return Math.round((Date.parse(last) - Date.parse(first)) / 864e5) + 1;
}

/** As replay has it for the whole range and for months. Else it is as many days.
 * @param {[string, string]} days
 * @returns {[string, string]} */
function periodBefore([first, last]) {
  const known = data.periods.find(([own]) => own[0] === first && [own[1], LAST_DAY].sort()[0] === last);
  return known?.[1] ?? [later(first, -lengthOf([first, last])), later(first, -1)];
}

/** @param {number} session
 * @returns {Promise<Columns | undefined>} */
async function treeOf(session) {
  const tree = data.trees[session];
  if (typeof tree !== "string") return tree;
  const bytes = Uint8Array.from(atob(tree), (character) => character.charCodeAt(0));
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate"))).json();
}
