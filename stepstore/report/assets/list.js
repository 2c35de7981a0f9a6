// The list of generations with its search, which stands beside a text and beside a pair of texts.
const SHARED_START = 24;

function searchOf(view) {
  const run = runNamed(view.in);
  return { run: run?.name ?? "", ...parseQuery(view.q ?? "", run ? [run] : store.runs) };
}

const showList = pane("found", async ({ run, terms, hint, page }, ask) => {
  const found = await ask("search", { run, terms, page });
  byId("matches").textContent = `${whole(found.total)} of ${whole(found.among)}`;
  const isCompared = !found.total && terms.some((term) => term.column);
  byId("hint").textContent =
    hint ||
    (isCompared ? 'A condition compares whole values. Put one with spaces in quotes, as in topic="snowy owls".' : "");
  byId("hint").hidden = !byId("hint").textContent;
  byId("pages").hidden = found.pages < 2;
  Object.assign(byId("page"), { max: found.pages, value: found.page + 1 });
  byId("page-count").textContent = `of ${whole(found.pages)}`;
  byId("previous").disabled = found.page === 0;
  byId("next").disabled = found.page + 1 >= found.pages;
  const skipped = sharedStart(found.items.map((item) => item.asked));
  byId("list").replaceChildren(...found.items.map((item) => listEntry(item, skipped, !run && store.runs.length > 1)));
  return found.items;
});

/** Count the characters of the words that all prompts begin with, if they are so many that they would fill the line. */
function sharedStart([first = "", ...others]) {
  let count = 0;
  while (count < first.length && others.every((other) => other[count] === first[count])) count++;
  const upToAWord = first.slice(0, count).search(/\S*$/);
  return count < first.length && upToAWord >= SHARED_START ? upToAWord : 0;
}

function listEntry({ run, prompt, words, asked, text }, skipped, namesRun) {
  const entry = link(
    { run, prompt, step: null, pane: "text" },
    element("span", "quiet label", `#${prompt} · ${counted(words, "word")}${namesRun ? ` · ${shortName(run)}` : ""}`),
    element("span", "quiet", (skipped ? "… " : "") + asked.slice(skipped, skipped + 200)),
    element("span", "", text.trim().slice(0, 200) || "(no text)"),
  );
  return Object.assign(entry, { className: "entry", generation: String([run, prompt]) });
}

/** Draw the list. If the address names no page, it is the one that holds the open text. */
async function listAround(view, still) {
  const { run, terms, hint } = searchOf(view);
  let page = Math.max(0, Math.round(view.page) - 1 || 0);
  if (!view.page && view.run && view.prompt) {
    const holding = ask("search", { run, terms, page, holding: view.run, prompt: Number(view.prompt) });
    page = (await still(holding.catch(() => ({ page })))).page;
  }
  amend({ page: page + 1 });
  return still(showList({ run, terms, hint, page, totals: store.runs.map((each) => each.total) }));
}

/** Show the list, and beside it the open text by calling `showText`. Unless the address names one, that is the first. */
async function showWithList(view, still, showText) {
  fillMenu(byId("run"), [["", "All runs"], ...runOptions(store.runs)], runNamed(view.in)?.name ?? "");
  if (byId("search").value !== (view.q ?? "") && !typing) byId("search").value = view.q ?? "";
  const listed = listAround(view, still);
  listed.catch(() => {}); // The failure is handled below, where the list is waited for.
  let first = view.run && view.prompt ? { run: view.run, prompt: Number(view.prompt) } : null;
  if (view.run && !first) [first] = (await still(ask("search", { run: view.run, terms: [], page: 0 }))).items;
  first ??= (await listed)?.[0];
  const text = first ? { run: first.run, prompt: first.prompt } : null;
  amend({ ...text, pane: document.body.dataset.pane });
  const marked = listed.then(() => {
    markCurrent(byId("list").children, (entry) => entry.generation === String([text?.run, text?.prompt]));
    restorePlaces([byId("list")]);
  });
  await Promise.all([marked, showText(text)]);
}

/** Change what is listed. The first generation of the new list is then the open one. */
const relist = (changes, options) => go({ run: null, prompt: null, step: null, pane: "list", ...changes }, options);

// The server reads the texts at the first search. It can begin while the user types.
const prepareSearch = () =>
  ask("search", { run: searchOf(currentView()).run, terms: [{ text: "\0" }], page: 0 }).catch(() => {});
byId("search").addEventListener("focus", prepareSearch, { once: true });

let typing;
byId("search").addEventListener("input", () => {
  clearTimeout(typing);
  typing = setTimeout(() => {
    typing = null;
    relist(
      { q: byId("search").value, colour: searchedColour(byId("search").value) ?? currentView().colour },
      { series: "typing" },
    );
  }, 150);
});

/** The conditions of a query that are about steps. Their label colours the text, which opens at a step that meets them. */
const stepConditions = (query = "", runs = store.runs) =>
  parseQuery(query, runs).terms.filter(({ column }) => runs.some((run) => run.stepColumns.includes(column)));

function searchedColour(query) {
  const [first] = stepConditions(query);
  return first && `label:${first.column}`;
}

onChange("run", (name) => (name ? switchRun(name, { in: name }) : go({ in: null })));
onChange("page", (page) => relist({ page: Math.round(page) || 1 }));
byId("previous").addEventListener("click", () => relist({ page: byId("page").valueAsNumber - 1 }));
byId("next").addEventListener("click", () => relist({ page: byId("page").valueAsNumber + 1 }));
for (const each of document.querySelectorAll(".to-list")) each.addEventListener("click", () => go({ pane: "list" }));
