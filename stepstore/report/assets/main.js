// Showing the view that the address names, and keeping up with a store that is being written.
const WATCH_MILLISECONDS = 2000;
const withList = (show) => (view, still) => showWithList(view, still, (text) => show(view, text, still));
/** Each view's `show` draws it. It passes all that it waits for through `still`, which ends it if the address has changed. */
const VIEWS = {
  generations: { label: "Generations", exists: () => true, show: withList(showGeneration) },
  units: { label: "Probes and units", exists: () => runsWithUnits().length, show: showUnits },
  pair: { label: "Side by side", exists: () => store.runs.length > 1, show: withList(showSideBySide) },
  figures: { label: "Figures", exists: hasFigures, show: showFigures },
  runs: { label: "Runs", exists: () => true, show: showRuns },
};
let turns = 0;

function showFrame(name, view) {
  const tabs = Object.entries(VIEWS).filter(([, each]) => each.exists());
  if (document.querySelector("nav").textContent !== tabs.map(([, { label }]) => label).join("")) {
    document
      .querySelector("nav")
      .replaceChildren(
        ...tabs.map(([each, { label }]) => Object.assign(link({ view: each }, label), { id: `to-${each}` })),
      );
  }
  for (const tab of document.querySelectorAll("nav a")) tab.ariaCurrent = tab.id === `to-${name}` ? "page" : null;
  const isAbsent = Boolean(view.run) && !runNamed(view.run);
  byId("absent").hidden = !isAbsent;
  if (isAbsent)
    byId("absent").replaceChildren(
      `There is no run ${view.run} here. It may have been renamed or removed. `,
      link({ run: null, prompt: null, in: null, pane: null }, "Show the others."),
    );
  for (const part of document.querySelectorAll("[data-views]"))
    part.hidden = isAbsent || !part.dataset.views.split(" ").includes(name);
  document.body.dataset.pane = view.pane ?? (view.run ? "text" : "list");
  return !isAbsent;
}

async function showView() {
  const [view, turn] = [currentView(), ++turns];
  async function still(promise) {
    const result = await promise;
    if (turn !== turns) throw new Outdated();
    return result;
  }
  clearTimeout(nextAddress);
  const name = [view.view, document.body.dataset.firstView, "generations"].find((each) => VIEWS[each]?.exists?.());
  // The arrow keys go on working while only the step is being drawn anew.
  const subject = JSON.stringify([name, view.run, view.prompt, view.with]);
  if (subject !== document.body.subject) stepped = null;
  document.body.subject = subject;
  document.body.ariaBusy = true;
  const hasContent = showFrame(name, view);
  forgetHiddenPlaces();
  showFolds();
  try {
    if (hasContent) await still(VIEWS[name].show(view, still));
    restorePlaces();
    rememberPlaces();
  } catch (error) {
    if (turn !== turns) return;
    showTrouble(error);
  }
  document.body.ariaBusy = false;
}

const showTrouble = (error) => Object.assign(byId("trouble"), { hidden: false, textContent: error.message });

async function watch() {
  try {
    const found = await ask("runs", {});
    const hadFailed = !byId("trouble").hidden;
    byId("trouble").hidden = true;
    if (!turns || hadFailed || JSON.stringify(found) !== JSON.stringify(store)) {
      rememberPlaces();
      store = found;
      forgetFailures();
      drawRuns();
      showView();
    }
  } catch (error) {
    showTrouble(error);
  }
  if (!embedded) setTimeout(watch, WATCH_MILLISECONDS);
}

history.scrollRestoration = "manual";
addEventListener("popstate", () => turns && showView());
// Another width may show the list again, or wrap a text anew.
let width = innerWidth;
addEventListener("resize", () => {
  if (!turns || width === innerWidth) return;
  width = innerWidth;
  for (const box of scrollers) box.placed = null;
  showView();
});
watch();
