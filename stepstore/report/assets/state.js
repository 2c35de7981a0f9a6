// The view is in the address, after the #. Every action changes the address, and the page then follows it.
let store = { runs: [], notes: [] };
const runNamed = (name) => store.runs.find((run) => run.name === name);
const currentView = () => Object.fromEntries(new URLSearchParams(location.hash.slice(1)));

function shortName(name) {
  const hasOneModel = new Set(store.runs.map((run) => run.name.split("/")[0])).size === 1;
  return hasOneModel ? name.split("/")[1] : name;
}

function addressOf(changes) {
  const entries = Object.entries({ ...currentView(), at: null, ...changes });
  const kept = entries.filter(([, value]) => value !== null && value !== undefined && value !== "");
  return `#${String(new URLSearchParams(kept)).replaceAll("%2F", "/").replaceAll("%3A", ":")}`;
}

/** Change the view. `at` names an element to scroll to. Small changes replace the view that Back would return to. */
async function go(changes, { isSmall = false } = {}) {
  const address = addressOf(changes);
  history[isSmall || address === location.hash ? "replaceState" : "pushState"]({ scroll: scrollY }, "", address);
  await showView();
}

/** Get an answer from the report's data or from the server. The server is asked again until it has one. */
async function ask(question, parameters, { onProgress, isStale } = {}) {
  if (embedded) {
    if (!EMBEDDED_ANSWERS[question]) throw new Error(NEEDS_EXPLORER);
    return EMBEDDED_ANSWERS[question](parameters);
  }
  const query = new URLSearchParams({ ...parameters, token: new URLSearchParams(location.search).get("token") });
  while (!isStale?.()) {
    const response = await fetch(`api/${question}?${query}`).catch(() => null);
    if (!response?.ok) throw new Error("The explorer has stopped. Start it again, and open the address that it prints.");
    const reply = await response.json();
    if ("error" in reply) throw new Error(reply.error);
    if ("answer" in reply) return reply.answer;
    onProgress?.(reply.progress);
  }
  throw new Error("This was not needed any more.");
}

const panes = [];
/** Let the parts that failed try again. The store may have gained what they lacked. */
const forgetFailures = () => panes.forEach((forget) => forget());
const isFinished = (name) => !(runNamed(name)?.total < runNamed(name)?.planned);

/**
 * Make a part of the page that is drawn from an answer.
 *
 * The function that this returns takes what the part depends on, and draws it again if that has changed. `draw` gets
 * it too, with a way to ask. While it waits, the old content is dimmed. If it fails, a message takes its place.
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
      if (isStale()) throw new Error("This was not needed any more.");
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
    const key = JSON.stringify(inputs ?? null);
    box.hidden = !inputs;
    if (key !== shown) drawing = redraw(inputs, (shown = key));
    return drawing;
  };
}
