// The view of the runs: where each came from, and its settings.

function drawRuns() {
  const { runs, notes } = store;
  const sum = (count) => runs.reduce((total, run) => total + count(run), 0);
  const [total, held] = [sum((run) => run.total), sum((run) => run.generations?.length ?? run.total)];
  byId("summary").textContent = `${counted(runs.length, "run")}, ${counted(total, "generation")}.`;
  const sample = `To stay under 20 MB, this page holds a random sample of ${whole(held)} of the ${whole(total)} generations.`;
  const unfinished = runs
    .filter((run) => run.total < run.planned)
    .map(
      (run) =>
        `${run.name} is unfinished, with ${whole(run.total)} of ${counted(run.planned, "prompt")}. More appear as they are written.`,
    );
  byId("notes").replaceChildren(
    ...[...notes, ...(held < total ? [sample] : []), ...unfinished].map((note) => element("p", "note", note)),
  );
  byId("settings").replaceChildren(...runs.map(runCard));
}

function runCard(run) {
  const here = run.generations?.length < run.total ? ` (${whole(run.generations.length)} here)` : "";
  const listing = { view: "generations", in: run.name, q: null, run: null, prompt: null, pane: "list" };
  const sizes = element(
    "p",
    "quiet",
    link(listing, counted(run.total, "generation")),
    `${here}, ${counted(run.steps, "step")}`,
  );
  const facts = Object.entries(run.facts).map(([name, text]) => [
    name,
    name === "made from" && run.parent ? link({ run: run.parent, prompt: null }, text) : text,
  ]);
  return Object.assign(
    element("div", "run", element("h2", "", run.name), sizes, element("dl", "", ...definitions(facts))),
    { runName: run.name },
  );
}

function showRuns(view) {
  markCurrent(byId("settings").children, (card) => card.runName === view.run);
}
