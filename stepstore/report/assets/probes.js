// How well each site and layer tells the step, and the best units of one of those.

const showProbes = pane("probe-scores", async ({ run }, ask) => {
  byId("best").textContent = "Fitting a probe to each site and layer.";
  const found = await ask("probes", { run });
  const best = found.scores.reduce((most, score) => (score.r2[0] > most.r2[0] ? score : most));
  byId("best").replaceChildren(
    `In ${shortName(run)}, the step is read best from `,
    element("b", "", `${best.site} in layer ${best.layer}: R² ${withInterval(best.r2)}`),
    `. Position alone gives ${withInterval(found.position)}. ` +
      `With the token that is read it gives ${withInterval(found.token)}, and this layer adds ${withInterval(best.gain)}.`,
  );
  drawScores(found, best);
  byId("probes-note").textContent =
    `Ridge probes on held-out prompts, with 95% intervals. ${found.note} An R² of 1 is perfect, and one below 0 is ` +
    `drawn hollow at 0. Click a${found.rankings ? " ringed" : ""} point for its units.`;
  return `${best.site}:${best.layer}`;
});

function drawScores({ scores, position, rankings }, best) {
  const layers = scores.map((score) => score.layer);
  const { chart, x, y, width } = axes(byId("probe-chart"), [Math.min(...layers), Math.max(...layers)], [0, 1.1], "layer");
  const sites = [...new Set(scores.map((score) => score.site))];
  const colour = (site) => SERIES[sites.indexOf(site) % SERIES.length];
  chart.append(shape("line", { x1: 44, x2: width, y1: y(position[0]), y2: y(position[0]), class: "baseline" }));
  for (const site of sites) {
    const own = scores.filter((score) => score.site === site);
    const edge = (end) => own.map(({ layer, r2 }) => [x(layer), y(r2[end] ?? r2[0])]);
    chart.append(shape("polygon", { points: [...edge(1), ...edge(2).reverse()].join(" "), fill: colour(site), opacity: 0.1 }));
    chart.append(polyline(edge(0), colour(site)));
  }
  const isRanked = ({ site, layer }) => Boolean(rankings?.[`${site}:${layer}`]);
  for (const score of [...scores].sort((a, b) => isRanked(a) - isRanked(b) || a.r2[0] - b.r2[0])) {
    const { site, layer, r2 } = score;
    const style = { fill: r2[0] < 0 ? "white" : colour(site), stroke: isRanked(score) || score === best ? "black" : colour(site) };
    const title = shape("title", {}, `${site}, layer ${layer}: R² ${withInterval(r2)}`);
    const point = shape("circle", { cx: x(layer), cy: y(r2[0]), r: style.stroke === "black" ? 6 : 3.5, class: "point", ...style }, title);
    point.addEventListener("click", () => go({ place: `${site}:${layer}`, at: "ranking" }));
    chart.append(point);
  }
  const anchor = x(best.layer) < 130 ? "start" : x(best.layer) > width - 90 ? "end" : "middle";
  const label = `best: ${best.site} ${best.layer}, R² ${minus(best.r2[0].toFixed(2))}`;
  chart.append(shape("text", { x: x(best.layer), y: y(best.r2[0]) - 11, "text-anchor": anchor, class: "best" }, label));
  const keys = sites.map((site) => Object.assign(element("span", "", `● ${site}`), { style: `color: ${colour(site)}` }));
  byId("probe-legend").replaceChildren(...keys, element("span", "", "- - position alone"));
  const places = scores.filter((score) => !rankings || isRanked(score));
  fillMenu(byId("place"), places.map(({ site, layer }) => [`${site}:${layer}`, `${site}, layer ${layer}`]));
}

const showRanking = pane("ranking", async ({ run, place }, ask) => {
  const { site, layer } = parseUnit(place.split(":"));
  const rows = (await ask("ranking", { run, site, layer })).map((row, at) => {
    const unit = `${place}:${row.unit}`;
    const ranks = row.rank_low === null ? "" : ` (${row.rank_low} to ${row.rank_high})`;
    const name = link({ unit, of: run, colour: `unit:${unit}`, at: "unit-examples" }, `unit ${row.unit}`);
    return tableRow(name, withInterval([row.r2, row.r2_low, row.r2_high]), `${at + 1}${ranks}`);
  });
  byId("ranked").replaceChildren(headerRow("", "R² of the unit alone", "rank"), ...rows);
});

/** The explorer analyses a run only when asked to, since that takes a while. */
async function showAnalyses(view, run) {
  const analysed = embedded && !run?.probes ? store.runs.find((each) => each.probes) : run;
  const isWanted = Boolean(embedded || view.probes === run?.name);
  byId("probes").hidden = byId("to-probes").hidden = !analysed?.hasSites;
  byId("probe").hidden = isWanted;
  if (!embedded) {
    byId("draw").hidden = !run || view.figures === run.name;
    showFigures(run && byId("draw").hidden && { run: run.name, isFinished: isFinished(run.name) });
  }
  const best = await showProbes(isWanted && analysed?.hasSites && { run: analysed.name, width: innerWidth, isFinished: isFinished(analysed.name) });
  if (String(Object.entries(view)) !== String(Object.entries(currentView()))) return;
  byId("place").parentElement.hidden = !best;
  byId("place").value = view.place ?? best;
  await showRanking(best && { run: analysed.name, place: view.place ?? best, isFinished: isFinished(analysed.name) });
}

// The server renders these with the template of a report's sections, which escapes all stored text.
const showFigures = embedded ? null : pane("figure-pane", async (question, ask) => {
  byId("figure-items").innerHTML = await ask("figures", question);
});

byId("probe").addEventListener("click", () => go({ probes: openRun, at: "probes" }));
byId("draw")?.addEventListener("click", () => go({ figures: openRun, at: "figures" }));
byId("place").addEventListener("change", ({ target }) => go({ place: target.value, at: "ranking" }));
