// The whole state of the page is in the address, after the #. Every action changes it, and the page then follows.
const currentView = () => Object.fromEntries(new URLSearchParams(location.hash.slice(1)));

/** What each of these keys is about. It leaves the address when any of that changes. `at-` keys are scroll positions. */
const DEPENDS_ON = {
  step: ["prompt"],
  page: ["q", "in"],
  place: ["run"],
  "at-list": ["q", "in", "page"],
  "at-text": ["run", "prompt"],
  "at-both": ["run", "prompt", "with"],
  "at-analysis": ["run", "analysis"],
  "at-examples": ["run", "unit", "sign", "steps"],
  "at-figures": ["run"],
  "at-runs": ["run"],
};

function written(view) {
  const kept = Object.entries(view).filter(([, value]) => value !== null && value !== undefined && value !== "");
  return `#${String(new URLSearchParams(kept)).replaceAll("%2F", "/").replaceAll("%3A", ":")}`;
}

function addressOf(changes) {
  const view = currentView();
  const isChanged = (key) => key in changes && String(changes[key] ?? "") !== (view[key] ?? "");
  const outdated = Object.keys(DEPENDS_ON).filter((key) => DEPENDS_ON[key].some(isChanged));
  for (const key of outdated) delete view[key];
  return written({ ...view, ...changes });
}

/** Write into the address what the page shows already, such as a default or a scroll position. */
function amend(changes) {
  const address = written({ ...currentView(), ...changes });
  if (address !== location.hash) history.replaceState(history.state, "", address);
}

/** Change the view. Back skips a small change, and undoes all changes of one `series` together. */
function go(changes, { isSmall = false, series = null } = {}) {
  rememberPlaces();
  const address = addressOf(changes);
  const isReplaced = isSmall || address === location.hash || (series && history.state === series);
  history[isReplaced ? "replaceState" : "pushState"](series, "", address);
  return showView();
}

/** A link to another view, which can also be copied or opened in a new tab. `changes` may be a function. */
function link(changes, ...children) {
  const changesNow = typeof changes === "function" ? changes : () => changes;
  const made = element("a", "", ...children);
  const point = () => (made.href = addressOf(changesNow()));
  point();
  made.addEventListener("pointerdown", point);
  made.addEventListener("focus", point);
  made.addEventListener("click", (event) => {
    if (event.ctrlKey || event.metaKey || event.shiftKey) return;
    event.preventDefault();
    go(changesNow());
  });
  return made;
}

/** The changes that open a text from another view, with the list and the text scrolled to it. */
function opening({ run, prompt, step = null }) {
  const listed = { in: currentView().in ? run : null, page: null, "at-list": null };
  return { view: "generations", pane: "text", run, prompt, step, "at-text": null, ...listed };
}

// The key `flipped` lists the folded parts that the reader has opened, and the open ones that they have folded.
const flippedFolds = () => currentView().flipped?.split(",") ?? [];

function showFolds() {
  const flipped = flippedFolds();
  for (const fold of document.querySelectorAll("details"))
    fold.open = "open" in fold.dataset !== flipped.includes(fold.id);
}

document.addEventListener("click", (event) => {
  const id = event.target.closest("summary")?.parentElement.id;
  if (!id) return;
  event.preventDefault();
  const flipped = flippedFolds();
  amend({ flipped: String(flipped.includes(id) ? flipped.filter((each) => each !== id) : [...flipped, id]) });
  showFolds();
});
