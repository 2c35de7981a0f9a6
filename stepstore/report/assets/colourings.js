// The ways to colour a text. The address names one by a kind and its details, such as unit:attn_out:1:7.
const parseUnit = ([site, layer, unit]) => ({ site, layer: Number(layer), unit: Number(unit) });
const siteOf = (run, name) => run.sites.find((site) => site.name === name);

function hasUnit(run, unit) {
  const site = siteOf(run, unit.site);
  return unit.unit >= 0 && unit.unit < site?.widths[site.layers.indexOf(unit.layer)] && holdsUnit(run, unit);
}

function unitName(run, { site, layer, unit }) {
  const { widths, classes, unit: noun } = siteOf(run, site);
  const which = classes ? `, ${classes[unit]}` : widths[0] > 1 ? `, ${noun} ${unit}` : "";
  return `${site}, layer ${layer}${which}`;
}

/** The label that each step has, from the steps at which it changes. An empty label is null. */
function labelsByStep(changes = [[0, ""]], lastStep) {
  const values = changes.flatMap(([step, label], at) =>
    Array((changes[at + 1]?.[0] ?? lastStep + 1) - step).fill(label || null),
  );
  return { start: changes[0][0], values };
}

const STRUCTURE = {
  role: "Who speaks in the turn that holds the token.",
  turn: "The number of the turn that holds the token.",
  sentence: "The number of the token's sentence, from 0 at the completion's first.",
  in_template: "Whether the token is of the chat template, and of no message.",
};

async function mapColouring(kind, { text, generation, ask }, layerOrPart, row) {
  const source = await mapSource(kind, text, ask);
  const map = runNamed(source.run).maps[kind];
  const isTotal = row === undefined;
  const answer = await (isTotal
    ? ask("total", { ...source, kind, part: layerOrPart })
    : ask("component", { ...source, kind, layer: Number(layerOrPart), row: Number(row) }));
  const what = isTotal ? totalName(source.run, kind, layerOrPart) : `layer ${layerOrPart}, ${map.rows[row]}`;
  return {
    ...answer,
    name: `${MAPS[kind].name} of ${what}`,
    meaning: MAPS[kind].meaning(map),
    scale: fittedScale(answer, generation),
    lag: MAPS[kind].lag,
  };
}

function totalName(run, kind, part) {
  const { maps, depth } = runNamed(run);
  const [{ layers }, parts] = [maps[kind], part === "MLP" ? "MLPs" : "attention heads"];
  return layers.length === depth
    ? `all ${parts}`
    : `the ${parts} of layer${layers.length > 1 ? "s" : ""} ${ranges(layers)}`;
}

/** Each gives `values` by step from `start` on, and how to show them. With a `lag` of 1, they colour the token read. */
const COLOURINGS = {
  probability: ({ generation }) => ({
    start: generation.first,
    values: generation.p,
    name: "Probability",
    meaning: "How likely the model found the token, before any temperature.",
    scale: FRACTIONS,
  }),
  sign: ({ generation }) => ({
    start: generation.first,
    values: generation.signs,
    name: "Requested length",
    meaning: "Whether the token counts for or against keeping the requested length, as in CWA.",
    scale: SIGNS,
  }),
  dla: (...inputs) => mapColouring("dla", ...inputs),
  effect: (...inputs) => mapColouring("effect", ...inputs),
  async unit({ text, generation, ask }, ...details) {
    const [run, unit] = [runNamed(text.run), parseUnit(details)];
    const answer = await ask("unit", { ...text, ...unit });
    const scale = fittedScale(answer, generation, { mayShift: true });
    return { ...answer, name: unitName(run, unit), meaning: siteOf(run, unit.site).meaning, scale, lag: 1 };
  },
  async head({ text, step, ask }, layer, head) {
    const answer = await ask("pattern", { ...text, step, layer, head });
    const meaning = `The share of this head's attention that each token gets, while step ${step} reads the underlined one.`;
    return {
      ...answer,
      name: `Attention weights of layer ${layer}, head ${head}`,
      meaning,
      scale: FRACTIONS,
      lag: null,
    };
  },
  async label({ text, generation, ask }, ...parts) {
    const name = parts.join(":");
    const labels = labelsByStep((await ask("labels", text))[name], lastStep(generation));
    const isOwn = runNamed(text.run).stepLabels.includes(name);
    const meaning = isOwn
      ? "A label of the steps. A token without a colour has none."
      : STRUCTURE[name.replace(/^run_/, "")];
    const numbers = { ...labels, values: labels.values.map((label) => (label === null ? null : Number(label))) };
    const isMeasure = isOwn && !numbers.values.some(Number.isNaN) && numbers.values.some((value) => value % 1);
    return {
      name,
      meaning,
      lag: 1,
      ...(isMeasure
        ? { ...numbers, scale: fittedScale(numbers, generation) }
        : { ...labels, scale: categoryScale(labels.values) }),
    };
  },
};

