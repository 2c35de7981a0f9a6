// A report answers the page's questions from the data inside it. The explorer's server answers the same ones.
const embedded = JSON.parse(byId("data").textContent);
const PAGE = 50;
const ABSENT = -32768;
const NEEDS_EXPLORER = "A report does not hold this. To see it, run: stepstore view";

function embeddedRun(name) {
  const run = embedded.runs.find((each) => each.name === name);
  if (!run) throw new Error(`There is no run ${name} here.`);
  return run;
}

function embeddedGeneration({ run, prompt }) {
  const generation = embeddedRun(run).generations.find((each) => each.prompt === prompt);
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

/** A generation's DLA by step, layer and row. */
function embeddedGrid(question) {
  const [run, generation] = [embeddedRun(question.run), embeddedGeneration(question)];
  if (!generation.dla) throw new Error("This generation has no attribution.");
  return inGroups(inGroups(unpacked(generation.dla), run.rows.length), run.layers.length);
}

function atStep(question, byStep) {
  const found = byStep[question.step - embeddedGeneration(question).start];
  if (!found) throw new Error(`Step ${question.step} of this text was not recorded.`);
  return found;
}

function embeddedUnit({ run, site, layer, unit }, generation) {
  const at = embeddedRun(run).units.findIndex((each) => String(each) === String([site, layer, unit]));
  if (at < 0) throw new Error(NEEDS_EXPLORER);
  return generation.units ? unpacked(generation.units[at]) : [];
}

/** Tell for each generation of a run whether it matches a text, or a condition such as n=1. */
function matchingTerm({ generations, numberColumns }, term) {
  const lower = (text) => text.replaceAll("İ", "i").toLowerCase();
  const fold = (name) => name.toLowerCase().trim().replace(/\s+/g, "_");
  const [, name, sign, typed] = term.match(/^([^<>=!]+)([<>=!]=|[<>=])(.*)$/s) ?? [];
  const entries = generations.map(({ words, steps, reason, asked, text, columns, counts }) => {
    const own = Object.entries({ words, n_steps: steps, finish_reason: reason, prompt_text: asked, completion: text, ...counts });
    return name && [...own, ...columns].find(([column]) => fold(column) === fold(name));
  });
  if (!entries[0]) {
    return generations.map((each) => {
      each.searched ??= [each.asked, each.text, ...each.columns.map(([, value]) => value)].map(lower).join("\n");
      return each.searched.includes(lower(term));
    });
  }
  if (!typed) return generations.map(() => true); // The value may not have been typed yet.
  const [column, first] = entries[0];
  const isNumeric = typeof first === "number" || numberColumns.includes(column);
  return meetsCondition(entries.map(([, cell]) => String(cell)), isNumeric, sign, typed);
}

const EMBEDDED_ANSWERS = {
  runs: () => embedded,
  generation: embeddedGeneration,
  attribution: (question) => atStep(question, embeddedGrid(question)),
  alternatives(question) {
    const { alternatives } = embeddedGeneration(question);
    return alternatives ? atStep(question, alternatives) : [];
  },
  lens(question) {
    const byStep = inGroups(unpacked(embeddedGeneration(question).lens), embeddedRun(question.run).layers.length);
    return { logit: atStep(question, byStep) };
  },
  search({ run, query, page }) {
    const terms = (query.match(/(?:"[^"]*"?|[^\s"])+/g) ?? []).map((term) => term.replaceAll('"', ""));
    const runs = run ? [embeddedRun(run)] : embedded.runs;
    const among = runs.flatMap((one) => one.generations);
    const found = runs.flatMap((one) => {
      const matching = terms.map((term) => matchingTerm(one, term));
      return one.generations.filter((_, at) => matching.every((each) => each[at])).map((each) => [one, each]);
    });
    const pages = Math.ceil(found.length / PAGE);
    page = Math.max(0, Math.min(page, pages - 1));
    const items = found.slice(page * PAGE, (page + 1) * PAGE).map(([one, each]) => ({ ...each, run: one.name }));
    return { among: among.length, total: found.length, page, pages, items };
  },
  unit(question) {
    const generation = embeddedGeneration(question);
    return { start: generation.start, values: embeddedUnit(question, generation) };
  },
  component(question) {
    const layer = embeddedRun(question.run).layers.indexOf(question.layer);
    const values = embeddedGrid(question).map((step) => step[layer]?.[question.row] ?? null);
    return { start: embeddedGeneration(question).start, values };
  },
  total(question) {
    const rows = (layer) => (question.part === "MLP" ? layer.slice(-1) : layer.slice(0, -1));
    const values = embeddedGrid(question).map((step) => step.flatMap(rows).reduce((sum, value) => sum + value, 0));
    return { start: embeddedGeneration(question).start, values };
  },
  examples(question) {
    const { generations } = embeddedRun(question.run);
    const sign = question.sign === "lowest" ? -1 : 1;
    const items = generations.flatMap((generation) => {
      const skipped = question.steps === "all" ? 0 : -generation.start;
      const values = embeddedUnit(question, generation).slice(skipped);
      if (!values.length) return [];
      const best = values.reduce((most, value, at) => (sign * value > sign * values[most] ? at : most), 0);
      const [{ prompt, first, pieces, names }, start] = [generation, generation.start + skipped];
      const read = start + best - 1 - first;
      const [before, after] = [pieces.slice(Math.max(0, read - 14), read), pieces.slice(read + 1, read + 5)];
      return [{ prompt, step: start + best, value: values[best], around: [before.join(""), pieces[read] || names[read], after.join("")] }];
    });
    return { items: items.sort((a, b) => sign * (b.value - a.value)).slice(0, 20), among: generations.length };
  },
  probes({ run }) {
    const { probes } = embeddedRun(run);
    if (!probes || probes.error) throw new Error(probes?.error ?? NEEDS_EXPLORER);
    return probes;
  },
  ranking({ run, site, layer }) {
    const ranking = embeddedRun(run).probes?.rankings?.[`${site}:${layer}`];
    if (!ranking) throw new Error("A report ranks the units of only the ringed layers. For others, run: stepstore view");
    return ranking;
  },
  partings({ run, prompt }) {
    const baseline = embeddedRun(run).baseline ?? run;
    const sweep = [embeddedRun(baseline), ...embedded.runs.filter((each) => each.baseline === baseline)];
    embeddedGeneration({ run: baseline, prompt });
    return sweep.flatMap(({ name, generations }) =>
      generations.filter((each) => each.prompt === prompt).map((each) => ({ ...each, run: name })),
    );
  },
};
