// Reading what was typed into the search. A report and the explorer's server both get the terms that this makes.
const TRUTHS = new Map(Object.entries({ true: 1, yes: 1, false: 0, no: 0 }));
const NUMBER = /^[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?$/;
const CONDITION = /(?<name>"[^"]+"|[^\s"<>=!]+)\s*(?<sign>[<>=!]=|[<>=])\s*(?<value>"[^"]*"?|'[^']*'|[^\s"]*)/y;
const PHRASE = /(?:"[^"]*"?|[^\s"])+/y;
const fold = (name) => name.toLowerCase().trim().replace(/\s+/g, "_");
const lowerCase = (text) => text.replaceAll("İ", "i").toLowerCase();
const unquoted = (text) => text.replace(/^"(.*?)"?$|^'(.*)'$/s, "$1$2");

function numberIn(text) {
  const plain = text.trim().toLowerCase();
  return TRUTHS.get(plain) ?? (NUMBER.test(plain) && Number.isFinite(Number(plain)) ? Number(plain) : null);
}

function matchAt(pattern, query, at) {
  pattern.lastIndex = at;
  return pattern.exec(query);
}

/** Return the terms that all must match, and a hint if the query probably does not say what was meant. */
function parseQuery(query, runs) {
  const columns = [...new Set(runs.flatMap((run) => [...run.columns, ...run.stepColumns]))];
  const parts = [];
  let hint = "";
  for (let at = 0; at < query.length; at++) {
    const condition = matchAt(CONDITION, query, at);
    const { name, sign, value } = condition?.groups ?? {};
    const column = condition && columns.find((each) => fold(each) === fold(unquoted(name)));
    const typed = column ? condition[0] : matchAt(PHRASE, query, at)?.[0];
    if (!typed) continue;
    at += typed.length - 1;
    if (condition && !column && /^\w/.test(name))
      hint = `There is no column ${name}, so it is looked for as text. The columns are: ${columns.join(", ")}.`;
    if (column) parts.push({ typed, isBlank: !value, term: conditionTerm(column, sign, value) });
    else if (/^#\d{1,12}$/.test(typed)) parts.push({ typed, term: { prompt: Number(typed.slice(1)) } });
    else parts.push({ typed, term: { text: typed.replaceAll('"', "") } });
  }
  const joinsConditions = (at) =>
    [parts[at - 1], parts[at + 1]].some((part) => part && ("column" in part.term || "prompt" in part.term));
  const isWord = (pattern, at) => pattern.test(parts[at].typed) && joinsConditions(at);
  if (parts.some((_, at) => isWord(/^(or|\|+)$/i, at)))
    hint = 'All terms must match, so "or" is looked for as a word. Search for each by itself.';
  // The value of a condition may not have been typed yet.
  const kept = parts.filter((part, at) => !part.isBlank && !isWord(/^(and|&+)$/i, at));
  return { terms: kept.map((part) => part.term), hint };
}

function conditionTerm(column, sign, value) {
  const text = unquoted(value.replace(/^([^"'].*)[,;]$/, "$1"));
  return { column, sign: sign === "==" ? "=" : sign, text, number: numberIn(text) };
}

const compares = (a, sign, b) =>
  ({ "<": a < b, ">": a > b, "<=": a <= b, ">=": a >= b, "!=": a !== b, "=": a === b })[sign];

/** Test a cell as `_meets` in search.py does. An empty cell meets no comparison with a value. */
function meetsCondition(cell, isQuantity, term) {
  const [text, number] = [cell.trim().toLowerCase(), numberIn(cell)];
  if (!term.text) return (isQuantity ? number !== null : text !== "") === (term.sign === "!=");
  const isOrdered = /[<>]/.test(term.sign);
  if (term.number !== null && (isQuantity || isOrdered))
    return number !== null && compares(number, term.sign, term.number);
  if (isQuantity && isOrdered) throw new Error(`${term.column} is compared as a number, and ${term.text} is none.`);
  return text !== "" && compares(text, term.sign, term.text.trim().toLowerCase());
}

/** The label of a step, from the steps at which its column changes. */
const labelAt = (changes, step) => changes?.findLast(([first]) => first <= step)?.[1] ?? "";

/** Find the first step of a text whose labels meet all of some conditions, or else return undefined. */
function stepThatMeets(labels, conditions, isQuantity) {
  const meets = (step, term) => meetsCondition(labelAt(labels[term.column], step), isQuantity(term), term);
  const changes = conditions.flatMap(({ column }) => labels[column] ?? []).map(([step]) => step);
  return changes.sort((a, b) => a - b).find((step) => conditions.every((term) => meets(step, term)));
}
