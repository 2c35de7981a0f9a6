// The ways to colour a text. The view names one by a kind and its details, such as unit:attn_out:1:7.
// Colours of positive and negative values. The first pair is that of the figures' heat maps.
const HEAT = [[178, 24, 43], [33, 102, 172]];
const VERDICT = [[0, 114, 178], [213, 94, 0]];
const ON_CHOSEN = "A colour belongs to the token that its step chose.";
const ON_READ = "A colour belongs to the token that its step read, which is the one before its choice.";

/** White at a fraction of 0, and the full colour at 1 or -1. */
function paint(target, fraction, [positive, negative] = HEAT) {
  const strength = Math.min(1, Math.abs(fraction));
  const mixed = (fraction < 0 ? negative : positive).map((channel) => Math.round(247 + (channel - 247) * strength));
  target.style.backgroundColor = `rgb(${mixed})`;
  target.style.color = strength > 0.7 ? "white" : "";
  return target;
}

const parseUnit = ([site, layer, unit]) => ({ site, layer: Number(layer), unit: Number(unit) });

function unitName(run, { site, layer, unit }) {
  const known = runNamed(run)?.sites?.find((each) => each.name === site);
  const number = known?.widths[0] === 1 ? "" : `, unit ${unit}`;
  return `${site}, layer ${layer}${number}${known?.isForeign ? " (from another model)" : ""}`;
}

/** Spread the colours evenly around 0. */
function aroundZero({ start, values }, name, meaning) {
  // The first position of a prompt often has values so large that all others would be white.
  const limit = largest(values.slice(start < 0 ? 1 : 0));
  return { start, values, name, meaning, limit, keys: [[-1, signed(-limit)], [0, "0"], [1, signed(limit)]] };
}

const asAttribution = (answer, name) =>
  aroundZero(answer, name, `What this adds to the token's logit, its score before the softmax. ${ON_CHOSEN}`);
const FRACTIONS = { limit: 1 / 0.6, keys: [[0, "0%"], [0.6, "100%"]], colours: VERDICT };

/** Each gives `values` by step from `start` on, and how to show them. With a `lag` of 1, they colour the token read. */
const COLOURINGS = {
  probability: ({ generation }) => ({
    ...FRACTIONS,
    start: generation.first,
    values: generation.p,
    name: "probability",
    meaning: `How likely the model found the token. ${ON_CHOSEN}`,
  }),
  sign: ({ generation }) => ({
    start: generation.first,
    values: generation.signs,
    name: "sign",
    meaning: `The sign with which a token counts towards keeping the requested length. ${ON_CHOSEN}`,
    limit: 1 / 0.35,
    keys: [[0.35, "+ within the target"], [-0.35, "− past it, or an early end"]],
    colours: VERDICT,
  }),
  attention: async ({ text, ask }) => asAttribution(await ask("total", { ...text, part: "attention" }), "all attention"),
  MLP: async ({ text, ask }) => asAttribution(await ask("total", { ...text, part: "MLP" }), "all MLPs"),
  async dla({ text, ask }, layer, row) {
    const answer = await ask("component", { ...text, layer: Number(layer), row: Number(row) });
    return asAttribution(answer, `layer ${layer}, ${runNamed(text.run).rows[row]}`);
  },
  async unit({ text, ask }, ...details) {
    const answer = await ask("unit", { ...text, ...parseUnit(details) });
    return { ...aroundZero(answer, unitName(text.run, parseUnit(details)), `The activation. ${ON_READ}`), lag: 1 };
  },
  async head({ text, step, ask }, layer, head) {
    const meaning = `How much this head attends to each token, as step ${step} reads the one before its choice.`;
    return { ...FRACTIONS, ...(await ask("pattern", { ...text, step, layer, head })), name: `layer ${layer}, head ${head}`, meaning };
  },
};

/** The colourings that get a button, for a generation of a run. */
function plainColourings(run, generation) {
  return [...(generation.signs ? ["sign"] : []), "probability", ...(run.rows.length ? ["attention", "MLP"] : [])];
}

/** The colouring that the view asks for, or else the first that this run has. */
function colouringOf(view, run, generation) {
  const plain = plainColourings(run, generation);
  const has = { dla: run.rows.length, unit: run.hasSites, head: run.hasAttention };
  return plain.includes(view.colour) || has[view.colour?.split(":")[0]] ? view.colour : plain[0];
}

function showColourControls(run, generation, colour) {
  const names = plainColourings(run, generation);
  if (byId("modes").textContent !== names.join("")) {
    byId("modes").replaceChildren(...names.map((name) => button(false, () => go({ colour: name }), name)));
  }
  for (const each of byId("modes").children) each.setAttribute("aria-pressed", each.textContent === colour);
  const form = byId("unit-form");
  form.hidden = !run.sites?.length;
  if (form.hidden || form.dataset.shown === String([run.name, colour])) return;
  form.dataset.shown = [run.name, colour];
  form.run = run;
  const [kind, site, layer, unit] = colour.split(":");
  fillMenu(byId("site"), run.sites.map(({ name }) => [name, name]), kind === "unit" ? site : byId("site").value);
  if (kind === "unit") byId("unit").value = unit;
  showLayersOfSite(kind === "unit" ? layer : byId("layer").value);
}

function showLayersOfSite(layer) {
  const { layers, widths } = byId("unit-form").run.sites.find((each) => each.name === byId("site").value);
  fillMenu(byId("layer"), layers.map((each) => [each, `layer ${each}`]), layer);
  byId("unit").max = widths[byId("layer").selectedIndex] - 1;
  if (!byId("unit").checkValidity()) byId("unit").value = 0;
}

const unitInForm = () => ["site", "layer", "unit"].map((id) => byId(id).value).join(":");
byId("unit-form").addEventListener("change", (event) => {
  if (event.target !== byId("unit")) showLayersOfSite(byId("layer").value);
  if (byId("unit-form").reportValidity()) go({ colour: `unit:${unitInForm()}` });
});
byId("unit-form").addEventListener("submit", (event) => {
  event.preventDefault();
  const examples = event.submitter?.id === "find-examples" ? { unit: unitInForm(), of: byId("unit-form").run.name, at: "unit-examples" } : {};
  go({ colour: `unit:${unitInForm()}`, ...examples });
});
