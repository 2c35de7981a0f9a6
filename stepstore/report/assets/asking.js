// Getting answers about the store, and drawing parts of the page from them.
let store = { runs: [], notes: [] };
const runNamed = (name) => store.runs.find((run) => run.name === name);
const isFinished = (name) => !(runNamed(name)?.total < runNamed(name)?.planned);
const runOptions = (runs) => runs.map((run) => [run.name, shortName(run.name)]);

/** Name a run as briefly as tells it from the others, since a narrow menu cuts off the end. */
function shortName(name) {
  const [model, run] = name.split("/");
  const models = store.runs.map((each) => each.name.split("/")[0]);
  if (models.every((each) => each === model)) return run;
  const beginnings = [...model.matchAll(/[-_](?=.)/g)].map((match) => model.slice(0, match.index + 1));
  const shared = beginnings.findLast((beginning) => models.every((each) => each.startsWith(beginning))) ?? "";
  return `${run} (${model.slice(shared.length)})`;
}

/** This ends work whose result nobody would see, since the address has changed. */
class Outdated extends Error {}

/** Get an answer from the report's data or from the server. The server is asked again until it has one. */
async function ask(question, parameters, { onProgress, isStale } = {}) {
  if (embedded) {
    if (!EMBEDDED_ANSWERS[question]) throw new Error(NEEDS_EXPLORER);
    return EMBEDDED_ANSWERS[question](parameters);
  }
  const query = new URLSearchParams({ token: new URLSearchParams(location.search).get("token") });
  for (const [name, value] of Object.entries(parameters))
    query.set(name, Array.isArray(value) ? JSON.stringify(value) : value);
  while (!isStale?.()) {
    const response = await fetch(`api/${question}?${query}`).catch(() => null);
    if (!response?.ok)
      throw new Error("The explorer has stopped. Start it again, and open the address that it prints.");
    const reply = await response.json();
    if ("error" in reply) throw new Error(reply.error);
    if ("answer" in reply) return reply.answer;
    onProgress?.(reply.progress);
  }
  throw new Outdated();
}

/** Open another run, on the open prompt if it has that. */
async function switchRun(name, changes = {}) {
  const [{ run, prompt }, turn] = [currentView(), turns];
  document.body.ariaBusy = true;
  const [found] =
    run && prompt ? await ask("counterparts", { run, prompt: Number(prompt), other: name }).catch(() => []) : [];
  if (turn === turns)
    await go({
      run: name,
      prompt: found?.prompt,
      page: null,
      "at-list": null,
      in: currentView().in ? name : null,
      ...changes,
    });
}

const panes = [];
/** Let the parts that failed try again. The store may have gained what they lacked. */
const forgetFailures = () => panes.forEach((forget) => forget());

/**
 * Make a part of the page that is drawn from an answer.
 *
 * The function that this returns takes what the part depends on, and draws it again if that has changed. Without any,
 * the part is hidden. `draw` gets it too, with a way to ask. While it waits, the old content is dimmed. If it fails, a
 * message takes its place.
 */
function pane(id, draw) {
  const box = byId(id);
  const [bar, message] = [element("progress", ""), element("p", "note failure")];
  box.classList.add("pane");
  box.prepend(bar, message);
  message.setAttribute("role", "alert");
  let [shown, drawing] = [];
  panes.push(() => box.matches(".failed[aria-busy=false]") && (shown = undefined));

  async function redraw(inputs, key) {
    const isStale = () => shown !== key;
    const onProgress = (fraction) => !isStale() && fraction !== null && (bar.value = fraction);
    async function askHere(question, parameters) {
      const answer = await ask(question, parameters, { onProgress, isStale });
      if (isStale()) throw new Outdated();
      return answer;
    }
    bar.removeAttribute("value");
    box.setAttribute("aria-busy", true);
    let [result, failure] = [];
    try {
      result = inputs && (await draw(inputs, askHere));
    } catch (error) {
      failure = error.message;
    }
    if (isStale()) return null;
    box.setAttribute("aria-busy", false);
    box.classList.toggle("failed", Boolean(failure));
    message.textContent = failure ?? "";
    return result;
  }

  return (inputs) => {
    const key = JSON.stringify(inputs || null);
    box.hidden = !inputs;
    if (key !== shown) drawing = redraw(inputs, (shown = key));
    return drawing;
  };
}
