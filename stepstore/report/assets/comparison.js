// An edited run beside the unedited one, from the token at which they part, and the same prompt in all their sweep.
const MARKS = { kept: "span", dropped: "del", added: "ins" };

/** The edited run that the view names, or else one that goes with the open run. */
function comparedRun(view, run) {
  const edited = store.runs.filter((each) => each.baseline);
  const choices = [(each) => each.name === view.edited, (each) => each === run, (each) => each.baseline === run?.name];
  return choices.map((test) => edited.find(test)).find(Boolean) ?? edited[0];
}

function partedText({ shared, changes }, leftOut, isMarked) {
  const rest = changes.filter(([change]) => change !== leftOut).map(([change, text]) => element(isMarked ? MARKS[change] : "span", "", text));
  return element("div", "text", element("span", "shared", shared), ...rest);
}

const showCases = pane("cases", async ({ run, query }, ask) => {
  const found = await ask("search", { run, query, page: 0 });
  return (found.total ? found : await ask("search", { run, query: "", page: 0 })).items;
});

const showPair = pane("pair", async ({ run, prompt, isMarked }, ask) => {
  const texts = await ask("partings", { run, prompt });
  const [before, after] = [texts[0], texts.find((each) => each.run === run)];
  if (!after) throw new Error(`${run} has no prompt ${prompt} here.`);
  const open = (text, step) => link({ run: text.run, prompt, step, edited: run, at: "detail" }, shortName(text.run));
  const ending = (text) => `${counted(text.words, "word")}, ${ENDINGS[text.reason]}`;
  const { step } = after.parting;
  byId("case-asked").textContent = before.asked;
  byId("parting").textContent = step === null ? "The two texts are the same." : `The texts part at step ${step}. What they share is grey.`;
  const sides = [[before, "added"], [after, "dropped"]].map(([text, leftOut]) =>
    element("div", "", element("p", "quiet", open(text, step), ` · ${ending(text)}`), partedText(after.parting, leftOut, isMarked)),
  );
  byId("sides").replaceChildren(...sides);
  const rows = texts.map((text) => {
    const parts = text.parting && text.parting.step !== null ? `, parts at step ${text.parting.step}` : "";
    const shown = text.parting ? partedText(text.parting, "dropped", isMarked) : element("div", "text", text.text);
    return tableRow(element("td", "", open(text, text.parting?.step), element("div", "quiet", ending(text) + parts)), shown);
  });
  byId("texts").replaceChildren(...(texts.length > 2 ? rows : []));
  return before.asked;
});

async function showComparison(view, run, prompt) {
  const edited = comparedRun(view, run);
  byId("side-by-side").hidden = byId("to-side-by-side").hidden = !edited;
  if (!edited) return;
  fillMenu(byId("sweep"), store.runs.filter((each) => each.baseline).map(({ name }) => [name, shortName(name)]), edited.name);
  byId("marked").checked = !view.plain;
  const cases = (await showCases({ run: edited.name, query: view.q ?? "", total: edited.total })) ?? [];
  if (String(Object.entries(view)) !== String(Object.entries(currentView()))) return;
  const isOpen = run && (run.baseline ?? run.name) === edited.baseline;
  const chosen = Number(view.case ?? (isOpen ? prompt : cases[0]?.prompt));
  const asked = await showPair(!Number.isNaN(chosen) && { run: edited.name, prompt: chosen, isMarked: !view.plain, total: edited.total });
  if (asked === null) return;
  const listed = cases.some((each) => each.prompt === chosen) || Number.isNaN(chosen) ? cases : [{ prompt: chosen, asked: asked ?? "" }, ...cases];
  fillMenu(byId("case"), listed.map((each) => [each.prompt, `#${each.prompt} ${each.asked.slice(0, 70)}`]), chosen);
}

byId("sweep").addEventListener("change", ({ target }) => go({ edited: target.value, at: "side-by-side" }));
byId("case").addEventListener("change", ({ target }) => go({ case: target.value, at: "side-by-side" }));
byId("marked").addEventListener("change", ({ target }) => go({ plain: target.checked ? null : 1 }, { isSmall: true }));
