// How well each site and layer tells the step, and the best units of one of those.

const placeOfScore = ({ site, layer }) => `${site}:${layer}`;

const showProbes = pane("probe-scores", async ({ run }, ask) => {
  byId("best").textContent = "Fitting a probe to each site and layer.";
  const found = await ask("probes", { run });
  const best = found.scores.reduce((most, score) => (score.r2[0] > most.r2[0] ? score : most));
  byId("best").replaceChildren(
    `In ${shortName(run)}, the step is read best from `,
    element("b", "", `${best.site} in layer ${best.layer}: R² ${withInterval(best.r2)}`),
    `. Without activations, the position in the text gives ${withInterval(found.position)}, and that with the token ` +
      `that is read gives ${withInterval(found.token)}. A probe that gets this layer as well scores ` +
      `${withInterval(best.gain)} higher still. That gain is what the layer knows beyond the position and the token.`,
  );
  keepDrawn(byId("probe-chart"), () => drawScores(found, best));
  byId("probes-note").textContent =
    `R² is the share of the variance that a ridge probe explains on held-out prompts, with 95% intervals. ${found.note} ` +
    `One below 0 is drawn hollow at 0. Click a${found.rankings ? " ringed" : ""} point for its units.`;
  const places = found.scores.filter((score) => !found.rankings || found.rankings[placeOfScore(score)]);
  fillMenu(
    byId("place"),
    places.map((score) => [placeOfScore(score), `${score.site}, layer ${score.layer}`]),
  );
  return { best: placeOfScore(best), places: places.map(placeOfScore) };
});

function drawScores({ scores, position, rankings }, best) {
  const layers = scores.map((score) => score.layer);
  const { chart, x, y, width } = axes(
    byId("probe-chart"),
    [Math.min(...layers), Math.max(...layers)],
    [0, 1.1],
    "layer",
  );
  const sites = [...new Set(scores.map((score) => score.site))];
  const colour = (site) => SERIES[sites.indexOf(site) % SERIES.length];
  chart.append(shape("line", { x1: 44, x2: width, y1: y(position[0]), y2: y(position[0]), class: "baseline" }));
  for (const site of sites) {
    const own = scores.filter((score) => score.site === site);
    const edge = (end) => own.map(({ layer, r2 }) => [x(layer), y(r2[end] ?? r2[0])]);
    chart.append(
      shape("polygon", { points: [...edge(1), ...edge(2).reverse()].join(" "), fill: colour(site), opacity: 0.1 }),
    );
    chart.append(polyline(edge(0), colour(site)));
  }
  const isRanked = (score) => Boolean(rankings?.[placeOfScore(score)]);
  for (const score of [...scores].sort((a, b) => isRanked(a) - isRanked(b) || a.r2[0] - b.r2[0])) {
    const { site, layer, r2 } = score;
    const style = {
      fill: r2[0] < 0 ? "white" : colour(site),
      stroke: isRanked(score) || score === best ? "black" : colour(site),
    };
    const title = shape("title", {}, `${site}, layer ${layer}: R² ${withInterval(r2)}`);
    const point = shape(
      "circle",
      { cx: x(layer), cy: y(r2[0]), r: style.stroke === "black" ? 6 : 3.5, ...style },
      title,
    );
    if (!rankings || isRanked(score)) {
      point.classList.add("point");
      point.addEventListener("click", () => rankUnitsOf(placeOfScore(score)));
    }
    chart.append(point);
  }
  const anchor = x(best.layer) < 130 ? "start" : x(best.layer) > width - 90 ? "end" : "middle";
  const label = `best: ${best.site} ${best.layer}, R² ${minus(best.r2[0].toFixed(2))}`;
  chart.append(shape("text", { x: x(best.layer), y: y(best.r2[0]) - 11, "text-anchor": anchor, class: "best" }, label));
  const keys = sites.map((site) =>
    Object.assign(element("span", "", `● ${site}`), { style: `color: ${colour(site)}` }),
  );
  byId("probe-legend").replaceChildren(...keys, element("span", "", "- - position alone"));
}

const showRanking = pane("ranking", async ({ run, place }, ask) => {
  const { site, layer } = parseUnit(place.split(":"));
  const rows = (await ask("ranking", { run, site, layer })).map((row, at) => {
    const unit = `${place}:${row.unit}`;
    const ranks = row.rank_low === null ? "" : ` (${row.rank_low} to ${row.rank_high})`;
    const cells = [
      link({ unit }, `unit ${row.unit}`),
      withInterval([row.r2, row.r2_low, row.r2_high]),
      `${at + 1}${ranks}`,
    ];
    return Object.assign(tableRow(...cells), { unit });
  });
  byId("ranked").replaceChildren(headerRow("", "R² of the unit alone", "rank"), ...rows);
});

async function showProbeAnalysis(view, run, still) {
  const question = run && { run: run.name, isFinished: isFinished(run.name) };
  const probed = showProbes(question);
  if (byId("probe-scores").ariaBusy === "true") showRanking(null);
  const found = await still(probed);
  const place = found?.places?.includes(view.place) ? view.place : found?.best;
  if (place) byId("place").value = place;
  await still(showRanking(place && { ...question, place }));
  markCurrent(byId("ranked").children, (row) => row.unit && row.unit === view.unit);
}

async function rankUnitsOf(place) {
  await go({ place });
  reveal(byId("analysis"), byId("ranking"));
}

onChange("place", rankUnitsOf);
