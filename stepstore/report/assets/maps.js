// Maps by layer and component. Their rows are the heads, or else all attention, and then the MLP.
const MAPS = {
  dla: {
    name: "DLA",
    needs: "mlp_out, and head_out or attn_out",
    meaning: () =>
      "What it adds directly to the chosen token's logit, its score before the softmax. Red raises that, and blue lowers it.",
  },
  effect: {
    name: "Total effect",
    // An effect belongs to the activations at a position, as a unit's value does.
    lag: 1,
    meaning: ({ metric }) =>
      `How scaling it up at this step changes ${metric}, through all later layers and steps. ` +
      "Red raises that, and blue lowers it.",
  },
};

/** The runs that may have a map of this run's texts. `backward` puts effects into a run of their own. */
function runsWithMap(kind, run) {
  if (run.maps[kind]) return [run];
  const isRelated = (each) =>
    kind === "effect" ? each.parent === run.name : run.maps.effect && each.name === run.parent;
  return store.runs.filter((each) => isRelated(each) && each.maps[kind]);
}

/** The text that has a map of the open one. */
async function mapSource(kind, text, ask) {
  const names = runsWithMap(kind, runNamed(text.run)).map((run) => run.name);
  for (const name of names) {
    if (name === text.run) return text;
    // Where a run lacks this very text, its counterpart is another sample of the same prompt.
    const [found] = await ask("counterparts", { ...text, other: name });
    if (found?.origin === byId("tokens").generation.origin) return { run: name, prompt: found.prompt };
  }
  const place = embedded ? " in this page" : "";
  throw new Error(
    `${MAPS[kind].name} would come from ${names.map(shortName).join(" or ")}, which lacks this text${place}.`,
  );
}

/**
 * Draw values by layer and row into a box. Return the sentence that gives the scale.
 *
 * `cellOf` gives for a layer's place and a row the `value`, its `text`, any `mark`, and the `changes` that a click makes.
 */
function drawMap(box, { layers, rows }, cellOf) {
  const byRow = rows.map((_, row) => layers.map((_, at) => cellOf(at, row)));
  // Late MLPs are so large that one scale for all would leave every head white.
  const limits = [byRow.slice(0, -1).flat(), byRow.at(-1)].map((cells) => largest(cells.map((cell) => cell.value)));
  const cells = byRow.flatMap((own, row) => [
    element("span", "row", rows[row]),
    ...own.map((cell, at) =>
      mapCell(cell, `layer ${layers[at]}, ${rows[row]}`, limits[Number(row === rows.length - 1)]),
    ),
  ]);
  const every = Math.ceil(layers.length / 8);
  const labels = layers.map((layer, at) => element("span", "layer", at % every ? "" : String(layer)));
  const grid = element("div", "cells", ...cells, element("span", "row", "layer"), ...labels);
  grid.style.gridTemplateColumns = `max-content repeat(${layers.length}, minmax(0, 2.5rem))`;
  grid.addEventListener("pointerover", ({ target }) => target.title && showCellValue(box, target));
  grid.addEventListener("pointerleave", () => showCellValue(box));
  box.replaceChildren(grid, element("output"));
  return `Full colour is ±${unsigned(limits[0])} for attention and ±${unsigned(limits[1])} for MLPs.`;
}

function mapCell({ value, text, mark = "", changes }, name, limit) {
  if (value === null) return element("span");
  const cell = element("button", "", mark);
  cell.addEventListener("click", () => go(changes));
  return paint(Object.assign(cell, { title: `${name}: ${text}`, changes }), value / limit);
}

/** Write out a cell's value below its map, since a touch screen shows no tooltip. The default is the chosen cell. */
function showCellValue(box, cell = box.querySelector(".current")) {
  box.querySelector("output")?.replaceChildren(cell?.title ?? "");
}

function markCell(box, key) {
  const chosen = currentView()[key];
  markCurrent(box.querySelectorAll("button"), (cell) => cell.changes[key] === chosen);
  showCellValue(box);
}
