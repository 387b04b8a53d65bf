// One session: its prompts, and in each its calls, tools and subagents, with costs rolled up.

const AMOUNTS = ["tokens", "cost", "unpriced_tokens", "calls", "errors", "cache_misses", "loop_calls"];
const CHILDREN_AT_A_TIME = 300;

/** @typedef {{at: number, children: Branch[], sums: Sums, isShown: boolean}} Branch A row of a tree, with all below it. */

/** Only what the view's range and filters keep is added up.
 * @param {View} view @param {Columns} tree */
function grown(view, tree) {
  /** @param {number} at */
  const isKept = (at) => {
    const day = data.days[tree.day[at]];
    /** @param {string} key */
    const value = (key) => (key in facts.named ? tree[key][at] : data.sessions.keys[key][tree.session[at]]) ?? "";
    return view.days[0] <= day && day <= view.days[1] && [...view.filters].every(([key, wanted]) => value(key) === wanted);
  };
  /** @type {Branch[]} */
  const branches = tree.kind.map((_, at) => {
    const isShown = isKept(at);
    return { at, children: [], isShown, sums: Object.fromEntries(AMOUNTS.map((name) => [name, isShown ? tree[name][at] : 0])) };
  });
  for (const branch of branches) if (tree.above[branch.at] !== null) branches[branch.at - tree.above[branch.at]].children.push(branch);
  /** @param {Branch} branch */
  const addUp = (branch) => {
    branch.children = branch.children.filter(addUp);
    for (const child of branch.children) for (const name of AMOUNTS) branch.sums[name] += child.sums[name];
    return (branch.isShown ||= branch.children.length > 0);
  };
  const root = branches[tree.above.indexOf(null)];
  addUp(root);
  return root;
}

/** @param {View} view @param {number} session @param {Columns | undefined} tree */
function sessionView(view, session, tree) {
  const { id, keys } = data.sessions;
  const isAlone = data.opens !== null;
  const command = make("code", {}, `replay show ${id[session]}`);
  const top = [
    !isAlone && make("p", {}, make("a", { href: view.with({ session: null, open: null }), id: "back" }, "← All sessions")),
    make("h2", { id: "Session", tabindex: "-1" }, `Session ${data.sessions.session[session]}`),
    make("p", { class: "note" }, [...new Set(Object.values(keys).map((values) => values[session]))].filter(Boolean).join(" · ")),
    (view.filters.size > 0 || !view.isWhole) && chips(view),
  ];
  const root = tree && grown(view, tree);
  if (!tree || !root?.isShown) return [...top, make("section", {}, "It has no calls in this view. ", command, " shows it whole.")];
  const sums = root.sums;
  const heads = ["Step", "Time", "Context", "Cost"].map((title, at) => make("th", { scope: "col", class: ["name", "spare", "spare", ""][at] }, title));
  const body = new TreeRows(view, tree, root, id[session]).below(root, 0);
  const total = make("tr", {}, make("td", { class: "name" }, "Total"), make("td", { class: "spare" }), make("td", { class: "spare" }), make("td", {}, costOf(sums, "", needsFine(sums))));
  const isCut = tree.kind.includes("left out");
  return [
    ...top,
    figures([
      ["Cost", costOf(sums, "", needsFine(sums))],
      ["Tokens", short(sums.tokens)],
      ["Calls", WHOLE.format(sums.calls), [sums.cache_misses && plural(sums.cache_misses, "cache miss"), sums.loop_calls && `${WHOLE.format(sums.loop_calls)} in loops`].filter(Boolean).join(", ")],
      ["Errors", WHOLE.format(sums.errors)],
    ]),
    card("Prompts", make("table", { class: "tree" }, make("thead", {}, make("tr", {}, heads)), make("tbody", {}, body), make("tfoot", {}, total))),
    make("p", { class: "note" }, isCut ? "Its calls were left out to keep this file small. " : "", command, isCut ? " shows them." : " shows it with its text, where its files are."),
  ];
}

class TreeRows {
  /** @param {View} view @param {Columns} tree @param {Branch} root @param {string} id */
  constructor(view, tree, root, id) {
    this.view = view;
    this.tree = tree;
    this.id = id;
    this.isFine = root.sums.cost < 10 * data.unitsADollar;
    const only = root.children.length === 1 ? String(root.children[0].at) : "";
    this.open = new Set((view.get("open") ?? only).split(".").filter(Boolean));
  }

