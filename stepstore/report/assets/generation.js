// The view of the generations: one text in colours, and beside it one of its steps.
let drawnTexts = 0;

const showText = pane("detail", async (text, ask) => {
  const generation = await ask("generation", text);
  const asked = "target" in generation ? ` (${generation.target} asked for)` : "";
  byId("about").textContent =
    `${shortName(text.run)} #${text.prompt} · ${counted(generation.words, "word")}${asked} · ` +
    `${counted(generation.steps, "step")} · ${ENDINGS[generation.reason]}`;
  byId("asked").textContent = generation.asked;
  byId("columns").hidden = !generation.columns.length;
  byId("columns").lastElementChild.replaceChildren(...definitions(generation.columns));
  byId("cut").hidden = !generation.isCut;
  byId("cut").textContent =
    `Only the steps ${minus(String(generation.first + 1))} to ${whole(lastStep(generation))} are shown.`;
  drawTokens(byId("tokens"), generation, generation.first, lastStep(generation));
  byId("tokens").generation = generation;
  drawnTexts++;
  return generation;
});

const showColours = pane("colouring", async ({ text, colour, step }, ask) => {
  const { generation } = byId("tokens");
  const [kind, ...details] = colour.split(":");
  const colouring = await Promise.resolve(COLOURINGS[kind]({ text, generation, step, ask }, ...details)).catch(
    (error) => {
      if (!(error instanceof Outdated)) paintTokens(byId("tokens"), generation);
      throw error;
    },
  );
  const { start, values, scale } = colouring;
  paintTokens(byId("tokens"), generation, colouring);
  drawLegend(byId("legend"), colouring);
  // Only the first position of a prompt can be an outlier, and it would flatten all the rest.
  const points = scale.isCategorical
    ? []
    : values.map((value, at) => [start + at, scale.isOutlier?.(value) ? null : value]);
  byId("trace").hidden = !points.length;
  drawTrace(byId("trace"), points, "step", chooseStep);
});

/** The first step that meets the search's conditions on steps, or else step 0. */
async function searchedStep(query, text) {
  const conditions = stepConditions(query, [runNamed(text.run)]);
  const labels = conditions.length ? await ask("labels", text) : {};
  return stepThatMeets(labels, conditions, (term) => term.number !== null) ?? 0;
}

async function showGeneration(view, text, still) {
  const generation = await still(showText(text));
  if (!generation) byId("about").textContent = text ? "" : "No generation matches.";
  byId("step-card").hidden = !generation;
  if (!generation) return;
  const [run, steps] = [runNamed(text.run), { first: generation.first + 1, last: lastStep(generation) }];
  const step = clampStep(steps, view.step ?? (await still(searchedStep(view.q, text).catch(() => 0))));
  const options = colourOptions(run, generation);
  const colour = colouringOf(view.colour, run, options);
  showColourControls(run, options, colour);
  stepped = { ...steps, box: byId("text"), chart: byId("trace") };
  markStep(step);
  const coloured = showColours(
    generation.steps && { text, colour, step: colour.startsWith("head:") ? step : null, drawnTexts },
  );
  const stepShown = showStep(view, run, text, generation, step);
  // The legend takes its room from the text, so the text's place is exact only once that is drawn.
  if (byId("text").placed !== wantedOf(byId("text"))) scrollToPlace(byId("text"), view["at-text"]);
  await still(coloured);
  restorePlaces([byId("text")]);
  await still(stepShown);
}
