// The view of two runs side by side on one prompt. Where they have read the same ids, it shows how they differ there.
let drawnPairs = 0;

/** The run to compare with: the one that the address names, or else the closest relative that has this prompt. */
function partnerOf(wanted, run, others) {
  const isChild = (each) => [each.baseline, each.parent].includes(run.name) && !each.maps.effect;
  const tests = [
    (each) => each.name === wanted,
    (each) => each.name === run.baseline,
    (each) => each.name === run.parent,
    isChild,
    () => true,
  ];
  return tests.map((test) => others.find((text) => test(runNamed(text.run)))).find(Boolean);
}

/** The first step at which two generations choose other tokens, or null if there is none among those that are shown. */
function partingStep(left, right) {
  for (let step = 0; step <= Math.max(lastStep(left), lastStep(right)); step++) {
    if (tokenName(left, step) !== tokenName(right, step)) return step;
  }
  return null;
}

const showPair = pane("pair", async ({ text, wanted, isMarked }, ask) => {
  const texts = await ask("counterparts", { ...text, other: "" });
  const partner = partnerOf(
    wanted,
    runNamed(text.run),
    texts.filter((each) => each.run !== text.run),
  );
  if (!partner)
    throw new Error(`No other run has this prompt${embedded ? " in this page" : ""}. Choose another from the list.`);
  const pair = [text, { run: partner.run, prompt: partner.prompt }];
  const generations = await Promise.all(pair.map((each) => ask("generation", each)));
  const parting = partingStep(...generations);
  fillMenu(byId("left"), runOptions(texts.map((each) => runNamed(each.run))), text.run);
  fillMenu(
    byId("right"),
    runOptions(texts.filter((each) => each.run !== text.run).map((each) => runNamed(each.run))),
    partner.run,
  );
  byId("pair-asked").textContent = generations[0].asked;
  const same = generations.some((each) => each.isCut)
    ? "The steps that are shown are the same."
    : "The two texts are the same.";
  const why = runNamed(wanted) ? `${wanted} does not have this prompt. ` : `There is no run ${wanted} here. `;
  const absent = wanted && ![partner.run, text.run].includes(wanted) ? why : "";
  byId("parting").textContent = absent + (parting === null ? same : `The texts part at step ${parting}.`);
  byId("marking").hidden = parting === null && texts.length < 3;
  drawSides(pair, generations, parting, isMarked);
  drawOthers(texts, generations[0].text, isMarked);
  drawnPairs++;
  return (byId("sides").shown = { pair, generations, parting });
});

/** Two texts are tokens as far as they agree, and words from there on. If they are the same, one stands for both. */
function drawSides(pair, generations, parting, isMarked) {
  const titles = pair.map((text, side) => {
    const name = link(() => opening({ ...text, step: stepped?.step ?? parting }), shortName(text.run));
    return element("p", "quiet", name, ` · ${ending(generations[side])}`);
  });
  // The step at which they part has still read the same tokens, so it can be compared.
  const lastShared = (generation) => Math.min(parting ?? Infinity, lastStep(generation));
  const rests = generations.map((generation) =>
    generation.pieces.slice(lastShared(generation) + 1 - generation.first).join(""),
  );
  const words = wordChanges(...rests);
  const sides = generations.slice(0, parting === null ? 1 : 2).map((generation, side) => {
    const box = element("div", "text tokens");
    drawTokens(box, generation, 0, lastShared(generation));
    for (const span of box.children)
      span.classList.toggle("shared", parting !== null && Number(span.dataset.step) < parting);
    box.append(wordElements(words[side], isMarked && ["del", "ins"][side]), generation.isCut ? " …" : "");
    return element("div", "", ...(parting === null ? titles : [titles[side]]), box);
  });
  byId("sides").replaceChildren(...sides);
}

function drawOthers(texts, leftText, isMarked) {
  const rows = texts.map((text) => {
    const [, words] = wordChanges(leftText, text.text);
    const title = element(
      "td",
      "quiet",
      link(() => opening(text), shortName(text.run)),
      ` · ${ending(text)}`,
    );
    return tableRow(title, element("td", "text", wordElements(words, isMarked && "ins")));
  });
  byId("others-title").hidden = rows.length < 3;
  byId("texts").replaceChildren(...(rows.length < 3 ? [] : rows));
}

