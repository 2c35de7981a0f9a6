// Showing the view that the address names, and keeping up with a store that is being written.
const WATCH_MILLISECONDS = 2000;
let openRun;
let showing = 0;
// This is read at once, since the browser's own early scrolling overwrites it while a slow page loads.
const scrollBeforeReload = history.state?.scroll;

async function showView({ mayScroll = true } = {}) {
  const [view, isFirstView, turn] = [currentView(), !showing, ++showing];
  clearTimeout(nextAddress);
  showListControls(view);
  const listed = showList(listing(view));
  const first = view.run ? { run: view.run, prompt: Number(view.prompt ?? 0) } : (await listed)?.[0];
  if (turn !== showing) return;
  const [text, run] = [first && { run: first.run, prompt: first.prompt }, runNamed(first?.run)];
  const isCurrent = () => turn === showing;
  openRun = run?.name;
  byId("nothing").hidden = Boolean(text) || byId("found").classList.contains("failed");
  listed.then(() => isCurrent() && markListed(text?.run, text?.prompt));
  const parts = {
    detail: showDetail(view, run, text, isCurrent),
    "unit-examples": showExamples(view.unit && examplesOf(view, view.of ?? openRun)),
    ranking: showAnalyses(view, run),
    "side-by-side": showComparison(view, run, text?.prompt),
  };
  if (mayScroll && isFirstView && scrollBeforeReload !== undefined) {
    // The browser itself restores the place too early, while the page is still short.
    await Promise.all([listed, parts.detail, parts["side-by-side"]]);
    await opened?.drawn;
    return isCurrent() && scrollTo(0, scrollBeforeReload);
  }
  if (!mayScroll || !view.at) return;
  await Promise.all([parts.detail, view.at === "unit-examples" ? null : parts[view.at]]);
  if (isFirstView && view.at !== "detail") await opened?.drawn;
  if (isCurrent()) scrollToPart(byId(view.at));
}

/** Scroll to a part of the page, unless its top is in the upper half of the window already. */
function scrollToPart(part) {
  const top = part?.getBoundingClientRect().top;
  if (top < 0 || top > innerHeight / 2) part.scrollIntoView();
}

async function showDetail(view, run, text, isCurrent) {
  const generation = await showGeneration(text);
  if (!generation || !isCurrent()) return;
  const [colour, step] = [colouringOf(view, run, generation), clampStep(generation, Math.round(view.step ?? 0) || 0)];
  opened.text = text;
  showColourControls(run, generation, colour);
  markStep(step);
  showColours(generation.steps && { text, colour, step: colour.startsWith("head:") ? step : null, width: innerWidth, turn: opened.turn });
  opened.drawn = showStep(view, run, text, generation, step);
}

function showStore() {
  const { runs, notes } = store;
  const sum = (count) => runs.reduce((total, run) => total + count(run), 0);
  const [total, held] = [sum((run) => run.total), sum((run) => run.generations?.length ?? run.total)];
  const sample = ` To stay under 20 MB, with at most 1,000 of a run, this page holds a random sample of ${whole(held)} of them.`;
  byId("summary").textContent = `${counted(runs.length, "run")}, ${counted(total, "generation")}.${held < total ? sample : ""}`;
  const unfinished = runs.filter((run) => run.total < run.planned).map((run) =>
    `${run.name} is unfinished, with ${whole(run.total)} of ${counted(run.planned, "prompt")}. More appear as they are written.`,
  );
  byId("notes").replaceChildren(...[...notes, ...unfinished].map((note) => element("p", "note", note)));
  const described = runs.map((run) => {
    const here = run.generations ? ` (${whole(run.generations.length)} here)` : "";
    const sizes = element("span", "quiet", ` ${counted(run.total, "generation")}${here}, ${counted(run.steps, "step")}`);
    const facts = Object.entries(run.facts).flatMap(([name, value]) => [element("dt", "", name), element("dd", "", value)]);
    const details = element("details", "", element("summary", "", element("b", "", run.name), sizes), element("dl", "", ...facts));
    return Object.assign(details, { open: runs.length <= 4 });
  });
  byId("settings").replaceChildren(...described);
}

async function watch() {
  try {
    const found = await ask("runs", {});
    const [isFirst, hadFailed] = [!showing, !byId("trouble").hidden];
    byId("trouble").hidden = true;
    if (isFirst || hadFailed || JSON.stringify(found) !== JSON.stringify(store)) {
      store = found;
      forgetFailures();
      showStore();
      showView({ mayScroll: isFirst });
    }
  } catch (error) {
    Object.assign(byId("trouble"), { hidden: false, textContent: error.message });
  }
  if (!embedded) setTimeout(watch, WATCH_MILLISECONDS);
}

for (const anchor of document.querySelectorAll("nav a")) {
  anchor.addEventListener("click", (event) => {
    event.preventDefault();
    const part = anchor.getAttribute("href").replace("#at=", "");
    go({ at: part });
    byId(part).scrollIntoView();
  });
}
addEventListener("popstate", () => showView());
let scrolling;
addEventListener("scroll", () => {
  clearTimeout(scrolling);
  scrolling = setTimeout(() => history.replaceState({ scroll: scrollY }, ""), 100);
});
addEventListener("resize", () => showing && showView({ mayScroll: false }));
watch();
