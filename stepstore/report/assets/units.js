// The view of probes and units: an analysis of a run, and beside it the texts in which one unit is highest or lowest.
const ANALYSES = {
  probes: {
    label: "Probes of the step",
    isIn: (run) => (embedded ? run.probes : run.canBeProbed),
    show: showProbeAnalysis,
  },
  influence: { label: "Influence", isIn: (run) => outcomesOf(run).length, show: showInfluenceAnalysis },
};
const analysesOf = (run) => Object.keys(ANALYSES).filter((name) => ANALYSES[name].isIn(run));
const runsWithUnits = () => store.runs.filter((run) => analysesOf(run).length || (run.units ?? run.sites).length);

const showExamples = pane("unit-examples", async ({ run, unit, sign, steps }, ask) => {
  const parsed = parseUnit(unit.split(":"));
  byId("example-list").replaceChildren();
  byId("examples-note").textContent = "Reading this unit at every step of the run.";
  const { items, among } = await ask("examples", { run, ...parsed, sign, steps });
  const rows = items.map(({ prompt, step, value, around }) => {
    const [before, token, after] = around.map((text) => text.replaceAll("\n", "↵"));
    const title = element("div", "quiet", element("b", "", signed(value)), ` · #${prompt}, step ${step}`);
    const text = element("div", "text", before, element("mark", "", token), element("span", "quiet", after));
    return tableRow(
      link(
        () => ({ ...opening({ run, prompt, step }), colour: `unit:${unit}`, place: currentView().place }),
        title,
        text,
      ),
    );
  });
  byId("example-list").replaceChildren(...rows);
  byId("examples-note").textContent =
    `${siteOf(runNamed(run), parsed.site).meaning} Here is the ${sign} step of each text, among ` +
    `${embedded ? "this page's" : "all"} ${counted(among, "generation")}. The token that it read is marked.`;
});

function showUnit(view, run) {
  const parsed = parseUnit((view.unit ?? "").split(":"));
  const isShown = hasUnit(run, parsed);
  byId("no-unit").hidden = isShown;
  byId("unit-title").hidden = !isShown;
  if (!isShown) return showExamples(null);
  // By default prompts count only where there is little else, as in a harvested corpus.
  const [sign, steps] = [view.sign ?? "highest", view.steps ?? (run.steps > run.total ? "generated" : "all")];
  byId("unit-name").textContent = unitName(run, parsed);
  byId("signs").replaceChildren(
    ...["highest", "lowest"].map((each) => button(each === sign, () => go({ sign: each }), each)),
  );
  if (run.hasPrompts)
    byId("signs").append(
      button(steps === "all", () => go({ steps: steps === "all" ? "generated" : "all" }), "with the prompts"),
    );
  return showExamples({ run: run.name, unit: view.unit, sign, steps, isFinished: isFinished(run.name) });
}

async function showUnits(view, still) {
  const runs = runsWithUnits();
  const run = [(each) => each.name === view.run, (each) => each.parent === view.run, () => true]
    .map((test) => runs.find(test))
    .find(Boolean);
  const names = analysesOf(run);
  // Probing takes a while, so the explorer does not begin it for a reader who came to see a unit's examples.
  const isDeferred = !embedded && view.unit && !view.analysis && names[0] === "probes";
  const analysis = names.includes(view.analysis) ? view.analysis : isDeferred ? null : names[0];
  amend({ analysis });
  fillMenu(byId("units-run"), runOptions(runs), run.name);
  byId("analyses").replaceChildren(
    ...names.map((name) => button(name === analysis, () => go({ analysis: name }), ANALYSES[name].label)),
  );
  byId("no-analysis").hidden = Boolean(analysis);
  byId("no-analysis").textContent = names.length
    ? "Click the button above to fit a probe to each site and layer. That takes a while."
    : "This run has nothing to probe. Its units can colour a text.";
  const examples = still(showUnit(view, run)).then(() => restorePlaces([byId("examples")]));
  await Promise.all([
    examples,
    ...Object.entries(ANALYSES).map(([name, { show }]) => show(view, name === analysis && run, still)),
  ]);
}

onChange("units-run", switchRun);
