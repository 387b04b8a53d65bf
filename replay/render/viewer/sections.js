// The overview: spend, sessions, waste, errors, and the period before.

/** With no range of its own and nothing before it, the comparison is of so many last days. */
const RECENT_DAYS = 30;
const FINDINGS = [
  ["cache_miss", "Cache misses"],
  ["cache_miss_idle", "… after idling"],
  ["cache_miss_model_change", "… after a change of model"],
  ["cache_miss_other", "… of another cause"],
  ["loop", "Loops"],
  ["recovery", "Recovery from errors"],
];

/** @param {View} view */
function overview(view) {
  const rows = rowsIn(view.days, view.filters);
  if (!rows.length) return [FIRST_DAY && chips(view), make("section", {}, "No calls in this view.")];
  const all = { name: "", rows, sums: sumsOf(rows) };
  const parts = {
    Sessions: [sessionsCard(view, all)],
    Spend: [make("div", { class: "grid" }, [...CHOICES.keys(), "day"].map((key) => spendCard(view, all, key)))],
    Waste: [wasteCard(view, all)],
    Errors: errorCards(view, all),
    Comparison: comparison(view),
  };
  const jumps = Object.keys(parts).map((title) => {
    const button = make("button", { type: "button" }, title);
    button.onclick = () => jumpTo(title);
    return button;
  });
  return [
    chips(view),
    headline(view, all.sums),
    spendChart(view, rows, all.sums),
    make("nav", { "aria-label": "Sections" }, jumps),
    ...Object.entries(parts).flatMap(([title, cards]) => [make("h2", { id: title, tabindex: "-1" }, title), ...cards]),
  ];
}

/** @param {string} title */
function jumpTo(title) {
  document.getElementById(title)?.scrollIntoView();
  document.getElementById(title)?.focus();
}

/** @param {View} view @param {Sums} sums */
function headline(view, sums) {
  const earlier = periodBefore(view.days);
  const before = sumsOf(earlier[0] < data.heldFrom ? [] : rowsIn(earlier, view.filters));
  const isFine = needsFine(sums);
  return figures([
    ["Cost", costOf(sums, "", isFine), before.cost && change(sums, before) ? `${change(sums, before)} on the period before` : ""],
    ["Tokens", short(sums.tokens), sums.input_tokens ? `${percent(sums.cache_read_tokens, sums.input_tokens)} of input cached` : ""],
    ["Sessions", WHOLE.format(sums.sessions), "subagents included"],
    ["Prompts", WHOLE.format(sums.prompts), sums.prompts && sums.cost ? `${money(sums.cost / sums.prompts, isFine)} each` : ""],
    ["Waste", costOf(sums, "waste_", isFine), sums.cost ? `${percent(sums.waste_cost, sums.cost)} of spend` : ""],
    ["Errors", WHOLE.format(errorsIn(sums)), `${costOf(sums, "error_", isFine)} with recovery`],
  ]);
}

/** @param {Sums} sums */
function errorsIn(sums) {
  return sums.provider_errors + sums.tool_errors;
}

/** @param {View} view @param {string} key @returns {Column} */
function keyColumn(view, key) {
  return { title: heading(key), value: ({ name }) => nameOf(key, name), link: ({ name }) => view.narrowedTo(key, name), isName: true };
}

/** @param {View} view @param {Group} all @param {string} key */
function spendCard(view, all, key) {
  /** @type {Column[]} */
  const columns = [
    keyColumn(view, key),
    countColumn("Prompts", "prompts"),
    { title: "Tokens", value: ({ sums }) => sums.tokens, show: ({ sums }) => short(sums.tokens), isSpare: true },
    costColumn("Waste", all.sums, "waste_", true),
    costColumn("Cost", all.sums),
  ];
  return card(`By ${words(key)}`, table(view, key, columns, groupsOf(all.rows, key), all, key === "day" ? "Day" : "Cost"));
}

/** The sessions behind a finding, a tool's failures or a kind of error, if one was clicked.
 * @param {View} view @param {Group} all
 * @returns {{title: string, rows: number[], column: Column} | null} */
