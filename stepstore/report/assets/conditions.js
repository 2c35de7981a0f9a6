// Conditions such as n>=5 in a report's search. They follow `matches` in values.py, which the explorer's server uses.
const TRUTHS = new Map(Object.entries({ true: 1, yes: 1, 1: 1, false: 0, no: 0, 0: 0 }));
const MISSING_MARK = /^(na|#?n\/a|<na>|nan|null|none)$/i;
const DECIMAL = /^-?(0|[1-9]\d*)(\.\d+)?(e[-+]\d+)?$/i;
const truthOf = (text) => TRUTHS.get(text.trim().toLowerCase());
const isTrueOrFalse = (text) => /^(true|false)$/i.test(text.trim());

/** Test each cell of a column, given as texts. An empty cell meets no comparison with a value. */
function meetsCondition(cells, isNumeric, sign, typed) {
  const wanted = typed.replace(/^'(.*)'$/s, "$1");
  const others = cells.filter((cell) => cell && !MISSING_MARK.test(cell.trim()));
  const hasMarks = !MISSING_MARK.test(wanted) && others.length && others.every((cell) => truthOf(cell) >= 0 || DECIMAL.test(cell.trim()));
  const isFilled = (cell) => cell !== "" && !(hasMarks && MISSING_MARK.test(cell.trim()));
  if (!wanted) return cells.map((cell) => isFilled(cell) === (sign === "!="));
  const value = comparedAs(cells.filter(isFilled), isNumeric, /[<>]/.test(sign), wanted);
  const b = value(wanted);
  return cells.map((cell) => {
    const a = value(cell);
    return isFilled(cell) && ({ "<": a < b, ">": a > b, "<=": a <= b, ">=": a >= b, "!=": a !== b }[sign] ?? a === b);
  });
}

/** Return the function that turns a cell, or the wanted value, into what is compared. */
function comparedAs(cells, isNumeric, isOrdered, wanted) {
  const areFlags = cells.every((cell) => truthOf(cell) >= 0) && truthOf(wanted) >= 0;
  if (areFlags && (isNumeric || isTrueOrFalse(wanted) || cells.some(isTrueOrFalse))) return truthOf;
  const isNumber = !Number.isNaN(Number(wanted));
  if (isNumeric && !isNumber) throw new Error(`That column is compared as a number, and ${wanted} is none.`);
  if (isNumeric || (isOrdered && isNumber)) return Number;
  if (isTrueOrFalse(wanted)) return (text) => text.trim().toLowerCase();
  if (isOrdered || cells.includes(wanted)) return String;
  // Quantities such as 0.50 and 0.75 are formatted alike. Labels such as the versions 3.9 and 3.10 are not.
  const decimals = new Set(cells.map((cell) => cell.trim().split(".")[1]?.length));
  const areQuantities = [wanted, ...cells].every((text) => DECIMAL.test(text.trim())) && (decimals.size === 1 || /e/i.test(cells.join("")));
  return areQuantities ? Number : (text) => text.trim();
}
