// How scaling each head and MLP would change an outcome of a run's texts, from its stored effects.
const MOST_INFLUENTIAL = 8;
const outcomesOf = (run) => (embedded ? Object.keys(run.influences) : run.outcomes);

const showInfluence = pane("influence", async ({ run, outcome }, ask) => {
  const [map, { cells, mean, texts, note }] = [runNamed(run).maps.effect, await ask("influence", { run, outcome })];
  const cellOf = (at, row) => {
    const [[value, low, high], layer] = [cells[at][row], map.layers[at]];
    const unit = row === map.rows.length - 1 ? `mlp_effect:${layer}:0` : `head_effect:${layer}:${row}`;
    const text = signed(value) + (low === null ? "" : ` (${signed(low)} to ${signed(high)})`);
    return {
      value,
      text,
      mark: low > 0 || high < 0 ? "•" : "",
      changes: { unit },
      name: `layer ${layer}, ${map.rows[row]}`,
    };
  };
  const scale = drawMap(byId("influence").querySelector(".map"), map, cellOf);
  byId("influence").querySelector("p.quiet").textContent =
    `The predicted change of the mean of ${outcome}, which is ${mean.toPrecision(3)} over ${counted(texts, "text")}, for each unit of ` +
    `factor on a component. Red raises it, and blue lowers it. ${scale} A dot means that the 95% interval excludes 0, ` +
    `which 1 in 20 do by chance. Click a cell for the steps at which it most changes how likely a text is, whatever the outcome. ${note}`;
  const all = map.layers.flatMap((_, at) => map.rows.map((_, row) => cellOf(at, row)));
  const strongest = all
    .filter((cell) => cell.mark)
    .sort((a, b) => Math.abs(b.value) - Math.abs(a.value))
    .slice(0, MOST_INFLUENTIAL);
  const rows = strongest.map(({ name, text, changes }) => Object.assign(tableRow(link(changes, name), text), changes));
  byId("influential").replaceChildren(
    ...(rows.length ? [headerRow("The largest with a dot", `change of ${outcome}`), ...rows] : []),
  );
});

async function showInfluenceAnalysis(view, run, still) {
  const outcomes = run ? outcomesOf(run) : [];
  const outcome = outcomes.includes(view.outcome) ? view.outcome : outcomes[0];
  byId("outcome-title").hidden = !outcome;
  fillMenu(
    byId("outcome"),
    outcomes.map((each) => [each, each]),
    outcome,
  );
  await still(showInfluence(outcome && { run: run.name, outcome, isFinished: isFinished(run.name) }));
  markCell(byId("influence").querySelector(".map"), "unit");
  markCurrent(byId("influential").children, (row) => row.unit && row.unit === view.unit);
}

onChange("outcome", (outcome) => go({ outcome }));
