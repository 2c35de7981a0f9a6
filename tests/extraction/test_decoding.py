"""Choosing tokens, ending generations and scheduling them."""

import numpy as np
import pytest
import tiny
import torch
import transformers
from helpers import assert_matches_plain_passes, assert_same_run, generated, lists, record, replay_rows, texts
from scipy import stats

import stepstore as ss
from stepstore.extraction.decoding import memory
from stepstore.extraction.decoding.sampling import choose_tokens
from stepstore.extraction.engines.packed import PackedEngine
from stepstore.extraction.engines.padded import PaddedEngine
from stepstore.extraction.generations.generation import Ending, Generation
from stepstore.extraction.hooks.model_hooks import ModelHooks

BOTH_ENGINES = pytest.mark.parametrize("family", ["gpt2", "lfm2"])


@pytest.fixture(scope="module")
def stored(run):
    return run.dataset.compute()


@pytest.fixture(scope="module")
def valid(stored):
    """A (prompt, step) mask of the steps that were generated."""
    return (stored["step"] < stored["n_steps"]).transpose("prompt", "step").to_numpy()


def test_tokens_and_probabilities_follow_from_the_logits(stored, valid):
    logits = torch.tensor(stored["logits"].to_numpy()[valid])
    np.testing.assert_array_equal(stored["token"].to_numpy()[valid], logits.argmax(1))
    np.testing.assert_allclose(stored["token_logprob"].to_numpy()[valid], logits.log_softmax(1).amax(1), atol=1e-5)
    np.testing.assert_allclose(
        stored["end_prob"].to_numpy()[valid], logits.softmax(1)[:, tiny.END_TOKENS].sum(1), atol=1e-5
    )


def test_steps_after_the_end_are_padding(stored, valid):
    assert (stored["token"].to_numpy()[~valid] == -1).all() and np.isnan(stored["mlp_out"].to_numpy()[~valid]).all()


def test_the_finish_reason_follows_from_the_last_token(stored):
    for tokens, reason in zip(lists(stored["token"]), stored["finish_reason"], strict=True):
        assert reason == ("eos" if tokens[-1] in tiny.END_TOKENS else "length")
    assert len(set(stored["n_steps"].to_numpy())) > 3


@pytest.mark.parametrize("chat", [True, False])
def test_a_prompt_gets_one_start_token(tmp_path, chat):
    ((ids, _),) = texts(record(tmp_path, tiny.build(), ["Hi"], chat=chat))
    assert ids == [tiny.START, *(b"u:Hi\na:" if chat else b"Hi")]


@BOTH_ENGINES
@pytest.mark.slow
def test_draws_do_not_depend_on_batching_or_order(tmp_path, family):
    model, options = tiny.build(family), {"temperature": 1.2, "top_p": 0.9, "repeats": 3}
    distinct = list(dict.fromkeys(tiny.PROMPTS))
    one = record(tmp_path, model, distinct, batch_size=1, **options)
    many = record(tmp_path, model, distinct[::-1], run="many", batch_size=16, **options)
    assert sorted(texts(one)) == sorted(texts(many))
    assert len({tuple(tokens) for tokens in lists(one["token"])}) > 15
    assert texts(one) != texts(record(tmp_path, model, distinct, run="seed", seed=1, **options))
    assert_matches_plain_passes(many, model)


def test_top_k_sampling_stores_raw_logits(tmp_path):
    model = tiny.build()
    run = record(tmp_path, model, top_k=2, repeats=2)
    assert_matches_plain_passes(run, model)


def test_only_the_highest_logits_are_stored_on_request(tmp_path):
    model = tiny.build()
    run = record(tmp_path, model, top_k=2, repeats=2)
    best = record(tmp_path, model, run="best", top_k=2, repeats=2, logits=2).dataset.compute()
    np.testing.assert_array_equal(best["top_logit"], -np.sort(-run["logits"].to_numpy())[..., :2])
    assert (best["top_token"] == best["token"]).any("rank").all() and (best["top_token"][..., 0] != best["token"]).any()


@pytest.mark.parametrize("options", [{"temperature": 0.7}, {"top_k": 5}, {"top_p": 0.6, "temperature": 1.5}])
def test_draws_follow_the_distribution_of_transformers(options):
    logits, decoding = torch.randn(1, 30, generator=torch.Generator().manual_seed(0)), ss.Decoding(**options)
    scores = transformers.TemperatureLogitsWarper(decoding.effective_temperature)(None, logits)
    scores = transformers.TopKLogitsWarper(decoding.top_k or 30)(None, scores)
    expected = transformers.TopPLogitsWarper(decoding.top_p or 1.0)(None, scores).double().softmax(1)[0].numpy() * 6000
    drawn = choose_tokens(logits.expand(6000, -1), [Generation(0, [1], repeat) for repeat in range(6000)], decoding)
    counts = np.bincount(drawn, minlength=30)
    assert (
        not counts[expected == 0].any() and stats.chisquare(counts[expected > 0], expected[expected > 0]).pvalue > 1e-3
    )