function lensOf(view, all) {
  const [key, ...rest] = (view.get("behind") ?? "").split(":");
  const name = rest.join(":");
  const finding = FINDINGS.find(([head]) => key === "waste" && head === name);
  if (finding) {
    const rows = all.rows.filter((row) => facts.sums[`${name}_calls`][row]);
    return { title: words(name), rows, column: costColumn(heading(name), all.sums, `${name}_`) };
  }
  if (key !== "tool" && key !== "error_kind") return null;
  const [value, count] = [valueFor(key), key === "tool" ? "tool_errors" : "provider_errors"];
  const rows = all.rows.filter((row) => value(row) === name && facts.sums[count][row]);
  return { title: `${key === "tool" ? name : words(name)} errors`, rows, column: countColumn("Failed", count, false) };
}

/** @param {View} view @param {Group} all */
function sessionsCard(view, all) {
  const lens = lensOf(view, all);
  const [day, { id, keys }] = [valueFor("day"), data.sessions];
  /** @type {Column[]} */
  const named = [
    { title: "Session", value: ({ name }) => id[Number(name)], link: ({ name }) => view.with({ session: id[Number(name)], open: null }), isName: true },
    { title: "Last day", value: ({ rows }) => rows.map(day).sort().at(-1) ?? "", isName: true, isSpare: true },
    ...["user", "repo"].filter((key) => CHOICES.has(key)).map((key, at) => ({
      title: heading(key), value: (/** @type {Group} */ { name }) => keys[key][Number(name)] ?? "", isName: true, isSpare: at > 0,
    })),
  ];
  if (lens) {
    const total = { ...all, sums: sumsOf(lens.rows) };
    const back = make("p", { class: "chips" }, make("a", { href: view.with({ behind: null }) }, "Show all sessions"));
    return card(`Sessions with ${lens.title}`, back, table(view, "lens", [...named, lens.column], groupsOf(lens.rows, "session"), total, lens.column.title));
  }
  const errors = { title: "Errors", value: (/** @type {Group} */ { sums }) => errorsIn(sums), show: (/** @type {Group} */ { sums }) => WHOLE.format(errorsIn(sums)), isSpare: true };
  const columns = [...named, countColumn("Calls", "calls"), errors, costColumn("Waste", all.sums, "waste_", true), costColumn("Cost", all.sums)];
  return card("By session", table(view, "session", columns, groupsOf(all.rows, "session"), all, "Cost"));
}

/** @param {View} view @param {Group} all */
function wasteCard(view, { rows, sums }) {
  const titles = Object.fromEntries(FINDINGS);
  const groups = FINDINGS.filter(([head, title]) => sums[`${head}_calls`] || !title.startsWith("…")).map(([name]) => ({ name, rows, sums }));
  /** @param {Group} group */
  const cost = ({ name }) => sums[`${name}_cost`];
  /** @type {Column[]} */
  const columns = [
    { title: "Finding", value: ({ name }) => titles[name], link: ({ name }) => (sums[`${name}_calls`] ? view.with({ behind: `waste:${name}` }) : undefined), isName: true },
    { title: "Calls", value: ({ name }) => sums[`${name}_calls`], show: ({ name }) => WHOLE.format(sums[`${name}_calls`]), isSpare: true },
    { title: "Of spend", value: cost, show: (group) => (cost(group) ? percent(cost(group), sums.cost) : "") },
    { title: "Cost", value: cost, show: (group) => (!cost(group) && sums[`${group.name}_calls`] && sums.waste_unpriced_tokens ? "unpriced" : costOf(sums, `${group.name}_`, needsFine(sums))) },
  ];
  const note = make("p", { class: "note" }, "A call may stand under several findings. The total counts it once.");
  return card("What may have been wasted", table(view, "waste", columns, groups, { name: "waste", rows, sums }, null), note);
}

