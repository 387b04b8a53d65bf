// Numbers and names for people to read.

const WHOLE = new Intl.NumberFormat("en-US");
const CENTS = new Intl.NumberFormat("en-US", { style: "currency", currency: "USD" });
const FINE = new Intl.NumberFormat("en-US", { style: "currency", currency: "USD", minimumFractionDigits: 4 });
const SHORT = new Intl.NumberFormat("en-US", { notation: "compact", minimumFractionDigits: 1, maximumFractionDigits: 1 });

/** @param {number} count */
function short(count) {
  return (count < 1000 ? WHOLE : SHORT).format(count);
}

/** @param {number} units @param {boolean} isFine */
function money(units, isFine = false) {
  const [dollars, format, least] = [units / data.unitsADollar, isFine ? FINE : CENTS, isFine ? 0.0001 : 0.01];
  return dollars > 0 && dollars < least / 2 ? `<${format.format(least)}` : format.format(dollars);
}

/** Unpriced tokens are never shown as free.
 * @param {Sums} sums
 * @param {string} head It begins the names of the sums, as `loop_` does. */
function costOf(sums, head = "", isFine = false) {
  const [cost, unpriced] = [sums[`${head}cost`], sums[`${head}unpriced_tokens`]];
  if (unpriced && !cost) return "unpriced";
  return `${cost && sums.estimated_tokens ? "~" : ""}${money(cost, isFine)}${unpriced ? "+" : ""}`;
}

/** Small change needs more digits. @param {Sums} total */
function needsFine(total) {
  return total.cost > 0 && total.cost < data.unitsADollar;
}

/** @param {number} part @param {number} whole */
function percent(part, whole) {
  return whole ? `${((100 * part) / whole).toFixed(1)}%` : "";
}

/** How the cost has changed. Empty if either side is all unpriced.
 * @param {Sums} now @param {Sums} before */
function change(now, before) {
  if ([now, before].some((sums) => sums.unpriced_tokens && !sums.cost)) return "";
  if (!before.cost) return now.cost ? "new" : "";
  const points = Math.round(Math.abs(now.cost / before.cost - 1) * 100);
  return `${now.cost < before.cost && points ? "−" : "+"}${WHOLE.format(points)}%`;
}

/** @param {number} count @param {string} noun */
function plural(count, noun) {
  return `${WHOLE.format(count)} ${noun}${count === 1 ? "" : noun.endsWith("s") ? "es" : "s"}`;
}

/** @param {number} milliseconds */
function duration(milliseconds) {
  const units = /** @type {const} */ ([[864e5, "d"], [36e5, "h"], [6e4, "m"], [1e3, "s"]]);
  const unit = units.find(([size]) => milliseconds >= size);
  return unit ? `${(milliseconds / unit[0]).toFixed(1)}${unit[1]}` : `${milliseconds}ms`;
}

/** @param {string} key */
function words(key) {
  return key.replaceAll("_", " ");
}

/** @param {string} key */
function heading(key) {
  return words(key).replace(/^./, (letter) => letter.toUpperCase());
}

/** @param {string} key @param {string} value */
function nameOf(key, value) {
  return value || `(no ${words(key)})`;
}

/** @param {[string, string]} days */
function range([first, last]) {
  return first === last ? first : `${first} to ${last}`;
}
