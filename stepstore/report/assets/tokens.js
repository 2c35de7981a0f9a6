// A text, token by token. The tokens are inline, so that the browser joins and orders their letters as usual.
// In these scripts, letters join or combine, and any gap between two tokens would part them.
const JOINING = /[\u0590-\u109f\u1780-\u18af]/;
const BYTES = /\\x[0-9a-f]{2}/;

const tokenName = (generation, step) =>
  generation.names[step - generation.first] ?? generation.pieces[step - generation.first];
const lastStep = (generation) => generation.first + generation.pieces.length - 1;
const ending = (generation) => `${counted(generation.words, "word")}, ${ENDINGS[generation.reason]}`;

/** Fill a box with the tokens that the steps from `first` to `last` chose. */
function drawTokens(box, generation, first, last) {
  const spans = document.createDocumentFragment();
  for (let step = first; step <= last; step++) {
    const [piece, name] = [generation.pieces[step - generation.first], generation.names[step - generation.first]];
    // A character that spans tokens stands in the last of them. The others are thin, and their bytes are in the title.
    const kind = piece ? "" : BYTES.test(name) ? "thin" : "silent";
    const text =
      kind === "silent" ? name || "∅" : piece.replaceAll("\n", generation.first === -1 && step < 0 ? "↵" : "↵\n");
    const span = element("span", `${kind} ${step < 0 ? "prompt" : ""}`.trim(), text);
    span.dataset.step = step;
    spans.append(span);
  }
  box.classList.toggle("joining", JOINING.test(generation.pieces.join("")));
  box.replaceChildren(spans);
}

/** Colour the tokens in a box, or without a colouring take their colours away. */
function paintTokens(box, generation, colouring) {
  const { start, values = [], name, scale, lag = 0 } = colouring ?? {};
  box.lag = lag ?? 0;
  for (const span of box.querySelectorAll("[data-step]")) {
    const step = Number(span.dataset.step);
    const [token, value] = [quoted(tokenName(generation, step)), values[step + box.lag - start] ?? null];
    const verb = lag === null ? "" : `step ${step + lag} ${lag ? "read" : "chose"} `;
    span.title = value === null ? token : `${verb}${token}, ${name}: ${scale.spell(value)}`;
    if (value === null) span.removeAttribute("style");
    else scale.paint(span, value);
  }
}

/** The text whose steps the arrow keys move through: its scrolling `box`, its `first` and `last` steps, and the open one. */
let stepped = null;

/** Outline the token that a step chose, and underline the one that it read. */
function markStep(step) {
  const { box, chart } = stepped;
  for (const each of box.querySelectorAll(".read, .current")) each.classList.remove("read", "current");
  for (const each of box.querySelectorAll(`[data-step="${step - 1}"]`)) each.classList.add("read");
  for (const each of box.querySelectorAll(`[data-step="${step}"]`)) each.classList.add("current");
  if (chart) markTrace(chart, step);
  stepped.step = step;
}

const clampStep = ({ first, last }, step) => Math.max(first, Math.min(last, Math.round(step) || 0));

let nextAddress;
/** Browsers limit how often the address may change, so a key that is held down moves only the marks at once. */
function chooseStep(step, delay = 0) {
  if (!stepped) return;
  const chosen = clampStep(stepped, step);
  markStep(chosen);
  reveal(stepped.box, stepped.box.querySelector(".current"));
  clearTimeout(nextAddress);
  const update = () => go({ step: chosen }, { isSmall: true });
  if (delay) nextAddress = setTimeout(update, delay);
  else update();
}

document.addEventListener("click", ({ target }) => {
  // A click opens the step whose value coloured the token.
  if (target.dataset.step) chooseStep(Number(target.dataset.step) + (target.closest(".tokens").lag ?? 0));
  if (target.dataset.move) chooseStep(stepped?.step + Number(target.dataset.move));
});
document.addEventListener("keydown", (event) => {
  const move = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
  const isTyping = event.target.matches("input:not([type=checkbox])");
  if (!move || isTyping || event.altKey || event.metaKey || event.ctrlKey || !stepped) return;
  event.preventDefault();
  chooseStep(stepped.step + move, event.repeat ? 120 : 0);
});