@BOTH_ENGINES
@pytest.mark.parametrize(("beams", "penalty"), [(1, 1.5), (2, 1.0), (3, 1.3)])
def test_beams_and_penalty_equal_generate(tmp_path, family, beams, penalty):
    model = tiny.build(family)
    run = record(tmp_path, model, beams=beams, repetition_penalty=penalty)
    assert [generated(model, ids, num_beams=beams, repetition_penalty=penalty) for ids, _ in texts(run)] == lists(
        run["token"]
    )
    assert lists(run["token"]) != lists(record(tmp_path, model, run="greedy")["token"])
    assert_matches_plain_passes(run, model)


def test_a_stop_string_ends_at_the_step_that_completes_it(tmp_path):
    model = tiny.build(end_tokens=[])
    options = {"prompts": ["Hi"], "temperature": 2.0, "max_new_tokens": 60}
    free = record(tmp_path, model, **options)
    text, tokens = free.table()["completion"][0], lists(free["token"])[0]
    stop = next(text[i : i + 2] for i in range(5, len(text)) if text[i : i + 2].isascii())
    stopped = record(tmp_path, model, run="stopped", stop=[stop, "never seen"], **options)
    n = next(n for n in range(60) if stop in tiny.tokenizer().decode(tokens[:n], skip_special_tokens=True))
    assert lists(stopped["token"]) == [tokens[:n]] and stopped.table()["finish_reason"][0] == "stop"


@BOTH_ENGINES
def test_replaying_a_run_gives_it_again(tmp_path, family, monkeypatch):
    model = tiny.build(family)
    run = record(tmp_path, model, temperature=1.0)
    for name, budget in (("whole", 1 << 28), ("pieces", 30_000)):
        monkeypatch.setattr(memory, "_REPLAY_PASS_BYTES", budget)
        again = record(tmp_path, model, replay_rows(run), run=name, replay="ids", replay_end=False)
        for array in ("token", "resid_post", "logits", "char_end"):
            np.testing.assert_allclose(again[array], run[array], atol=1e-4)


def test_a_character_split_over_tokens_counts_at_its_last_one(tmp_path):
    run = record(tmp_path, tiny.build(), [{"prompt": "Hi", "text": "é 🙂x"}], replay="text", max_new_tokens=None)
    assert lists(run["token"]) == [[*"é 🙂x".encode(), tiny.END]]
    assert lists(run["char_end"]) == [[0, 1, 2, 2, 2, 2, 3, 4, 4]]
    assert run.table().loc[0, ["completion", "finish_reason", "words"]].tolist() == ["é 🙂x", "eos", 2]


def test_repeats_and_common_prefixes_are_read_once(tmp_path, monkeypatch):
    model, fed, begin = ss.load_model(tiny.build(), tiny.tokenizer()), [], ModelHooks.begin
    monkeypatch.setattr(
        ModelHooks,
        "begin",
        lambda hooks, feeds, n, record: (fed.append(n * (not record)), begin(hooks, feeds, n, record=record)),
    )
    run = record(tmp_path, model, ["x" * 60 + "first", "x" * 60 + "other"], repeats=7, temperature=1.0)
    assert sum(fed) == 61 + 2 * 4
    assert_matches_plain_passes(run, tiny.build())


@pytest.mark.parametrize("seed", range(3))
def test_refilled_batches_of_random_prompts(tmp_path, seed):
    random, model = np.random.default_rng(seed), tiny.build("mistral", seed)
    prompts = ["".join(random.choice(["aaaaaaaa", "b", "cd"], random.integers(1, 6))) for _ in range(80)]
    assert_matches_plain_passes(
        record(tmp_path, model, prompts, batch_size=40, temperature=1.0, max_new_tokens=20), model
    )


@pytest.mark.parametrize(("family", "engine"), [("llama", PackedEngine), ("lfm2", PaddedEngine)])
def test_running_out_of_memory_halves_the_batch_and_loses_no_step(tmp_path, monkeypatch, family, engine):
    model, options = (
        ss.load_model(tiny.build(family), tiny.tokenizer()),
        {"temperature": 1.0, "repeats": 2, "batch_size": 8},
    )
    expected, advance, rows = record(tmp_path, model, run="expected", **options), engine.advance, []

    def limited(self, counts):
        if len(rows) >= 3 and len(counts) > 2:
            raise torch.OutOfMemoryError("out of memory")
        rows.append(len(counts))
        return advance(self, counts)

    monkeypatch.setattr(engine, "advance", limited)
    assert_same_run(record(tmp_path, model, **options), expected)
    assert sum(rows) == expected["n_steps"].sum()


def test_a_special_token_can_be_the_stop_string():
    generation = Generation(0, [1])
    generation.accept(tiny.START, Ending(tiny.tokenizer(), [], 9, ["<s>"]))
    assert generation.finish_reason == "stop"
