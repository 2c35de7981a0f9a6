// One generation, token by token. The tokens are inline, so that the browser joins and orders their letters as usual.
// In these scripts, letters join or combine, and any gap between two tokens would part them.
const JOINING = /[\u0590-\u109f\u1780-\u18af]/;
const BYTES = /\\x[0-9a-f]{2}/;
let opened = null;

const tokenName = (generation, step) => generation.names[step - generation.first] ?? generation.pieces[step - generation.first];
const lastStep = (generation) => generation.first + generation.pieces.length - 1;
const clampStep = (generation, step) => Math.max(generation.first + 1, Math.min(lastStep(generation), step));

const showGeneration = pane("detail", async (text, ask) => {
  const generation = await ask("generation", text);
  const asked = "target" in generation ? ` (${generation.target} asked for)` : "";
  byId("about").textContent =
    `${text.run} #${text.prompt} · ${counted(generation.words, "word")}${asked} · ` +
    `${counted(generation.steps, "step")} · ${ENDINGS[generation.reason]}`;
  byId("asked").textContent = generation.asked;
  byId("columns").hidden = !generation.columns.length;
  byId("columns").lastElementChild.replaceChildren(
    ...generation.columns.flatMap(([name, value]) => [element("dt", "", name), element("dd", "", value)]),
  );
  byId("cut").hidden = !generation.isCut;
  byId("cut").textContent = `Only the steps ${minus(String(generation.first + 1))} to ${whole(lastStep(generation))} are shown.`;
  const spans = generation.pieces.map((_, at) => tokenSpan(generation, at));
  byId("tokens").classList.toggle("joining", JOINING.test(generation.pieces.join("")));
  byId("tokens").replaceChildren();
  spans.forEach((span) => byId("tokens").appendChild(span));
  opened = { generation, spans, lag: 0, turn: showing };
  return generation;
});

function tokenSpan(generation, at) {
  const [step, piece, name] = [generation.first + at, generation.pieces[at], generation.names[at]];
  // A character that spans tokens stands in the last of them. The others are thin, and their bytes are in the title.
  const kind = piece ? "" : BYTES.test(name) ? "partial" : "silent";
  const text = kind === "silent" ? name || "∅" : piece.replaceAll("\n", generation.first === -1 && step < 0 ? "↵" : "↵\n");
  const span = element("span", `${kind} ${step < 0 ? "prompt" : ""}`.trim(), text);
  span.dataset.step = step;
  return span;
}

const showColours = pane("colouring", async ({ text, colour, step }, ask) => {
  const { generation, spans } = opened;
  const [kind, ...details] = colour.split(":");
  for (const span of spans) Object.assign(span, { style: "", title: quoted(tokenName(generation, Number(span.dataset.step))) });
  const found = await COLOURINGS[kind]({ text, generation, step, ask }, ...details);
  const { start, values, name, limit, keys, colours, lag = 0 } = found;
  spans.forEach((span, at) => {
    const value = values[generation.first + at + lag - start] ?? null;
    if (value === null) return;
    const verb = kind === "head" ? `${step} attends to` : `${generation.first + at + lag} ${lag ? "read" : "chose"}`;
    paint(span, value / limit, colours).title = `step ${verb} ${span.title}, ${name}: ${signed(value)}`;
  });
  const swatches = keys.map(([fraction, label]) => paint(element("span", "key", label), fraction, colours));
  byId("legend").replaceChildren(element("b", "", name), ...swatches);
  byId("meaning").textContent = found.meaning;
  opened.lag = lag;
  // Only the first position of a prompt can exceed the limit, and it would flatten all the rest.
  const points = values.map((value, at) => [start + at, Math.abs(value) > 3 * limit ? null : value]);
  opened.markTrace = drawTrace(byId("trace"), points, "step", chooseStep);
  markStep();
});

/** Outline the token that the open step chose, and underline the one that it read. */
function markStep(step = opened.step) {
  const { generation, spans } = opened;
  const [read, chosen] = [spans[step - 1 - generation.first], spans[step - generation.first]];
  for (const each of byId("tokens").querySelectorAll(".read, .chosen")) each.classList.remove("read", "chosen");
  read?.classList.add("read");
  chosen?.classList.add("chosen");
  if (chosen && step !== opened.step) reveal(byId("tokens"), chosen);
  opened.markTrace?.(step);
  opened.step = step;
}

let nextAddress;
/** Browsers limit how often the address may change, so a key that is held down moves only the marks at once. */
function chooseStep(step, delay = 0) {
  if (!byId("detail").matches("[aria-busy=false]:not(.failed, [hidden])")) return;
  markStep(clampStep(opened.generation, step));
  clearTimeout(nextAddress);
  const { text, step: chosen } = opened;
  const update = () => go({ ...text, step: chosen }, { isSmall: true });
  if (delay) nextAddress = setTimeout(update, delay);
  else update();
}

byId("tokens").addEventListener("click", ({ target }) => {
  // A click opens the step whose value coloured the token.
  if (target.dataset.step) chooseStep(Number(target.dataset.step) + opened.lag);
});
document.addEventListener("keydown", (event) => {
  const move = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
  const isTyping = event.target.matches("input:not([type=checkbox])");
  if (!move || isTyping || event.altKey || event.metaKey || event.ctrlKey || !opened) return;
  event.preventDefault();
  chooseStep(opened.step + move, event.repeat ? 120 : 0);
});
