// Turning values into colours. A scale has `paint` and `spell` for a value, `keys` for the legend, and a `note`.
// These are the colours of positive and negative values. The first pair is that of the figures' heat maps.
const HEAT = [
  [178, 24, 43],
  [33, 102, 172],
];
const VERDICT = [
  [0, 114, 178],
  [213, 94, 0],
];
const CATEGORIES = ["#a6d3ee", "#f6c49f", "#9fdcc8", "#e9c3d9", "#f3e78f", "#c3c0ea", "#d5c3a8", "#cfd4da"];
const MOST_KEYS = 16;

/** White at a fraction of 0, and the full colour at 1 or -1. */
function paint(target, fraction, [positive, negative] = HEAT) {
  const strength = Math.min(1, Math.abs(fraction));
  const mixed = (fraction < 0 ? negative : positive).map((channel) => Math.round(247 + (channel - 247) * strength));
  target.style.backgroundColor = `rgb(${mixed})`;
  target.style.color = strength > 0.7 ? "white" : "";
  return target;
}

/** Fit the colours to the values of one text. White is 0, or with `mayShift` the nearest value if all have one sign. */
function fittedScale({ start, values }, generation, { mayShift = false } = {}) {
  // The first position of a prompt often has values so large that all others would be white.
  const skipsFirst = start < 0 && start === 1 - generation.counts.n_input;
  const known = values.slice(skipsFirst ? 1 : 0).filter((value) => value !== null);
  const [low, high] = extent(known);
  const isShifted = mayShift && low < high && (low > 0 || high < 0);
  const white = isShifted ? (low > 0 ? low : high) : 0;
  const limit = largest(known.map((value) => value - white));
  const keys = [...(low < white ? [white - limit] : []), white, ...(high > white ? [white + limit] : [])];
  return {
    paint: (target, value) => paint(target, (value - white) / limit),
    spell: signed,
    keys,
    isOutlier: (value) => Math.abs(value - white) > 3 * limit,
    note:
      `Each text has its own scale, ${isShifted ? "from its lowest value to its highest" : "up to its largest value"}` +
      `${skipsFirst ? ", apart from the prompt's first position" : ""}.`,
  };
}

const FRACTIONS = {
  paint: (target, value) => paint(target, 0.6 * value, VERDICT),
  spell: percent,
  keys: [0, 0.5, 1],
  note: "All texts have the same scale.",
};

const SIGNS = {
  paint: (target, value) => paint(target, 0.35 * value, VERDICT),
  spell: (value) => ["past the target, or an early end", "not counted", "within the target"][value + 1],
  keys: [1, -1],
  isCategorical: true,
};

/** Give each label a colour. Those that many texts share, such as roles, keep theirs from text to text. */
function categoryScale(values) {
  const labels = [...new Set(values.filter((value) => value !== null))];
  const usual = ["assistant", "user", "system", "tool"];
  const ordered = labels.every((label) => usual.includes(label))
    ? usual
    : [...labels].sort((a, b) => a.localeCompare(b, "en", { numeric: true }));
  const colours = new Map(ordered.map((label, at) => [label, CATEGORIES[at % CATEGORIES.length]]));
  const isFlag = labels.every((label) => /^(true|false)$/i.test(label));
  const colourOf = (label) => (isFlag ? (numberIn(label) ? CATEGORIES[1] : "#f7f7f7") : colours.get(label));
  return {
    paint(target, label) {
      Object.assign(target.style, { backgroundColor: colourOf(label), color: "" });
      return target;
    },
    spell: String,
    keys: labels.slice(0, MOST_KEYS),
    note:
      (isFlag || ordered === usual ? "" : "Each text has its own colours for its values.") +
      (labels.length > CATEGORIES.length ? ` They repeat among these ${labels.length}.` : ""),
    isCategorical: true,
  };
}

function drawLegend(box, { name, meaning, scale, lag }) {
  const keys = scale.keys.map((value) => scale.paint(element("span", "key", scale.spell(value)), value));
  const owner = lag ? "A colour is on the token that its step read." : "A colour is on the token that its step chose.";
  box.replaceChildren(
    element("b", "", name),
    ...keys,
    element("p", "", [meaning, scale.note, lag === null ? "" : owner].filter(Boolean).join(" ")),
  );
}
