// A report answers the page's questions from the data inside it. The explorer's server answers the same ones.
const embedded = JSON.parse(byId("data").textContent);
const PAGE = 50;
const ABSENT = -32768;
const NEEDS_EXPLORER = "A report does not hold this. To see it, run: stepstore view";

function embeddedGeneration({ run, prompt }) {
  const generation = runNamed(run).generations.find((each) => each.prompt === prompt);
  if (!generation) throw new Error(`Prompt ${prompt} of ${run} is not in this page.`);
  return generation;
}

function unpacked([scale, text]) {
  const view = new DataView(Uint8Array.from(atob(text), (char) => char.charCodeAt(0)).buffer);
  const numbers = Array.from({ length: view.byteLength / 2 }, (_, at) => view.getInt16(2 * at, true));
  return numbers.map((number) => (number === ABSENT ? null : number * scale));
}

const inGroups = (values, size) =>
  Array.from({ length: values.length / size }, (_, at) => values.slice(at * size, (at + 1) * size));

/** One of a generation's maps by step, layer and row. */
function embeddedGrid({ run, kind }, generation) {
  const { rows, layers } = runNamed(run).maps[kind];
  return generation[kind] ? inGroups(inGroups(unpacked(generation[kind]), rows.length), layers.length) : [];
}

function embeddedCell({ run, kind, layer, row }, generation) {
  const column = runNamed(run).maps[kind].layers.indexOf(layer);
  return embeddedGrid({ run, kind }, generation).map((step) => step[column]?.at(row) ?? null);
}

function atStep(question, byStep) {
  const found = byStep[question.step - embeddedGeneration(question).start];
  if (!found) throw new Error(`Step ${question.step} of this text was not recorded.`);
  return found;
}

const EFFECT_SITES = ["head_effect", "mlp_effect"];
const placeOfUnit = (run, { site, layer, unit }) =>
  run.units.findIndex((each) => String(each) === String([site, layer, unit]));
/** Tell whether a unit's values are at hand. A report has those that it lists, and the effects of heads and MLPs. */
const holdsUnit = (run, unit) => !embedded || EFFECT_SITES.includes(unit.site) || placeOfUnit(run, unit) >= 0;

function embeddedUnit({ run, site, layer, unit }, generation) {
  if (EFFECT_SITES.includes(site))
    return embeddedCell({ run, kind: "effect", layer, row: site === "mlp_effect" ? -1 : unit }, generation);
  const at = placeOfUnit(runNamed(run), { site, layer, unit });
  if (at < 0) throw new Error(NEEDS_EXPLORER);
  return generation.units ? unpacked(generation.units[at]) : [];
}

function matchesTerm(run, generation, term) {
  const { prompt, asked, text, reason, columns, counts } = generation;
  if ("prompt" in term) return prompt === term.prompt;
  if (!term.column) {
    generation.searched ??= [asked, text, ...columns.map(([, value]) => value)].map(lowerCase).join("\n");
    return generation.searched.includes(lowerCase(term.text));
  }
  const ofPrompt = [
    ...Object.entries({ finish_reason: reason, prompt_text: asked, completion: text, ...counts }),
    ...columns,
  ];
  const [name, cell] = ofPrompt.find(([each]) => fold(each) === fold(term.column)) ?? [];
  return Boolean(name) && meetsCondition(cell, run.quantities.includes(name), term);
}

/** Tell whether a generation matches all terms. Those about steps must all hold at one step. */
function matchesAll(run, generation, terms) {
  const stepColumnOf = (term) => term.column && run.stepColumns.find((name) => fold(name) === fold(term.column));
  const ofSteps = terms.filter(stepColumnOf).map((term) => ({ ...term, column: stepColumnOf(term) }));
  const isQuantity = (term) => run.quantities.includes(term.column);
  if (ofSteps.length && stepThatMeets(generation.labels, ofSteps, isQuantity) === undefined) return false;
  return terms.every((term) => stepColumnOf(term) || matchesTerm(run, generation, term));
}

/** A report holds how two texts differ with one of the two, for one direction only. */
function embeddedDifference({ run, prompt, other, partner }) {
  const [own, theirs] = [embeddedGeneration({ run, prompt }), embeddedGeneration({ run: other, prompt: partner })];
  if (own.origin !== theirs.origin) return null;
  return [
    [theirs, run],
    [own, other],
  ].find(([generation, name]) => generation.difference?.from === name)?.[0].difference;
}

