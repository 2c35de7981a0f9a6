// The texts in which a unit is highest or lowest.

/** By default prompts count only where there is little else, as in a harvested corpus. */
function examplesOf(view, run) {
  const steps = view.steps ?? (runNamed(run)?.steps > runNamed(run)?.total ? "generated" : "all");
  return { run, unit: view.unit, sign: view.sign ?? "highest", steps, isFinished: isFinished(run) };
}

const showExamples = pane("unit-examples", async ({ run, unit, sign, steps }, ask) => {
  const parsed = parseUnit(unit.split(":"));
  byId("unit-name").textContent = `${unitName(run, parsed)} of ${shortName(run)}`;
  byId("signs").replaceChildren(...["highest", "lowest"].map((each) => button(each === sign, () => go({ sign: each }), each)));
  const toggle = () => go({ steps: steps === "all" ? "generated" : "all" });
  if (runNamed(run)?.hasPrompts) byId("signs").append(button(steps === "all", toggle, "with the prompts"));
  byId("examples").replaceChildren();
  byId("examples-note").textContent = "Reading this unit at every step of the run.";
  const { items, among } = await ask("examples", { run, ...parsed, sign, steps });
  const rows = items.map(({ prompt, step, value, around }) => {
    const [before, token, after] = around.map((text) => text.replaceAll("\n", "↵"));
    const changes = { run, prompt, step, colour: `unit:${unit}`, case: null, at: "detail" };
    const text = link(changes, before, element("mark", "", token), element("span", "quiet", after));
    return tableRow(numberCell(signed(value)), numberCell(`#${prompt}, step ${step}`), element("td", "text", text));
  });
  byId("examples").replaceChildren(...rows);
  byId("examples-note").textContent =
    `The ${sign} step of each text, among ${embedded ? "this page's" : "all"} ${counted(among, "generation")}. ` +
    "The token that it read is marked.";
});
