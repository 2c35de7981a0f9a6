"""Length control of a model that reasons: the target is the length of its answer."""

import copy

import numpy as np
import pytest
import tiny
from helpers import QUIET, record
from test_exact import GRAMMAR, asking, planted

import stepstore as ss
from stepstore.text.words import count_words

REASONING = {
    ":": {"<think>": 1},
    "!": {"The": 1},
    "<think>": {" hm": 1},
    " hm": {" so": 1},
    " so": {" well": 1},
    " well": {" hm": 0.4, "</think>": 0.6},
    "</think>": {"The": 1},
}


@pytest.fixture(scope="module")
def thinker(tmp_path_factory):
    """A sampled run of a model that reasons for a while after a colon, and then writes by `GRAMMAR`."""
    folder, tokenizer = tmp_path_factory.mktemp("thinker"), copy.deepcopy(tiny.tokenizer())
    tokenizer.add_tokens(["<think>", "</think>", " hm", " so", " well"])
    planted(GRAMMAR | REASONING, tokenizer).save_pretrained(folder / "model")
    tokenizer.save_pretrained(folder / "model")
    prompts = [f"{number}:" for number in range(12)]
    return record(folder / "store", folder / "model", prompts, temperature=1.0, max_new_tokens=40, sites=["resid_post"])


def after_colon(*targets):
    return [row | {"prompt": row["prompt"] + ":"} for row in asking(*targets)]


def answers(run):
    return [text.rpartition("</think>")[2] for text in run.table()["completion"]]


def test_an_exact_answer_has_its_target_length_whether_or_not_reasoning_comes_first(thinker):
    rows = [*after_colon(3, 4, 6, 11), {"prompt": "Now!", "n": 6}]
    run = ss.control(thinker, rows, target="n", name="exact", exact=True, compute=QUIET)
    table = run.table()
    assert [len(answer.split()) for answer in answers(run)] == [3, 4, 6, 11, 6]
    assert table["completion"].str.match("<think>( hm so well)+</think>The").tolist() == [True] * 4 + [False]
    assert not table["missed"].any() and ss.length_error(run, target="n")["mae"] == 0


def test_a_text_that_is_still_reasoning_at_the_limit_stays_cut_off(thinker):
    options = {"name": "unanswered", "exact": True, "decoding": ss.Decoding(max_new_tokens=4), "compute": QUIET}
    with pytest.warns(UserWarning, match="2 of 2 texts were cut off"):
        table = ss.control(thinker, after_colon(3, 3), target="n", **options).table()
    assert table["completion"].tolist() == ["<think> hm so well"] * 2 and table["missed"].all()


def test_steering_leaves_the_reasoning_alone_and_counts_the_words_of_the_answer(thinker):
    vector = 1e-3 * np.linspace(-1, 2, 32, dtype=np.float32)
    controller = ss.Controller(ss.Direction("resid_post", 0, vector), push=2, lead=2, hold=0.5)
    options = {"controller": controller, "recording": ss.Recording(), "compute": QUIET}
    run = ss.control(thinker, after_colon(2, 3, 5), target="n", name="steered", **options)
    pieces, edits = run.tokens().groupby("prompt")["text"].agg(list), run["edit"].to_numpy()
    for prompt, target in enumerate([2, 3, 5]):
        border = pieces[prompt].index("</think>") + 1
        left = [target - count_words("".join(pieces[prompt][border:step])) for step in range(len(pieces[prompt]))]
        strengths = np.interp(left, [-1.6, 2], [4, -0.5]) * (np.arange(len(left)) >= border)
        np.testing.assert_allclose(edits[prompt, : len(left), 0], np.outer(strengths, vector), atol=1e-6)


def test_calibration_learns_from_answers_and_scores_their_length(thinker, monkeypatch):
    # Without any push the texts stay as they are, so the error is known from the run's own answers.
    monkeypatch.setattr(ss.Controller, "strength", lambda _, words_left: 0 * words_left)
    monkeypatch.setattr("stepstore.intervention.calibration._REFINEMENTS", 1)
    controller = ss.calibrate(thinker, [1], held_out=6, compute=QUIET)
    held_out = np.random.default_rng(0).permutation(12)[:6]
    words = np.array([len(answer.split()) for answer in answers(thinker)])
    assert controller.calibration["mae"] == pytest.approx(words[held_out].mean() - 1)
    # Each token has a unit of its own in the stream, and those of the reasoning must play no part.
    of_reasoning = [1 + [*GRAMMAR, *REASONING].index(token) for token in ("<think>", " hm", " so", " well")]
    assert controller.direction.vector.any() and not controller.direction.vector[of_reasoning].any()