function answered(analysis) {
  if (!analysis || analysis.error) throw new Error(analysis?.error ?? NEEDS_EXPLORER);
  return analysis;
}

function overSteps(question, valuesOf) {
  const generation = embeddedGeneration(question);
  return { start: generation.start, values: valuesOf(question, generation) };
}

const EMBEDDED_ANSWERS = {
  runs: () => embedded,
  generation: embeddedGeneration,
  labels: (question) => embeddedGeneration(question).labels,
  map: (question) => atStep(question, embeddedGrid(question, embeddedGeneration(question))),
  unit: (question) => overSteps(question, embeddedUnit),
  component: (question) => overSteps(question, embeddedCell),
  total(question) {
    const rows = (layer) => (question.part === "MLP" ? layer.slice(-1) : layer.slice(0, -1));
    const sum = (step) => step.flatMap(rows).reduce((total, value) => total + value, 0);
    return overSteps(question, (_, generation) => embeddedGrid(question, generation).map(sum));
  },
  alternatives(question) {
    const { alternatives } = embeddedGeneration(question);
    return alternatives ? atStep(question, alternatives) : [];
  },
  lens(question) {
    const byStep = inGroups(unpacked(embeddedGeneration(question).lens), runNamed(question.run).layers.length);
    return { logit: atStep(question, byStep) };
  },
  features(question) {
    const [run, generation] = [runNamed(question.run), embeddedGeneration(question)];
    return run.units
      .filter(([site]) => siteOf(run, site).isDerived)
      .map(([site, layer, unit]) => {
        const values = embeddedUnit({ run: run.name, site, layer, unit }, generation);
        return { site, layer, largest: [[unit, values[question.step - generation.start]]] };
      });
  },
  search({ run, terms, page, holding, prompt }) {
    const among = (run ? [runNamed(run)] : embedded.runs).flatMap((one) => one.generations.map((each) => [one, each]));
    const found = among.filter(([one, each]) => matchesAll(one, each, terms));
    const held = found.findIndex(([one, each]) => one.name === holding && each.prompt === prompt);
    const pages = Math.ceil(found.length / PAGE);
    page = held < 0 ? Math.max(0, Math.min(page, pages - 1)) : Math.floor(held / PAGE);
    const items = found.slice(page * PAGE, (page + 1) * PAGE).map(([one, each]) => ({ ...each, run: one.name }));
    return { among: among.length, total: found.length, page, pages, items };
  },
  counterparts(question) {
    const { asked, origin } = embeddedGeneration(question);
    return (question.other ? [runNamed(question.other)] : embedded.runs).flatMap(({ name, generations }) => {
      const alike = generations.filter((each) => each.asked === asked);
      return alike.length ? [{ ...(alike.find((each) => each.origin === origin) ?? alike[0]), run: name }] : [];
    });
  },
  divergence(question) {
    const difference = embeddedDifference(question);
    return difference && { from: difference.from, start: 0, values: unpacked(difference.kl) };
  },
  distance(question) {
    const { layers, distance } = embeddedDifference(question);
    return { layers, values: layers.length ? inGroups(unpacked(distance), layers.length)[question.step] : [] };
  },
  examples(question) {
    const { generations } = runNamed(question.run);
    const sign = question.sign === "lowest" ? -1 : 1;
    const items = generations.flatMap((generation) => {
      const skipped = question.steps === "all" ? 0 : -generation.start;
      const values = embeddedUnit(question, generation).slice(skipped);
      if (!values.length) return [];
      const best = values.reduce((most, value, at) => (sign * value > sign * values[most] ? at : most), 0);
      const [{ prompt, first, pieces, names }, start] = [generation, generation.start + skipped];
      const read = start + best - 1 - first;
      const [before, after] = [pieces.slice(Math.max(0, read - 14), read), pieces.slice(read + 1, read + 5)];
      return [
        {
          prompt,
          step: start + best,
          value: values[best],
          around: [before.join(""), pieces[read] || names[read], after.join("")],
        },
      ];
    });
    return { items: items.sort((a, b) => sign * (b.value - a.value)).slice(0, 20), among: generations.length };
  },
  probes: ({ run }) => answered(runNamed(run).probes),
  ranking: ({ run, site, layer }) => answered(runNamed(run).probes.rankings[`${site}:${layer}`]),
  influence: ({ run, outcome }) => answered(runNamed(run).influences[outcome]),
};
