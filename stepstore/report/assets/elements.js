// Building elements and writing numbers. Text from the store only ever becomes text nodes.
const byId = (id) => document.getElementById(id);
const ENDINGS = { eos: "ended by itself", stop: "stopped", length: "cut off by the limit", nonfinite: "overflowed" };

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

/** Fill a menu with (value, label, optional group) entries. An unchanged menu is left alone, since it may be open. */
function fillMenu(menu, options, chosen) {
  if (menu.dataset.options !== JSON.stringify(options)) {
    menu.dataset.options = JSON.stringify(options);
    menu.replaceChildren();
    for (const [value, label, group] of options) {
      if (group && menu.lastChild?.label !== group) menu.append(Object.assign(element("optgroup"), { label: group }));
      (group ? menu.lastChild : menu).append(new Option(label, value));
    }
  }
  if (options.some(([value]) => String(value) === String(chosen))) menu.value = chosen;
}

const onChange = (id, act) => byId(id).addEventListener("change", ({ target }) => act(target.value));
const definitions = (entries) =>
  entries.flatMap(([name, value]) => [element("dt", "", name), element("dd", "", value)]);

/** Give the class `current` to those of some elements that pass a test, and take it from the others. */
function markCurrent(elements, isCurrent) {
  for (const each of elements) each.classList.toggle("current", Boolean(isCurrent(each)));
}

/** Make a table's row. Cells that are no elements of a table get one. */
const tableRow = (...cells) =>
  element("tr", "", ...cells.map((cell) => (cell.tagName === "TD" ? cell : element("td", "", cell))));
const numberCell = (text) => element("td", "n", text);
const headerRow = (...names) => element("tr", "", ...names.map((name) => element("th", "", name)));

function withBar(target, fraction) {
  target.style.background = `linear-gradient(to right, #cfe7f5 ${100 * fraction}%, transparent 0)`;
  return target;
}

const whole = (number) => number.toLocaleString("en");
const counted = (number, noun) => `${whole(number)} ${noun}${number === 1 ? "" : "s"}`;
const percent = (fraction) => (fraction === null ? "unknown" : `${(100 * fraction).toFixed(1)}%`);
const largest = (values) => values.reduce((most, value) => Math.max(most, Math.abs(value) || 0), 0) || 1;
const extent = (values) =>
  values.reduce(([low, high], value) => [Math.min(low, value), Math.max(high, value)], [Infinity, -Infinity]);
const minus = (text) => text.replace("-", "−");
const withInterval = ([value, low, high]) =>
  minus(value.toFixed(2)) + (low === null ? "" : ` (${minus(low.toFixed(2))} to ${minus(high.toFixed(2))})`);

/** Write whole numbers compactly, such as "0 to 3, 7". */
function ranges(numbers) {
  const firsts = numbers.filter((number) => !numbers.includes(number - 1));
  const lasts = numbers.filter((number) => !numbers.includes(number + 1));
  return firsts.map((first, at) => (first === lasts[at] ? first : `${first} to ${lasts[at]}`)).join(", ");
}

function signed(value) {
  const size = Math.abs(value);
  if (!size) return "0";
  return `${value < 0 ? "−" : "+"}${size >= 0.1 ? size.toFixed(2) : size.toPrecision(2)}`;
}

const unsigned = (value) => signed(value).replace("+", "");

/** Quote a token, so that its spaces show. The marks keep right-to-left text from reordering its neighbours. */
function quoted(text) {
  const escaped = text.replace(/[\0-\x1f]/g, (char) => JSON.stringify(char).slice(1, -1));
  return /[\u0590-\u08ff]/.test(text) ? `"\u2068${escaped}\u2069"` : `"${escaped}"`;
}
