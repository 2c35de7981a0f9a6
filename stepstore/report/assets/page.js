"use strict";
// Text from the store only ever becomes text nodes.
const byId = (id) => document.getElementById(id);
const { runs, sweeps } = JSON.parse(byId("data").textContent);
const LISTED = 300;
const ABSENT = -32768;
// Colours of positive and negative values. The first pair is that of the figures' heat maps.
const HEAT = [[178, 24, 43], [33, 102, 172]];
const VERDICT = [[0, 114, 178], [213, 94, 0]];
const ENDINGS = { eos: "ended by itself", stop: "stopped", length: "cut off by the limit", nonfinite: "overflowed" };
const view = { run: null, generation: null, dla: null, step: 0, mode: "sign", cell: null };

function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children);
  return made;
}

function button(isPressed, onClick, ...children) {
  const made = element("button", "", ...children);
  made.setAttribute("aria-pressed", isPressed);
  made.addEventListener("click", onClick);
  return made;
}

function press(parent, chosen) {
  for (const each of parent.querySelectorAll("button")) each.setAttribute("aria-pressed", each === chosen);
}

/** White at a fraction of 0, and the full colour at 1 or -1. */
function paint(target, fraction, [positive, negative] = HEAT) {
  const strength = Math.min(1, Math.abs(fraction));
  const mixed = (fraction < 0 ? negative : positive).map((channel) => Math.round(247 + (channel - 247) * strength));
  target.style.background = `rgb(${mixed})`;
  target.style.color = strength > 0.7 ? "white" : "var(--ink)";
  return target;
}

const hasOneModel = new Set(runs.map((run) => run.name.split("/")[0])).size === 1;
const shortName = (run) => (hasOneModel ? run.name.split("/")[1] : run.name);
const signed = (value) => `${value < 0 ? "−" : "+"}${Math.abs(value).toFixed(2)}`;
const percent = (fraction) => `${(100 * fraction).toFixed(1)}%`;
const largest = (values) => Math.max(1e-9, ...values.map((value) => Math.abs(value) || 0));
const tokenText = (step) => view.generation.pieces[step] || view.generation.silent[step];

// The list

function listGenerations() {
  const words = byId("search").value.toLowerCase().split(/\s+/).filter(Boolean);
  const among = byId("run").value === "" ? runs : [runs[byId("run").value]];
  const all = among.flatMap((run) => run.generations.map((generation) => [run, generation]));
  const found = all.filter(([, each]) => {
    each.searched ??= [each.asked, each.text, ...each.columns.map((pair) => pair.join("="))].join("\n").toLowerCase();
    return words.every((word) => each.searched.includes(word));
  });
  const rest = found.length > LISTED ? `; the first ${LISTED} are listed` : "";
  byId("matches").textContent = `${found.length} of ${all.length}${rest}`;
  byId("list").replaceChildren(...found.slice(0, LISTED).map(([run, each]) => listEntry(run, each)));
}

function listEntry(run, generation) {
  const open = () => {
    press(byId("list"), entry);
    showGeneration(run, generation);
  };
  const name = byId("run").value === "" && runs.length > 1 ? ` · ${shortName(run)}` : "";
  const entry = button(
    generation === view.generation,
    open,
    element("span", "quiet", `#${generation.prompt} · ${generation.words} words${name}`),
    element("span", "", generation.text.trim() || "(no text)"),
  );
  return entry;
}

// One generation

function showGeneration(run, generation) {
  const bytes = generation.dla ? Uint8Array.from(atob(generation.dla), (char) => char.charCodeAt(0)) : null;
  const cell = run === view.run ? view.cell : null;
  Object.assign(view, { run, generation, dla: bytes && new DataView(bytes.buffer), step: 0, cell });
  const asked = "target" in generation ? ` (${generation.target} asked for)` : "";
  byId("detail").hidden = false;
  byId("about").textContent =
    `${run.name} #${generation.prompt} · ${generation.words} words${asked} · ` +
    `${generation.steps} steps · ${ENDINGS[generation.reason]}`;
  byId("asked").textContent = generation.asked;
  byId("columns").hidden = !generation.columns.length;
  byId("columns").lastElementChild.replaceChildren(
    ...generation.columns.flatMap(([name, value]) => [element("dt", "", name), element("dd", "", value)]),
  );
  byId("cut").hidden = generation.steps === generation.pieces.length;
  showTokens();
  showStep();
}

