"""Length control: how a controller steers, and how calibration chooses one."""

import itertools
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import tiny
from helpers import QUIET, assert_same_run, record, texts

import stepstore as ss
from stepstore.intervention import calibration
from stepstore.store.reading.run import reader_of
from stepstore.text.words import count_words

VECTOR = np.linspace(-1, 2, 32, dtype=np.float32)


@pytest.mark.parametrize("beams", [1, 2])
def test_a_controller_steers_by_the_words_left(own_run, tmp_path, beams):
    direction = ss.Direction("resid_post", 0, VECTOR)
    ss.Controller(direction, push=2, lead=2, hold=0.5, opening=direction).save(tmp_path / "c.json")
    prompts = [{"prompt": prompt, "n": 1 + i % 4} for i, prompt in enumerate(tiny.PROMPTS)]
    controller = ss.Controller.load(tmp_path / "c.json")
    decoding = ss.Decoding(beams=beams, max_new_tokens=20)
    options = {"controller": controller, "decoding": decoding, "recording": ss.Recording(), "compute": QUIET}
    steered = ss.control(own_run, prompts, target="n", name="c", **options).dataset.compute()
    strengths = set()
    for prompt, text in enumerate(steered["completion"].to_numpy()):
        for step in range(1, int(steered["n_steps"][prompt])):
            left = prompts[prompt]["n"] - count_words(text[: int(steered["char_end"][prompt, step - 1])])
            strengths.add(strength := np.interp(left, [-1.6, 2], [4, -0.5]))
            np.testing.assert_allclose(steered["edit"][prompt, step, 0], strength * VECTOR, atol=1e-4)
    assert len(strengths) > 2
    np.testing.assert_allclose(steered["edit"][:, 0, 0], np.tile(VECTOR, (len(prompts), 1)), atol=1e-4)


def test_calibration_saves_a_controller_that_gives_the_same_texts(own_run, cli, tmp_path):
    (tmp_path / "p.csv").write_text("prompt,n\nHi,1\nThe dog,2\n")
    assert (
        "length error" in cli("control", own_run.path, "p.csv", "--target", "n", "--run", "a", "--save", "c.json").out
    )
    cli("control", own_run.path, "p.csv", "--target", "n", "--run", "b", "--controller", "c.json")
    assert_same_run(ss.open_run("store/tiny/b"), ss.open_run("store/tiny/a"))
    assert ss.Controller.load("c.json").calibration["prompts"] == 10


def cost(controller):
    return controller.calibration["cost"]


def settings(controller):
    return controller.direction.layer, controller.push, controller.lead, controller.hold


@pytest.fixture(scope="module")
def search(tmp_path_factory, model_folder, prompt_rows):
    """A real calibration for 3 words: the controller that it chose, and the scored candidates of each round."""
    # Without a column of references, the search tries no opening direction.
    prompts = [row["prompt"] for row in prompt_rows]
    run = record(tmp_path_factory.mktemp("search"), model_folder, prompts, max_new_tokens=20, sites=["resid_post"])
    rounds, score = [], calibration._Bench.score

    def logged(*args):
        rounds.append(score(*args))
        return rounds[-1]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(calibration._Bench, "score", logged)
        chosen = ss.calibrate(run, [3], compute=ss.Compute(progress=False))
    return SimpleNamespace(chosen=chosen, screened=rounds[0], refined=rounds[1:])


def test_the_cost_adds_up_length_error_broken_texts_and_lost_fluency(search):
    for candidate in itertools.chain(search.screened, *search.refined):
        found = candidate.calibration
        broken = (1 - found["finished"]) / 2 + (1 - found["complete"]) / 4
        assert found["cost"] == pytest.approx(found["mae"] / 3 + broken + found["nats_lost"] / 4)


def test_broken_texts_near_their_target_cost_less_than_whole_ones_of_twice_its_length():
    bench = calibration._Bench(None, None, None, np.array([12]), 0.0, True, None, None)

    def cost_of(n_words, complete):
        text = SimpleNamespace(answer="a " * (n_words - 1) + "a.", finish_reason="eos")
        return bench._results([text], 0.0, complete)["cost"]

    assert cost_of(14, 1.0) < cost_of(14, 0.0) < cost_of(24, 1.0)


def test_refinement_starts_from_the_cheapest_screened_candidate(search):
    cheapest, runner_up, *_ = sorted(search.screened, key=cost)
    assert cost(cheapest) < cost(runner_up)
    assert settings(cheapest) in map(settings, search.refined[0])
    assert all(np.not_equal(settings(each), settings(cheapest)).sum() <= 1 for each in search.refined[0])