const aboutPair = ([text, partner]) => ({ ...text, other: partner.run, partner: partner.prompt });

const showDivergence = pane("divergence", async ({ pair }, ask) => {
  const answer = await ask("divergence", aboutPair(pair));
  const { generations } = byId("sides").shown;
  const names = pair.map((text) => shortName(text.run));
  const [from, to] = answer?.from === pair[1].run ? names.reverse() : names;
  const colouring = answer && {
    ...answer,
    name: "KL divergence",
    meaning: `How far the prediction of ${to} is from that of ${from}, in nats, as long as both have read the same ids. 0 means that they agree.`,
    scale: { ...fittedScale(answer, generations[0]), spell: unsigned },
  };
  byId("sides")
    .querySelectorAll(".tokens")
    .forEach((box, side) => paintTokens(box, generations[side], colouring));
  if (colouring) drawLegend(byId("pair-legend"), colouring);
  else
    byId("pair-legend").textContent =
      "Tokens that the texts share are grey. Colours by KL divergence need the same ids, and full logits or the last resid_post in both runs." +
      " If their vocabularies differ in size, the smaller must come first." +
      (embedded ? " A report has them for one partner of each run." : "");
  return answer;
});

const showDistance = pane("distance", async ({ pair, step }, ask) => {
  const { layers, values } = await ask("distance", { ...aboutPair(pair), step });
  byId("distance-chart").hidden = !layers.length;
  drawTrace(
    byId("distance-chart"),
    layers.map((layer, at) => [layer, values[at]]),
    "layer",
  );
  byId("distance-note").textContent = layers.length
    ? "How far apart the two residual streams are after each layer, as a share of their mean norm. 0 means that they are equal."
    : "This needs resid_post in both runs, of models with the same shape.";
});

const showChoices = pane("choices", async ({ pair, step }, ask) => {
  const listed = await Promise.all(pair.map((text) => ask("alternatives", { ...text, step })));
  const { generations } = byId("sides").shown;
  const sides = listed.map((alternatives, side) => {
    const generation = generations[side];
    const chosen = [tokenName(generation, step), generation.p[step - generation.first], true];
    const table = element("table", "names", ...alternativeRows(alternatives.length ? alternatives : [chosen]));
    return element("div", "", element("p", "quiet", shortName(pair[side].run)), table);
  });
  byId("both-alternatives").replaceChildren(...sides);
});

async function showSideBySide(view, text, still) {
  byId("marked").checked = !view.plain;
  byId("pair-about").textContent = text ? `Prompt #${text.prompt}` : "No generation matches.";
  const totals = store.runs.map((run) => run.total);
  const shown = await still(showPair(text && { text, wanted: view.with, isMarked: !view.plain, totals }));
  const divergence = await still(showDivergence(shown && { pair: shown.pair, drawnPairs }));
  byId("pair-step-card").hidden = !divergence;
  if (!shown) return;
  const { pair, generations, parting } = shown;
  if (!divergence)
    return markCurrent(byId("sides").querySelectorAll("[data-step]"), (span) => Number(span.dataset.step) === parting);
  const { values } = divergence;
  stepped = { first: 0, last: values.length - 1, box: byId("both") };
  const step = clampStep(stepped, view.step ?? parting ?? values.indexOf(extent(values)[1]));
  markStep(step);
  restorePlaces([byId("both")]);
  const title = step === parting ? `Step ${step}: the texts part` : stepTitle(generations[0], step);
  byId("pair-token").textContent =
    `${title} · KL divergence ${values[step] === null ? "unknown" : unsigned(values[step])}`;
  await still(Promise.all([showDistance({ pair, step }), showChoices({ pair, step })]));
}

/** Put another run on the left. If it is the one on the right, the two change places. */
function compareFrom(name) {
  const [left, right] = byId("sides").shown.pair.map((text) => text.run);
  switchRun(name, { with: name === right ? left : right });
}

onChange("left", compareFrom);
onChange("right", (name) => go({ with: name }));
byId("swap").addEventListener("click", () => compareFrom(byId("right").value));
onChange("marked", () => go({ plain: byId("marked").checked ? null : 1 }, { isSmall: true }));
