// The range and the filters: as controls, and as a line that says what is in force.

/** The keys that tell anything apart here, each with its values. */
const CHOICES = (() => {
  const rows = rowsIn([FIRST_DAY, LAST_DAY], new Map());
  const values = data.keys.map((key) => /** @type {const} */ ([key, [...split(rows, valueFor(key)).keys()].sort()]));
  const [project, repo] = [valueFor("project"), valueFor("repo")];
  const isRepeat = rows.every((row) => [repo(row), repo(row).split("/").at(-1)].includes(project(row)));
  const telling = values.filter(([key, names]) => (key === "agent" ? names.length > 1 : names.some(Boolean)));
  return new Map(telling.filter(([key]) => key !== "project" || !isRepeat));
})();

/** Makes the controls once, so that typing in one is never broken off.
 * @returns {(view: View) => void} Sets them to a view. */
function setUpControls() {
  const form = /** @type {HTMLFormElement} */ (document.getElementById("controls"));
  /** @param {Change} change */
  const go = (change) => void (location.hash = new View().with(change));
  const dates = ["from", "to"].map((name) => {
    const input = make("input", { type: "date", name, min: FIRST_DAY, max: LAST_DAY });
    input.onchange = () => input.validity.valid && go({ [name]: input.value || null });
    return input;
  });
  const selects = [...CHOICES].filter(([, names]) => names.length > 1).map(([key, names]) => {
    const select = make("select", { name: key }, make("option", {}, "All"), names.map((name) => make("option", {}, nameOf(key, name))));
    select.onchange = () => go({ [`only.${key}`]: names[select.selectedIndex - 1] ?? null });
    return { key, names, select };
  });
  if (FIRST_DAY && data.opens === null) {
    for (const control of [...dates, ...selects.map(({ select }) => select)]) {
      control.id = `control.${control.tagName}.${control.name}`;
      form.append(make("div", {}, make("label", { for: control.id }, heading(control.name)), control));
    }
  }
  form.onsubmit = (event) => event.preventDefault();
  return (view) => {
    dates.forEach((input, at) => input.value !== view.days[at] && (input.value = view.days[at]));
    for (const { key, names, select } of selects) select.selectedIndex = names.indexOf(view.filters.get(key) ?? "\0") + 1;
  };
}

/** @param {View} view */
function chips(view) {
  /** @type {[string, Change][]} */
  const inForce = [...view.filters].map(([key, value]) => [`${words(key)}: ${nameOf(key, value)}`, { [`only.${key}`]: null }]);
  if (!view.isWhole) inForce.unshift([range(view.days), { from: null, to: null }]);
  const links = inForce.map(([text, undo]) => make("a", { href: view.with(undo), class: "name", "aria-label": `Remove ${text}` }, `${text} ×`));
  const hint = make("span", { class: links.length ? "note" : "note hint" }, links.length ? "Showing only" : "Click a bar or a row to narrow everything.");
  return make("p", { class: "chips" }, hint, links);
}