def test_each_refinement_changes_one_setting_of_the_cheapest_candidate_so_far(search):
    first, *later = search.refined
    tried = list(first)
    assert later and len(set(map(cost, tried))) > 2
    for candidates in later:
        cheapest = min(tried, key=cost)
        assert {np.not_equal(settings(each), settings(cheapest)).sum() for each in candidates} == {1}
        tried += candidates


def test_calibration_returns_the_cheapest_candidate_of_all_rounds(search):
    costs = [cost(candidate) for candidates in search.refined for candidate in candidates]
    assert cost(search.chosen) == min(costs) < cost(min(search.screened, key=cost))


@pytest.fixture(scope="module")
def half_matching(tmp_path_factory):
    """A run in which the texts of the even prompts begin with their reference."""
    rows = [
        {"prompt": f"{'AB'[i % 2]}{i}", "text": ("a dog", "b cat")[i % 2] + " runs fast .", "reference": "a dog"}
        for i in range(8)
    ]
    return record(tmp_path_factory.mktemp("half"), tiny.build(), rows, replay="text")


def chosen_opening(run, results):
    """Return the opening that wins if those of gain 1, 2 and 4 get these pairs of cost and ROUGE-L."""

    def score(candidates, _):
        pairs = zip(candidates, results, strict=True)
        return sorted((replace(each, calibration={"cost": c, "rouge_l": r}) for each, (c, r) in pairs), key=cost)

    bench = SimpleNamespace(targets=np.array([2]), inputs=range(len(run)), score=score)
    plain = ss.Controller(ss.Direction("resid_post", 1, VECTOR), 1, 1, 0, calibration={"cost": 0.5, "rouge_l": 0.3})
    return calibration._with_opening(plain, bench, reader_of(run)).opening


# The winner has the lowest cost minus ROUGE-L, but neither the lowest cost nor the highest ROUGE-L.
@pytest.mark.parametrize(
    ("gain", "results"),
    [
        (1, [(0.4, 0.6), (0.2, 0.1), (0.9, 0.8)]),
        (2, [(0.2, 0.1), (0.4, 0.6), (0.9, 0.8)]),
        (4, [(0.9, 0.8), (0.2, 0.1), (0.4, 0.6)]),
    ],
)
def test_the_opening_points_to_texts_that_match_their_references_with_the_best_gain(half_matching, gain, results):
    first = half_matching["resid_post"].to_numpy()[:, 0, 1]
    expected = gain * (first[::2].mean(0) - first[1::2].mean(0))
    np.testing.assert_allclose(chosen_opening(half_matching, results).vector, expected, atol=1e-5)


def test_no_opening_is_added_if_each_does_worse_than_none(half_matching):
    assert chosen_opening(half_matching, [(0.4, 0.1), (0.7, 0.4), (0.9, 0.3)]) is None


@pytest.mark.slow
def test_an_edited_runs_edits_apply_in_calibration_and_in_the_new_run(own_run, monkeypatch):
    edit = ss.Scale(ss.Target("mlp_out", 0), -3.0, steps="0:")
    edited = ss.intervene(own_run, edit, name="edited", recording=ss.Recording(sites=["resid_post"]), compute=QUIET)
    # Without any push and without an opening, every candidate writes the run's own texts again.
    monkeypatch.setattr(ss.Controller, "strength", lambda _, words_left: 0 * words_left)
    monkeypatch.setattr(calibration, "opening_direction", lambda *_: None)
    monkeypatch.setattr(calibration, "_REFINEMENTS", 1)
    controller = ss.calibrate(edited, [1], compute=QUIET)
    held_out = np.random.default_rng(0).permutation(21)[:10]
    errors = [abs(run.table()["words"][held_out] - 1).mean() for run in (edited, own_run)]
    assert controller.calibration["mae"] == pytest.approx(errors[0]) and errors[0] != errors[1]
    assert controller.calibration["nats_lost"] == pytest.approx(0, abs=1e-4)

    rows = [{"prompt": text, "n": 1} for text in own_run.table()["prompt_text"]]
    for name, keep_edits, like in (("kept", True, edited), ("dropped", False, own_run)):
        options = {"name": name, "controller": controller, "keep_edits": keep_edits, "compute": QUIET}
        assert texts(ss.control(edited, rows, target="n", **options)) == texts(like)