function attribution(step, layer, row) {
  const { layers, rows } = view.run;
  const packed = view.dla.getInt16(2 * ((step * layers.length + layer) * rows.length + row), true);
  return packed === ABSENT ? NaN : packed * view.generation.scale;
}

const componentName = ([layer, row]) => `layer ${view.run.layers[layer]}, ${view.run.rows[row]}`;

/** The ways to colour this generation's tokens: each step's value, how to scale it, and a legend. */
function colourings() {
  const { run, generation, cell } = view;
  const found = {};
  if (generation.signs) {
    const legend = [[0.35, "+ within the target"], [-0.35, "− past it, or an early end"]];
    found.sign = { values: generation.signs, limit: 1 / 0.35, legend, colours: VERDICT };
  }
  const addAttribution = (name, cells) => {
    const total = (step) => cells.reduce((sum, each) => sum + (attribution(step, ...each) || 0), 0);
    const values = generation.pieces.map((_, step) => total(step));
    const limit = largest(values);
    found[name] = { values, limit, legend: [[-1, signed(-limit)], [0, "0"], [1, `${signed(limit)} logits`]] };
  };
  if (view.dla) {
    const cells = run.layers.flatMap((_, layer) => run.rows.map((_, row) => [layer, row]));
    addAttribution("attention", cells.filter(([, row]) => run.rows[row] !== "MLP"));
    addAttribution("MLP", cells.filter(([, row]) => run.rows[row] === "MLP"));
    if (cell) addAttribution(componentName(cell), [cell]);
  }
  found.probability = { values: generation.p, limit: 1 / 0.6, legend: [[0, "0%"], [0.6, "100%"]], colours: VERDICT };
  return found;
}

function showTokens() {
  const modes = colourings();
  const mode = view.mode in modes ? view.mode : Object.keys(modes)[0];
  const { values, limit, legend, colours } = modes[mode];
  const choose = (name) => () => {
    view.mode = name;
    showTokens();
  };
  byId("modes").replaceChildren(...Object.keys(modes).map((name) => button(name === mode, choose(name), name)));
  const keys = legend.map(([fraction, text]) => paint(element("span", "", text), fraction, colours));
  byId("legend").replaceChildren(...keys);
  const tokens = view.generation.pieces.flatMap((piece, step) => {
    const select = () => {
      view.step = step;
      press(byId("tokens"), token);
      showStep();
    };
    const token = button(step === view.step, select, tokenText(step).replaceAll("\n", "↵") || "∅");
    token.className = piece ? "" : "silent";
    token.title = `step ${step}, ${mode}: ${signed(values[step])}`;
    paint(token, values[step] / limit, colours);
    return piece.includes("\n") ? [token, element("br")] : [token];
  });
  byId("tokens").replaceChildren(...tokens);
}

// One token

function showStep() {
  const { generation, step } = view;
  byId("token").textContent = generation.pieces.length
    ? `Step ${step}: ${JSON.stringify(tokenText(step))}, ` +
      `probability ${percent(generation.p[step])}, logit ${generation.logit[step].toFixed(2)}`
    : "This generation has no steps.";
  showMap();
  const alternatives = generation.alternatives?.[step] ?? [];
  const rows = alternatives.map(([text, fraction, isChosen]) => {
    const cells = [element("td", "", JSON.stringify(text)), element("td", "n", percent(fraction))];
    const row = element("tr", isChosen ? "chosen" : "", ...cells);
    row.style.background = `linear-gradient(to right, #cfe7f5 ${100 * fraction}%, white 0)`;
    return row;
  });
  byId("alternatives").replaceChildren(...rows);
  byId("alternatives-note").textContent = rows.length
    ? "The likeliest tokens, before any temperature or penalty."
    : "Alternatives need a run with --logits.";
}