  /** @param {Branch} branch @param {number} depth @returns {HTMLElement[]} */
  below(branch, depth) {
    const name = `rows.${this.id}.${branch.at}`;
    const shown = Math.max(Number(this.view.get(name)) || 0, CHILDREN_AT_A_TIME);
    const rows = branch.children.slice(0, shown).flatMap((child) => this.rowsOf(child, depth));
    if (branch.children.length <= shown) return rows;
    const more = make("a", { id: name, href: this.view.with({ [name]: String(shown * 2) }) }, `Show more of the other ${WHOLE.format(branch.children.length - shown)}`);
    return [...rows, this.row("", depth, [more], "", "", "")];
  }

  /** A prompt or a subagent opens on a click. All else is open.
   * @param {Branch} branch @param {number} depth */
  rowsOf(branch, depth) {
    const { at, sums, children } = branch;
    const [tree, kind] = [this.tree, this.tree.kind[at]];
    if (kind === "left out") return [];
    const isTop = kind === "prompt" && depth === 0;
    const folds = (isTop || kind === "subagent") && children.length > 0;
    const isOpen = !folds || this.open.has(String(at));
    const toggled = isOpen ? [...this.open].filter((other) => other !== String(at)) : [...this.open, at];
    const label = kind === "tool" || kind === "side_call" ? tree.name[at] ?? kind : `${kind} ${tree.number[at] ?? tree.name[at]}`;
    const title = folds ? make("a", { id: `step.${at}`, href: this.view.with({ open: toggled.join(".") }), "aria-expanded": String(isOpen) }, label) : label;
    const detail = folds ? [tree.clock[at], plural(sums.calls, "call")].filter(Boolean).join(", ") : kind === "tool" || kind === "prompt" ? "" : tree.model[at];
    const parts = [title, detail && make("small", {}, detail), ...this.flags(branch, isOpen), ...this.texts(at, isOpen)];
    const cost = sums.tokens || sums.cost ? costOf(sums, "", this.isFine) : "";
    const own = this.row(kind, depth, parts, duration(tree.took[at]), tree.context[at] ? short(tree.context[at]) : "", cost);
    if (!isOpen) return [own];
    const isCut = children.some((child) => tree.kind[child.at] === "left out");
    const command = make("code", {}, `replay show ${this.id}${isTop ? ` --prompt ${tree.number[at]}` : ""}`);
    return [own, ...(isCut ? [this.row("", depth + 1, ["Its calls: ", command], "", "", "")] : this.below(branch, depth + 1))];
  }

  /** @param {Branch} branch @param {boolean} isOpen */
  flags({ at, sums }, isOpen) {
    const tree = this.tree;
    const state = [tree.state[at], tree.state[at] === "failed" && tree.error_kind[at]].filter(Boolean).join(": ");
    const own = [tree.cache_miss[at] && `cache miss: ${tree.cache_miss[at]}`, tree.loop_calls[at] && "loop"];
    const inside = [sums.errors && plural(sums.errors, "error"), sums.cache_misses && plural(sums.cache_misses, "cache miss"), sums.loop_calls && "loop"];
    return [state, ...(isOpen ? own : inside)].filter(Boolean).map((flag) => make("span", { class: "flag" }, words(flag)));
  }

  /** @param {number} at @param {boolean} isOpen */
  texts(at, isOpen) {
    const { kind, input, output, error, summary, state } = this.tree;
    if (!input) return [];
    /** @param {string | null} text @param {string} classes */
    const said = (text, classes = "") => text && make("div", { class: `said ${classes} ${isOpen ? "" : "short"}` }, text);
    if (kind[at] !== "tool") return [said(input[at], "asked"), !(kind[at] === "prompt" && isOpen) && said(output[at]), said(error[at], "bad")];
    if (!input[at] && !output[at]) return [];
    const isFailed = state[at] === "failed";
    const line = make("summary", {}, (summary[at] ?? "result").slice(0, 200));
    return [make("details", { open: isFailed && "" }, line, said(input[at], "asked"), said(output[at], isFailed ? "bad" : ""))];
  }

  /** @param {string} kind @param {number} depth @param {Child[]} parts @param {string} time @param {string} context @param {string} cost */
  row(kind, depth, parts, time, context, cost) {
    const cells = [make("td", { class: "name", style: `--depth: ${depth}` }, parts), ...[time, context].map((text) => make("td", { class: "spare" }, text))];
    return make("tr", { class: kind }, cells, make("td", {}, cost));
  }
}
