// Spend over time, stacked by model. Its bars are links and its labels plain text, at any width.

const MAX_SERIES = 5;
const LEAST_BAR_PIXELS = 9;
/** Each keeps its colour in every view. */
const MAIN_MODELS = groupsOf(rowsIn([FIRST_DAY, LAST_DAY], new Map()), "model")
  .sort((one, other) => other.sums.cost - one.sums.cost || other.sums.tokens - one.sums.tokens)
  .slice(0, MAX_SERIES)
  .map(({ name }) => name);

/** Whole days, weeks from Monday, or months: the finest that leaves each bar room to be clicked.
 * @param {[string, string]} days
 * @returns {[unit: string, startOf: (day: string) => string]} */
function unitFor(days) {
  const room = (document.body.clientWidth - 70) / LEAST_BAR_PIXELS;
  if (lengthOf(days) <= room) return ["day", (day) => day];
  if (lengthOf(days) / 7 <= room) return ["week", (day) => later(day, -((new Date(day).getUTCDay() + 6) % 7))];
  return ["month", (day) => `${day.slice(0, 7)}-01`];
}

/** @param {View} view @param {number[]} rows @param {Sums} total */
function spendChart(view, rows, total) {
  const [unit, startOf] = unitFor(view.days);
  const [measure, title] = total.cost || !total.tokens ? ["cost", "Spend"] : ["tokens", "Tokens"];
  /** @param {Sums} sums */
  const show = (sums) => (measure === "cost" ? costOf(sums, "", needsFine(total)) : short(sums.tokens));
  const models = groupsOf(rows, "model").filter(({ sums }) => sums[measure]);
  const series = MAIN_MODELS.filter((name) => models.some((model) => model.name === name));

  const starts = data.days.map(startOf);
  /** @type {Map<string, [string, string]>} */
  const stretches = new Map();
  data.days.forEach((day, at) => {
    if (view.days[0] <= day && day <= view.days[1]) stretches.set(starts[at], [stretches.get(starts[at])?.[0] ?? day, day]);
  });
  const parts = split(rows, (row) => starts[facts.day[row]]);
  const totals = [...stretches.keys()].map((start) => sumsOf(parts.get(start) ?? []));
  const peak = totals.reduce((most, sums) => (sums[measure] > most[measure] ? sums : most));

  const model = valueFor("model");
  const bars = [...stretches].map(([start, days], at) => {
    const stack = split(parts.get(start) ?? [], (row) => String(series.includes(model(row)) ? MAIN_MODELS.indexOf(model(row)) : MAX_SERIES));
    const pieces = [...stack].sort().map(([colour, own]) =>
      make("i", { style: `height: ${(100 * sumsOf(own)[measure]) / (peak[measure] || 1)}%; background: var(--c${colour})` }),
    );
    const label = `${range(days)}: ${show(totals[at])}`;
    const href = parts.has(start) && view.with({ from: days[0], to: days[1] });
    return make("a", { href, title: label, "aria-label": label, id: `bar.${start}` }, pieces);
  });
  /** @param {number} colour */
  const swatch = (colour) => make("i", { style: `background: var(--c${colour})` });
  const legend = series.map((name) => make("a", { href: view.narrowedTo("model", name), class: "name" }, swatch(MAIN_MODELS.indexOf(name)), nameOf("model", name)));
  return card(
    `${title} by ${unit}`,
    make("div", { class: "axis" }, show(peak)),
    make("div", { class: "plot" }, bars),
    make("div", { class: "axis" }, make("span", {}, view.days[0]), bars.length > 1 && make("span", {}, view.days[1])),
    make("p", { class: "legend" }, legend, models.length > series.length && make("span", {}, swatch(MAX_SERIES), "others")),
  );
}