/** @param {View} view @param {Group} all */
function errorCards(view, all) {
  /** @param {string} key @param {string} count @returns {Column} */
  const leading = (key, count) => ({ ...keyColumn(view, key), link: ({ name, sums }) => (sums[count] ? view.with({ behind: `${key}:${name}` }) : undefined) });
  const failed = countColumn("Failed", "provider_errors", false);
  const ofModels = [keyColumn(view, "model"), countColumn("Calls", "model_calls"), failed, shareColumn("Rate", "provider_errors", "model_calls", true), costColumn("With recovery", all.sums, "error_")];
  const ofKinds = [leading("error_kind", "provider_errors"), failed, countColumn("Recovered", "recovered", false)];
  const ofTools = [leading("tool", "tool_errors"), countColumn("Runs", "tool_calls"), countColumn("Failed", "tool_errors", false), shareColumn("Rate", "tool_errors", "tool_calls")];
  /** @param {string} key @param {string} count */
  const some = (key, count) => groupsOf(all.rows, key).filter(({ sums }) => sums[count]);
  const cards = [
    card("Errors by model", table(view, "failing", ofModels, some("model", "model_calls"), all, "Failed")),
    all.sums.provider_errors > 0 && card("Provider errors", table(view, "kinds", ofKinds, some("error_kind", "provider_errors"), all, "Failed")),
    all.sums.tool_calls > 0 && card("Tools", table(view, "tools", ofTools, some("tool", "tool_calls"), all, "Failed")),
  ];
  return [make("div", { class: "grid" }, cards)];
}

/** @param {View} view */
function comparison(view) {
  const isAll = view.isWhole && data.days[0] >= FIRST_DAY && lengthOf(view.days) > RECENT_DAYS;
  /** @type {[string, string]} */
  const days = isAll ? [later(LAST_DAY, 1 - RECENT_DAYS), LAST_DAY] : view.days;
  const before = periodBefore(days);
  const [now, then] = [days, before].map((period) => rowsIn(period, view.filters));
  /** @param {[string, string]} period */
  const linked = (period) => (period[0] < FIRST_DAY ? range(period) : make("a", { href: view.with({ from: period[0], to: period[1] }) }, range(period)));
  const told = make("p", { class: "note" }, linked(days), ", against ", linked(before), ".");
  if (before[0] < data.heldFrom) return [make("section", {}, told, `They cannot be compared: this page has nothing before ${data.heldFrom}.`)];
  if (!then.length) return [make("section", {}, told, "There are no calls in the period before.")];
  const keys = [...CHOICES].filter(([key, names]) => key === "model" || (names.length > 1 && !["project", "branch"].includes(key)));
  return [told, make("div", { class: "grid" }, keys.map(([key]) => changeCard(view, key, days, now, then)))];
}

/** @param {View} view @param {string} key @param {[string, string]} days @param {number[]} now @param {number[]} then */
function changeCard(view, key, days, now, then) {
  const [groups, earlier] = [now, then].map((rows) => split(rows, valueFor(key)));
  const total = { name: "", rows: now, sums: sumsOf(now) };
  /** @param {Group} group */
  const was = (group) => sumsOf(group === total ? then : (earlier.get(group.name) ?? []));
  const names = [...new Set([...groups.keys(), ...earlier.keys()])];
  /** @type {Column[]} */
  const columns = [
    { ...keyColumn(view, key), link: ({ name, rows }) => (rows.length ? view.with({ from: days[0], to: days[1], [`only.${key}`]: name }) : undefined) },
    { title: "Before", value: (group) => was(group).cost, show: (group) => costOf(was(group), "", needsFine(total.sums)), isSpare: true },
    costColumn("Cost", total.sums),
    { title: "Change", value: (group) => group.sums.cost - was(group).cost, show: (group) => change(group.sums, was(group)) },
  ];
  const rows = names.map((name) => ({ name, rows: groups.get(name) ?? [], sums: sumsOf(groups.get(name) ?? []) }));
  return card(`Change by ${words(key)}`, table(view, `change.${key}`, columns, rows, total, "Cost"));
}
