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

/** A link to another view, which can also be opened in a new tab. */
function link(changes, ...children) {
  const made = element("a", "", ...children);
  const point = () => (made.href = addressOf(changes));
  point();
  made.addEventListener("pointerdown", point);
  made.addEventListener("click", (event) => {
    if (event.ctrlKey || event.metaKey || event.shiftKey) return;
    event.preventDefault();
    go(changes);
  });
  return made;
}

/** Fill a menu with (value, label) pairs. An unchanged menu is left alone, since it may be open. */
function fillMenu(menu, options, chosen) {
  if (menu.dataset.options !== JSON.stringify(options)) {
    menu.dataset.options = JSON.stringify(options);
    menu.replaceChildren(...options.map(([value, label]) => new Option(label, value)));
  }
  if (options.some(([value]) => String(value) === String(chosen))) menu.value = chosen;
}

/** Make a table's row. Cells that are no elements of a table get one. */
const tableRow = (...cells) => element("tr", "", ...cells.map((cell) => (cell.tagName === "TD" ? cell : element("td", "", cell))));
const numberCell = (text) => element("td", "n", text);
const headerRow = (...names) => element("tr", "", ...names.map((name) => element("th", "", name)));

function withBar(target, fraction) {
  target.style.background = `linear-gradient(to right, #cfe7f5 ${100 * fraction}%, transparent 0)`;
  return target;
}

/** Scroll a box, and never the page, until an element inside it shows. */
function reveal(box, target) {
  const [outer, inner] = [box.getBoundingClientRect(), target.getBoundingClientRect()];
  if (inner.top < outer.top || inner.bottom > outer.bottom) box.scrollTop += inner.top - outer.top - outer.height / 2;
}

const whole = (number) => number.toLocaleString("en");
const counted = (number, noun) => `${whole(number)} ${noun}${number === 1 ? "" : "s"}`;
const percent = (fraction) => (fraction === null ? "unknown" : `${(100 * fraction).toFixed(1)}%`);
const largest = (values) => values.reduce((most, value) => Math.max(most, Math.abs(value) || 0), 0) || 1;
const minus = (text) => text.replace("-", "−");
const withInterval = ([value, low, high]) =>
  minus(value.toFixed(2)) + (low === null ? "" : ` (${minus(low.toFixed(2))} to ${minus(high.toFixed(2))})`);

function signed(value) {
  const size = Math.abs(value);
  return `${value < 0 ? "−" : "+"}${size >= 0.01 || !size ? size.toFixed(2) : size.toPrecision(2)}`;
}

/** Quote a token, so that its spaces show. The marks keep right-to-left text from reordering its neighbours. */
function quoted(text) {
  const escaped = text.replace(/[\0-\x1f]/g, (char) => JSON.stringify(char).slice(1, -1));
  return /[\u0590-\u08ff]/.test(text) ? `"\u2068${escaped}\u2069"` : `"${escaped}"`;
}
