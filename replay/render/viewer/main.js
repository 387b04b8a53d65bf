// Draws the view that the address names, and again whenever that changes.

const showInControls = setUpControls();
/** @type {View | null} */
let drawn = null;
let overviewScroll = 0;

async function draw() {
  const [view, address] = [new View(), location.hash];
  const tree = view.session === null ? undefined : await treeOf(view.session);
  if (address !== location.hash) return;
  const [focused, before] = [document.activeElement?.id, drawn];
  if (before?.session === null) overviewScroll = scrollY;
  const parts = view.session === null ? overview(view) : sessionView(view, view.session, tree);
  const main = /** @type {HTMLElement} */ (document.getElementById("main"));
  main.replaceChildren(make("div", {}, parts));
  main.dataset.view = address;
  showInControls((drawn = view));
  if (before) moveOn(before, view, focused ?? "");
}

/** To what the click was for. Else the keyboard stays where it was.
 * @param {View} before @param {View} view @param {string} focused */
function moveOn(before, view, focused) {
  const isNarrowed = String([view.days, ...view.filters]) !== String([before.days, ...before.filters]);
  if (view.session !== before.session && view.session !== null) {
    scrollTo(0, 0);
    document.getElementById("Session")?.focus();
  } else if (view.session !== before.session) {
    scrollTo(0, overviewScroll);
    document.getElementById(`session.Session.${before.session}`)?.focus({ preventScroll: true });
  } else if (view.get("behind") !== before.get("behind") || (isNarrowed && focused.includes(".") && !/^(control|bar)\./.test(focused))) {
    jumpTo("Sessions");
  } else {
    document.getElementById(focused)?.focus({ preventScroll: true });
  }
}

addEventListener("hashchange", draw);
draw();