function showMap() {
  const { layers, rows } = view.run;
  byId("map").replaceChildren();
  byId("map-note").textContent = "The attribution map needs a run with mlp_out, and head_out or attn_out.";
  if (!view.dla) return;
  const values = rows.map((_, row) => layers.map((_, layer) => attribution(view.step, layer, row)));
  // Late MLPs are so large that one scale for all would leave every head white.
  const limits = [largest(values.slice(0, -1).flat()), largest(values.at(-1))];
  byId("map").style.gridTemplateColumns = `max-content repeat(${layers.length}, minmax(0, 2.5rem))`;
  rows.forEach((name, row) => {
    const cells = values[row].map((value, layer) => mapCell([layer, row], value, limits[Number(name === "MLP")]));
    byId("map").append(element("span", "row", name), ...cells);
  });
  const every = Math.ceil(layers.length / 10);
  const labels = layers.map((layer, index) => element("span", "layer", index % every ? "" : String(layer)));
  byId("map").append(element("span", "row", "layer"), ...labels);
  byId("map-note").textContent =
    `What each component adds to this token's logit (red) or takes from it (blue). Full colour is ` +
    `${limits[0].toFixed(2)} for attention and ${limits[1].toFixed(2)} for MLPs. Click one to colour the text by it.`;
}

function mapCell(cell, value, limit) {
  if (Number.isNaN(value)) return element("span");
  const follow = () => {
    Object.assign(view, { cell, mode: componentName(cell) });
    press(byId("map"), made);
    showTokens();
  };
  const made = button(String(cell) === String(view.cell), follow);
  made.title = `${componentName(cell)}: ${signed(value)}`;
  return paint(made, value / limit);
}

// Texts side by side

const sweepRuns = () => sweeps[byId("sweep").value].map((index) => runs[index]);

function listCases() {
  const cases = sweepRuns()[0].generations;
  byId("case").replaceChildren(...cases.map((each) => new Option(`prompt ${each.prompt}`, each.prompt)));
  showCase();
}

function showCase() {
  const tags = { kept: "span", dropped: "del", added: "ins" };
  const rows = sweepRuns().flatMap((run) => {
    const generation = run.generations.find((each) => String(each.prompt) === byId("case").value);
    if (!generation) return [];
    byId("case-asked").textContent = generation.asked;
    const changes = (byId("marked").checked && generation.changes) || [["kept", generation.text]];
    const text = element("td", "", ...changes.flatMap(([change, words]) => [element(tags[change], "", words), " "]));
    const name = element("td", "", run.name.split("/")[1]);
    return [element("tr", "", name, element("td", "n", String(generation.words)), text)];
  });
  byId("texts").replaceChildren(...rows);
}

byId("run").append(...runs.map((run, index) => new Option(run.name, index)));
byId("run").addEventListener("change", () => {
  listGenerations();
  byId("list").firstElementChild?.click();
});
byId("search").addEventListener("input", listGenerations);
byId("tokens").addEventListener("keydown", (event) => {
  const move = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
  const next = move && byId("tokens").querySelectorAll("button")[view.step + move];
  if (next) {
    next.focus();
    next.click();
  }
});
listGenerations();
byId("list").firstElementChild?.click();
if (sweeps.length) {
  const label = (group) => `${runs[group[0]].name} and ${group.length - 1} more`;
  byId("sweep").append(...sweeps.map((group, index) => new Option(label(group), index)));
  byId("sweep").addEventListener("change", listCases);
  for (const id of ["case", "marked"]) byId(id).addEventListener("change", showCase);
  listCases();
}
