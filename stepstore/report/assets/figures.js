// The view of the figures. A report and a study have theirs in the page, and the explorer draws those of a run.
const drawsFigures = !byId("figures-run").hidden;
const runsWithFigures = () =>
  store.runs.filter((run) => run.maps.dla || run.baseline || store.runs.some((each) => each.baseline === run.name));
const hasFigures = () => (drawsFigures ? runsWithFigures().length : byId("figures").children.length);
const sectionTitles = () => [...byId("figures").querySelectorAll("h2")];

// The server renders these with the template of a report's sections, which escapes all stored text.
const drawFigures = pane("figure-pane", async ({ run }, ask) => {
  if (!run) return;
  byId("figures").replaceChildren(element("p", "quiet", "Drawing the figures of this run."));
  byId("figures").innerHTML = await ask("figures", { run });
});

async function showFigures(view, still) {
  const runs = drawsFigures ? runsWithFigures() : [];
  const run = runs.find((each) => each.name === view.run) ?? runs[0];
  fillMenu(byId("figures-run"), runOptions(runs), run?.name);
  await still(drawFigures({ run: run?.name, isFinished: isFinished(run?.name) }));
  showFolds();
  fillMenu(
    byId("contents"),
    [["", "Go to a section"], ...sectionTitles().map((title, at) => [at, title.textContent])],
    "",
  );
  byId("contents").hidden = sectionTitles().length < 2;
  // A place can be found only once the pictures above it have their sizes.
  await still(Promise.allSettled([...byId("figures").querySelectorAll("img")].map((image) => image.decode())));
}

onChange("figures-run", switchRun);
onChange("contents", (at) => {
  const title = sectionTitles()[at];
  if (title) go({ "at-figures": `${landmarksIn(byId("figures")).indexOf(title)}_0` });
});
