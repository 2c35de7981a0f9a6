// One step: its attribution, its alternatives, its logit lens and its attention.

function showStep(view, run, text, generation, step) {
  const at = step - generation.first;
  const [read, chosen] = [step - 1, step].map((each) => quoted(tokenName(generation, each) ?? ""));
  byId("token").textContent = generation.steps
    ? `Step ${step}: read ${read}, ${step < 0 ? "and then came" : "chose"} ${chosen} · ` +
      `probability ${percent(generation.p[at])}, logit ${generation.logit[at]?.toFixed(2)}`
    : "This generation has no steps.";
  const question = generation.steps ? { ...text, step } : null;
  const layer = run.layers.includes(Number(view.layer)) ? Number(view.layer) : run.layers[0];
  return Promise.all([
    showMap(question).then(() => markCell(currentView().colour)),
    showAlternatives(question),
    showLens(run.hasLens && question && { question, width: innerWidth }),
    showAttention(run.hasAttention && question && { ...question, layer }),
  ]);
}

const needed = ({ run }, what) => (runNamed(run).lacksWeights ? "the weights, which this run was exported without" : `a run with ${what}`);

const showMap = pane("attribution", async (question, ask) => {
  const { layers, rows } = runNamed(question.run);
  if (!rows.length) {
    byId("map").replaceChildren();
    byId("map-note").textContent = `The attribution map needs ${needed(question, "mlp_out, and head_out or attn_out")}.`;
    return;
  }
  const byLayer = await ask("attribution", question);
  // Late MLPs are so large that one scale for all would leave every head white.
  const limits = [largest(byLayer.flatMap((layer) => layer.slice(0, -1))), largest(byLayer.map((layer) => layer.at(-1)))];
  const cells = rows.flatMap((name, row) => [
    element("span", "row", name),
    ...layers.map((layer, at) => mapCell(layer, row, name, byLayer[at][row], limits[Number(name === "MLP")])),
  ]);
  const every = Math.ceil(layers.length / 8);
  const labels = layers.map((layer, at) => element("span", "layer", at % every ? "" : String(layer)));
  byId("map").style.gridTemplateColumns = `max-content repeat(${layers.length}, minmax(0, 2.5rem))`;
  byId("map").replaceChildren(...cells, element("span", "row", "layer"), ...labels);
  byId("map-note").textContent =
    "Direct logit attribution: red raises the token's logit, its score before the softmax, and blue lowers it. " +
    `Full colour is ${limits[0].toFixed(2)} for attention and ${limits[1].toFixed(2)} for MLPs. Click to colour the text.`;
});

function mapCell(layer, row, name, value, limit) {
  if (value === null) return element("span");
  const cell = button(false, () => go({ colour: cell.value, layer }));
  cell.value = `dla:${layer}:${row}`;
  cell.title = `layer ${layer}, ${name}: ${signed(value)}`;
  return paint(cell, value / limit);
}

function markCell(colour) {
  for (const cell of byId("map").querySelectorAll("button")) cell.setAttribute("aria-pressed", cell.value === colour);
}

const showAlternatives = pane("likeliest", async (question, ask) => {
  const rows = (await ask("alternatives", question)).map(([name, fraction, isChosen]) => {
    const row = withBar(tableRow(quoted(name), numberCell(percent(fraction))), fraction);
    row.className = isChosen ? "chosen" : "";
    return row;
  });
  byId("alternatives").replaceChildren(...rows);
  byId("alternatives-note").textContent = rows.length
    ? "The likeliest tokens, before any temperature or penalty."
    : `Alternatives need ${needed(question, "--logits")}.`;
});

const showLens = pane("lens", async ({ question }, ask) => {
  const [{ layers }, { logit, p, top, topP }] = [runNamed(question.run), await ask("lens", question)];
  drawTrace(byId("lens-chart"), layers.map((layer, at) => [layer, logit[at]]), "layer");
  const cells = (top ?? []).map((name, at) => {
    const cell = withBar(element("span", "", element("span", "quiet", `${layers[at]} `), quoted(name)), topP[at]);
    cell.title = `layer ${layers[at]}: ${quoted(name)} ${percent(topP[at])}, this step's token ${percent(p[at])}`;
    return cell;
  });
  byId("lens-tokens").replaceChildren(...cells);
  byId("lens-note").textContent =
    "The logit lens: this token's logit if the model stopped after each layer." +
    (top ? " Below it is each layer's likeliest token, on a bar for its probability." : "");
});

const showAttention = pane("attention", async (question, ask) => {
  fillMenu(byId("attention-layer"), runNamed(question.run).layers.map((each) => [each, `layer ${each}`]), question.layer);
  const rows = (await ask("attended", question)).map((tokens, head) => {
    const cells = tokens.filter(([, weight]) => weight).map(([step, weight]) =>
      withBar(element("td", "", `${percent(weight)} ${quoted(tokenName(opened.generation, step) ?? "")}`), weight),
    );
    return tableRow(link({ colour: `head:${question.layer}:${head}` }, `head ${head}`), ...cells);
  });
  byId("attended").replaceChildren(...rows);
});

byId("attention-layer").addEventListener("change", ({ target }) => go({ layer: target.value }, { isSmall: true }));