/** The entries of the menu of colourings. One for a whole site leaves the layer and the unit to the fields beside it. */
function colourOptions(run, generation) {
  const options = [["probability", "probability", "Tokens"]];
  if (generation.signs) options.unshift(["sign", "requested length", "Tokens"]);
  for (const [kind, { name }] of Object.entries(MAPS)) {
    const [source] = runsWithMap(kind, run);
    for (const part of source ? ["attention", "MLP"] : [])
      options.push([`${kind}:${part}`, `${name} of ${totalName(source.name, kind, part)}`, "Components"]);
  }
  options.push(...run.stepColumns.map((name) => [`label:${name}`, name, "Labels, turns and sentences"]));
  const units =
    run.units ??
    run.sites
      .filter((site) => site.classes)
      .flatMap(({ name, layers, classes }) => classes.map((_, at) => [name, layers[0], at]));
  const sites = embedded ? [] : run.sites.filter((site) => !site.classes);
  const entries = [
    ...units.map((unit) => [unit.join(":"), unitName(run, parseUnit(unit)), unit[0]]),
    ...sites.map(({ name }) => [name, name, name]),
  ];
  for (const [group, isDerived] of [
    ["Scores and features", true],
    ["Units", false],
  ]) {
    const own = entries.filter(([, , site]) => siteOf(run, site).isDerived === isDerived);
    options.push(...own.map(([value, label]) => [`unit:${value}`, label, group]));
  }
  return options;
}

/** The colouring that the address asks for if this run has it, and else the run's first. */
function colouringOf(wanted = "", run, options) {
  const [kind, ...details] = wanted.split(":");
  const [layer, row] = details.map(Number);
  const maps = Object.hasOwn(MAPS, kind) ? runsWithMap(kind, run).map((each) => each.maps[kind]) : [];
  if (kind === "unit") return hasUnit(run, parseUnit(details)) ? wanted : options[0][0];
  const isCell = maps.some((map) => map.layers.includes(layer) && row in map.rows);
  const isHead = kind === "head" && run.hasAttention && run.layers.includes(layer);
  return isCell || isHead || options.some(([value]) => value === wanted) ? wanted : options[0][0];
}

function showColourControls(run, options, colour) {
  const [kind, ...details] = colour.split(":");
  const unit = kind === "unit" && parseUnit(details);
  const site = unit && options.some(([value]) => value === `unit:${unit.site}`) && siteOf(run, unit.site);
  const chosen = site ? `unit:${site.name}` : colour;
  const clicked = unit ? unitName(run, unit) : `${MAPS[kind]?.name ?? "Attention weights"} in layer ${details[0]}`;
  fillMenu(
    byId("colour"),
    options.some(([value]) => value === chosen) ? options : [[chosen, clicked], ...options],
    chosen,
  );
  byId("layer").hidden = !site || site.layers.length < 2;
  byId("unit").hidden = !site || Math.max(...site.widths) < 2;
  if (site) {
    fillMenu(
      byId("layer"),
      site.layers.map((layer) => [layer, `layer ${layer}`]),
      unit.layer,
    );
    Object.assign(byId("unit"), { value: unit.unit, max: site.widths[site.layers.indexOf(unit.layer)] - 1 });
  }
  byId("to-examples").replaceChildren(unit ? link({ view: "units", unit: details.join(":") }, "top examples") : "");
}

/** Colour by what the form says. A site keeps the layer and the unit of the one before it, where it has them. */
function colourAsInForm() {
  const [kind, name, ...rest] = byId("colour").value.split(":");
  if (kind !== "unit" || rest.length) return go({ colour: byId("colour").value });
  const { layers, widths } = siteOf(runNamed(currentView().run), name);
  const at = Math.max(0, layers.indexOf(Number(byId("layer").value)));
  const unit = byId("unit").valueAsNumber;
  return go({ colour: `unit:${name}:${layers[at]}:${unit >= 0 && unit < widths[at] ? Math.floor(unit) : 0}` });
}

byId("colour-form").addEventListener("change", ({ target }) => target.reportValidity() && colourAsInForm());
byId("colour-form").addEventListener("submit", (event) => event.preventDefault());
