"""The docs' examples run, on a tiny model in place of the real ones, and the reference is whole."""

import re
import shlex
import shutil
from pathlib import Path

import pandas as pd
import pytest
import tiny

import stepstore as ss
from stepstore.cli import cli as commands

ROOT = Path(__file__).parents[1]
PAGES = {path.name: path.read_text("utf-8") for path in (*ROOT.glob("*.md"), *sorted(ROOT.glob("docs/*.md")))}
REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def blocks(page, language):
    return "\n".join(re.findall(rf"```{language}\n(.*?)```", PAGES[page], flags=re.DOTALL))


@pytest.fixture(scope="module")
def stand_in(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("docs") / Path(REAL_MODEL).name, max_position_embeddings=512)


@pytest.fixture
def data(tmp_path, monkeypatch):
    """The files that the examples name."""
    monkeypatch.chdir(tmp_path)
    pairs = pd.DataFrame({"text": [f"The dog {i} runs" for i in range(140)], "summaries": "a " * 10})
    pairs[:8].to_csv("pairs.csv", index=False)
    for name, rows in (("pairs", pairs[:12]), ("google_test", pairs[:12]), ("google_valid", pairs[12:20])):
        rows.to_json(f"{name}.jsonl", orient="records", lines=True)
    ss.prompt_set("priming", "pairs.jsonl").to_json("prompts.jsonl", orient="records", lines=True)
    for language in ("en", "de"):
        Path(f"newstest2016.{language}").write_text("a b\n")
    shutil.copy(ROOT / "tests/stories.csv", ".")


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python") and page != "circuits.md"])
def test_python_examples(page, stand_in, data, capsys, any_evidence):
    code = re.sub(r"(?m)^layer = \d+$", "layer = 1", blocks(page, "python"))  # The tiny model has few layers.
    code = re.sub(r"change=[-.\d]+", "change=0.1", code)
    code = code.replace('text.count(".") <= 1', "len(text) % 2")  # The tiny model writes no sentences.
    exec(re.sub(r"HuggingFaceTB/[\w.-]+", stand_in, code), {})
    written = re.findall(r'"(\w+\.(?:png|html))"', code)
    assert capsys.readouterr().out and all(Path(name).stat().st_size > 10_000 for name in written)


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.slow
def test_the_circuit_is_found_in_gpt2(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code, found = blocks("circuits.md", "python"), {}
    exec(code, found)
    assert len(list(filter(None, code.splitlines()))) < 50 and len(list(tmp_path.glob("*.png"))) == 3
    movers = [(10, 0), (9, 6), (9, 9)]
    assert found["writing"].index[[0, 1, -3, -2, -1]].tolist() == [(10, 7), (11, 10), *movers]
    assert found["to_name"][movers].min() > 0.4
    effect = found["by_step"]["effect"].sel(step=[-4, 0]).to_numpy()
    assert (
        (effect[:7] > [8, -1]).all()
        and (effect[:7, 1] < 1).all()
        and (effect[8:, 0] < 1).all()
        and (effect[8:, 1] > 8).all()
    )
    assert set(found["induction"].nlargest(5).index) == {(5, 1), (5, 5), (6, 9), (7, 2), (7, 10)}
    confirmed = found["confirmed"]["effect"].to_series().dropna()
    assert len(confirmed) == 5 and confirmed.corr(found["estimated"]["effect"].to_series()) > 0.9
    assert abs(found["by_mlp"]["baseline"].mean() - 0.82) < 0.05
    assert set(found["by_mlp"]["effect"].to_series().nsmallest(4).index) == {8, 9, 10, 11}


def run_on_the_real_model(page, folder, monkeypatch):
    monkeypatch.chdir(folder)
    found = {}
    exec(blocks(page, "python"), found)
    return found


@pytest.mark.slow
def test_the_readmes_scaling_shortens_texts_on_other_prompts(tmp_path, monkeypatch):
    run_on_the_real_model("README.md", tmp_path, monkeypatch)
    plain, short = (ss.open_run(f"store/{Path(REAL_MODEL).name}/{name}") for name in ("plain", "short"))
    change = ss.evaluate(short, baseline=plain)["diff"].to_series()
    assert -12 < change["words"] < -2 and change["looping"] < 0.05


@pytest.mark.slow
def test_a_label_of_spans_is_found_and_a_shuffled_one_is_not(tmp_path, monkeypatch):
    scores = run_on_the_real_model("spans.md", tmp_path, monkeypatch)["scores"]
    assert scores["auroc"].max() > max(0.85, scores["auroc_token"] + 0.05)
    assert abs(scores["auroc_shuffled"].mean() - 0.5) < 0.07


@pytest.mark.slow
def test_tuning_matters_most_where_a_text_ends_and_partly_through_the_unembedding(tmp_path, monkeypatch):
    found = run_on_the_real_model("tuning.md", tmp_path, monkeypatch)
    kl = found["steps"].groupby("place")["kl"].mean()
    assert kl["last"] > 2 * kl["first"] > 4 * kl["between"] and found["scanned"]["effect"].idxmax() == 29
    assert -18 < found["swapped"]["value"].mean() < -12


@pytest.mark.slow
def test_a_judges_scores_are_found(tmp_path, monkeypatch):
    scores = run_on_the_real_model("judge.md", tmp_path, monkeypatch)["scores"]
    assert scores["r2"].max() > 0.4 and scores["r2_shuffled"].mean() < 0.1


@pytest.mark.slow
def test_a_direction_follows_the_turns(tmp_path, monkeypatch):
    table = run_on_the_real_model("turns.md", tmp_path, monkeypatch)["by_turn"].pivot_table("value", "turn", "course")
    difference = table["worse"] - table["better"]
    assert abs(difference[:2]).max() < 0.1 and difference[4:].min() > 15


@pytest.mark.parametrize("page", [page for page in PAGES if "\nstepstore " in "\n" + blocks(page, "sh")])
@pytest.mark.slow
def test_shell_examples(page, stand_in, data, cli):
    run = ""
    for line in blocks(page, "sh").replace("\\\n", "").replace(REAL_MODEL, stand_in).splitlines():
        run = line.removeprefix("RUN=") if line.startswith("RUN=") else run
        if line.startswith("stepstore "):
            # Whole studies and clusters have tests of their own.
            args = shlex.split(line.replace("$RUN", run).replace("--workers 4", ""), comments=True)[1:]
            if args[0] == "study":
                args += ["--model", stand_in] if "--data" in args else ["--base", stand_in, "--tuned", stand_in]
            assert cli(*args, *["--dry-run"] * (args[0] == "study" or "--scheduler" in args)).out, line


def test_the_reference_names_everything_public():
    named = set(re.findall(r"`([\w-]+)`", PAGES["reference.md"]))
    assert {*ss.__all__, *commands.commands} <= named


def test_links_lead_somewhere():
    for page, text in PAGES.items():
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
            path = (ROOT if (ROOT / page).exists() else ROOT / "docs") / (file or page)
            headings = re.findall(r"^#+ (.*)", PAGES.get(path.name, ""), flags=re.MULTILINE)
            anchors = [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
            assert path.exists() and anchor in ["", *anchors], (page, file, anchor)
