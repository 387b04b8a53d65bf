for (const heading of document.querySelectorAll(".sortable th")) {
  heading.addEventListener("click", () => {
    const table = heading.closest("table");
    const descending = heading.getAttribute("aria-sort") !== "descending";
    for (const other of table.querySelectorAll("th")) other.removeAttribute("aria-sort");
    heading.setAttribute("aria-sort", descending ? "descending" : "ascending");
    const key = (row) => {
      const cell = row.cells[heading.cellIndex];
      return cell.dataset.value ?? cell.textContent;
    };
    const ascending = (a, b) => (isNaN(a - b) ? a.localeCompare(b) : a - b);
    const rows = [...table.tBodies[0].rows];
    rows.sort((a, b) => ascending(key(a), key(b)) * (descending ? -1 : 1));
    table.tBodies[0].append(...rows);
  });
}

// pygal describes each bar in <desc>, and a browser shows <title> on hover.
for (const bar of document.querySelectorAll("svg .bar")) {
  const series = bar.closest(".series").getAttribute("class").match(/color-\d+/)[0];
  const parts = [
    bar.querySelector(".x_label"),
    bar.closest("section").querySelector(`.legend .${series}`),
    bar.querySelector(".value"),
  ];
  const title = document.createElementNS(bar.namespaceURI, "title");
  title.textContent = parts.filter(Boolean).map((part) => part.textContent).join(" · ");
  bar.prepend(title);
}
