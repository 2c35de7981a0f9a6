// The list of generations, with its search.
let listedFor;

const showList = pane("found", async ({ run, query, page }, ask) => {
  const found = await ask("search", { run, query, page });
  byId("matches").textContent = `${whole(found.total)} of ${whole(found.among)}`;
  byId("pages").hidden = found.pages < 2;
  Object.assign(byId("page"), { max: found.pages, value: found.page + 1 });
  byId("page-count").textContent = `of ${whole(found.pages)}`;
  byId("previous").disabled = found.page === 0;
  byId("next").disabled = found.page + 1 >= found.pages;
  byId("list").replaceChildren(...found.items.map((item) => listEntry(item, !run && store.runs.length > 1)));
  // A run that is being written grows under the reader, who must keep their place.
  if (listedFor !== String([run, query, page])) byId("list").scrollTop = 0;
  listedFor = String([run, query, page]);
  return found.items;
});

const listing = (view) => ({
  run: view.in ?? "",
  query: view.q ?? "",
  page: Number(view.page ?? 1) - 1,
  totals: store.runs.map((run) => run.total),
});

function listEntry({ run, prompt, words, text }, namesRun) {
  const entry = button(
    false,
    () => go({ run, prompt, step: null, case: null, edited: null, at: "detail" }),
    element("span", "quiet", `#${prompt} · ${counted(words, "word")}${namesRun ? ` · ${shortName(run)}` : ""}`),
    element("span", "", text.trim() || "(no text)"),
  );
  entry.dataset.generation = [run, prompt];
  return entry;
}

function markListed(run, prompt) {
  for (const entry of byId("list").children) {
    const [isOpen, wasOpen] = [entry.dataset.generation === String([run, prompt]), entry.ariaPressed === "true"];
    entry.setAttribute("aria-pressed", isOpen);
    if (isOpen && !wasOpen && byId("list").dataset.marked !== entry.dataset.generation) reveal(byId("list"), entry);
  }
  byId("list").dataset.marked = [run, prompt];
}

function showListControls(view) {
  fillMenu(byId("run"), [["", "All runs"], ...store.runs.map((run) => [run.name, shortName(run.name)])], view.in ?? "");
  if (byId("search").value !== (view.q ?? "") && !typing) byId("search").value = view.q ?? "";
}

/** Change what is listed. The first generation of the new list is then the open one. */
const relist = (changes, options) => go({ page: null, run: null, prompt: null, step: null, case: null, edited: null, ...changes }, options);

// The server reads the texts at the first search. It can begin while the user types.
byId("search").addEventListener("focus", () => ask("search", { ...listing(currentView()), query: "\0" }).catch(() => {}), { once: true });

let typing;
byId("search").addEventListener("input", () => {
  clearTimeout(typing);
  typing = setTimeout(() => {
    typing = null;
    const [{ q, run }, typed] = [currentView(), byId("search").value];
    relist({ q: typed }, { isSmall: Boolean(q && typed && !run) });
  }, 150);
});
byId("run").addEventListener("change", () => relist({ in: byId("run").value }));
byId("page").addEventListener("change", () => relist({ page: Math.round(byId("page").valueAsNumber) || null }));
byId("previous").addEventListener("click", () => relist({ page: byId("page").valueAsNumber - 1 }));
byId("next").addEventListener("click", () => relist({ page: byId("page").valueAsNumber + 1 }));
