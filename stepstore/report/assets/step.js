// One step: its labels and features, its maps, its alternatives, its logit lens and its attention.
const NEARBY = 5;

function stepTitle(generation, step) {
  const [read, chosen] = [step - 1, step].map((each) => quoted(tokenName(generation, each) ?? ""));
  return `Step ${step}: read ${read}, ${step < 0 ? "and then came" : "chose"} ${chosen}`;
}

function showStep(view, run, text, generation, step) {
  const at = step - generation.first;
  const scores =
    generation.p[at] === null
      ? ""
      : ` · probability ${percent(generation.p[at])}, logit ${minus(generation.logit[at]?.toFixed(2) ?? "")}`;
  byId("token").textContent = generation.steps ? stepTitle(generation, step) + scores : "This generation has no steps.";
  showNearby(generation, step);
  const question = generation.steps ? { ...text, step } : null;
  const layer = run.layers.includes(Number(view.layer)) ? Number(view.layer) : run.layers[0];
  const effects = runsWithMap("effect", run).map((each) => each.total);
  const marked = (kind) => () => markCell(byId(kind).querySelector(".map"), "colour");
  return Promise.all([
    showLabels(question && (run.stepLabels.length || view.colour?.startsWith("label:")) && text).then(writeLabels),
    showFeatures(run.sites.some((site) => site.isDerived) && question),
    showDla(question).then(marked("dla")),
    showEffects(effects.length && question && { ...question, effects }).then(marked("effect")),
    showAlternatives(question),
    showLens(run.hasLens && question),
    showAttention(run.hasAttention && question && { ...question, layer }).then(markHead),
  ]);
}

/** Where letters join, a token may have no width in the text. So the tokens around the step get buttons. */
function showNearby(generation, step) {
  const moves = Array.from({ length: 2 * NEARBY + 1 }, (_, at) => at - NEARBY);
  const buttons = moves
    .filter((move) => step + move > generation.first && step + move <= lastStep(generation))
    .map((move) => {
      const made = element("button", "", quoted(tokenName(generation, step + move)));
      made.dataset.move = move;
      return made;
    });
  byId("nearby").hidden = !byId("tokens").matches(".joining");
  byId("nearby").replaceChildren(...buttons);
}

const showLabels = pane("step-labels", (text, ask) => ask("labels", text));

function writeLabels(labels) {
  const atStep = Object.entries(labels || {}).map(([name, changes]) => [name, labelAt(changes, stepped?.step)]);
  const said = atStep.filter(([name, label]) => label && !(name === "in_template" && label === "False"));
  byId("labels").textContent = said.map(([name, label]) => `${name}: ${label}`).join(" · ");
}

const showFeatures = pane("features", async (question, ask) => {
  const run = runNamed(question.run);
  const lines = (await ask("features", question)).map(({ site, layer, largest: units }) => {
    const { widths, classes } = siteOf(run, site);
    const named = (unit) => (widths[0] > 1 ? `${classes?.[unit] ?? `#${unit}`} ` : "");
    const links = units.map(([unit, value]) =>
      link({ colour: `unit:${site}:${layer}:${unit}` }, named(unit) + signed(value)),
    );
    return element(
      "p",
      "",
      element("span", "quiet", `${site}, layer ${layer}: `),
      ...(links.length ? links : ["none is active"]),
    );
  });
  byId("feature-list").replaceChildren(...(lines.length ? lines : [element("p", "quiet", NEEDS_EXPLORER)]));
});

const needed = ({ run }, what) =>
  runNamed(run).lacksWeights ? "the weights, which this run was exported without" : `a run with ${what}`;

const mapPane = (kind) =>
  pane(kind, async ({ run, prompt, step }, ask) => {
    const [box, note] = [byId(kind).querySelector(".map"), byId(kind).querySelector("p.quiet")];
    if (!runsWithMap(kind, runNamed(run)).length) {
      box.replaceChildren();
      note.textContent = `This needs ${needed({ run }, MAPS[kind].needs)}.`;
      return;
    }
    const source = await mapSource(kind, { run, prompt }, ask);
    if (step < 0 && !runNamed(source.run).hasPrompts) {
      box.replaceChildren();
      note.textContent = `The run ${shortName(source.run)} was made without --prompt-steps, so this begins at step 0.`;
      return;
    }
    const [map, byLayer] = [runNamed(source.run).maps[kind], await ask("map", { ...source, kind, step })];
    const scale = drawMap(box, map, (at, row) => {
      const [layer, value] = [map.layers[at], byLayer[at][row]];
      return { value, text: signed(value), changes: { colour: `${kind}:${layer}:${row}`, layer } };
    });
    const origin = source.run === run ? "" : ` It is from the run ${shortName(source.run)}.`;
    note.textContent = `Each cell is a component. ${MAPS[kind].meaning(map)} ${scale} Click one to colour the text.${origin}`;
  });
const [showDla, showEffects] = [mapPane("dla"), mapPane("effect")];

function alternativeRows(alternatives) {
  return alternatives.map(([name, fraction, isChosen], at) => {
    const share = fraction < 0.0005 ? "<0.1%" : percent(fraction);
    const row = withBar(tableRow((at > 4 ? "… " : "") + quoted(name), numberCell(share)), fraction);
    row.className = isChosen ? "chosen" : "";
    return row;
  });
}

const showAlternatives = pane("likeliest", async (question, ask) => {
  const rows = alternativeRows(await ask("alternatives", question));
  byId("alternatives").replaceChildren(...rows);
  byId("alternatives-note").textContent = rows.length
    ? "These are before any temperature or penalty. The token that came is bold."
    : `This needs ${needed(question, "--logits")}.`;
});

const showLens = pane("lens", async (question, ask) => {
  const [{ layers }, { logit, p, top, topP }] = [runNamed(question.run), await ask("lens", question)];
  drawTrace(
    byId("lens-chart"),
    layers.map((layer, at) => [layer, logit[at]]),
    "layer",
  );
  const cells = (top ?? []).map((name, at) => {
    const cell = element(
      "span",
      "",
      element("span", "quiet", `${layers[at]} `),
      `${quoted(name)} `,
      element("span", "quiet", percent(topP[at])),
    );
    return Object.assign(withBar(cell, topP[at]), { title: `This step's token has ${percent(p[at])} here.` });
  });
  byId("lens-tokens").replaceChildren(...cells);
  byId("lens-note").textContent =
    "This token's logit if the model stopped after each layer." +
    (top ? " Below it is each layer's likeliest token." : "");
});

const showAttention = pane("attention", async (question, ask) => {
  fillMenu(
    byId("attention-layer"),
    runNamed(question.run).layers.map((each) => [each, `layer ${each}`]),
    question.layer,
  );
  const rows = (await ask("attended", question)).map((tokens, head) => {
    const named = (step) => quoted(tokenName(byId("tokens").generation, step) ?? "");
    const shares = tokens
      .filter(([, weight]) => weight)
      .map(([step, weight]) => withBar(element("span", "", `${percent(weight)} ${named(step)}`), weight));
    const colour = `head:${question.layer}:${head}`;
    return Object.assign(
      tableRow(element("td", "head", link({ colour }, `head ${head}`)), element("td", "", ...shares)),
      { colour },
    );
  });
  byId("attended").replaceChildren(...rows);
});

const markHead = () => markCurrent(byId("attended").children, (row) => row.colour === currentView().colour);
onChange("attention-layer", (layer) => go({ layer }, { isSmall: true }));
