"""`control(exact=True)` and the metric `complete`, on a model whose grammar is known and against plain passes."""

import copy
import itertools
from pathlib import Path

import numpy as np
import pytest
import tiny
import torch
from helpers import QUIET, assert_matches_plain_passes, assert_same_run, lists, plain_pass, record

import stepstore as ss
from stepstore.extraction.decoding import endings
from stepstore.extraction.prompts.inputs import Inputs
from stepstore.intervention import calibration, opening
from stepstore.store.reading.run import reader_of
from stepstore.text.words import count_words, words_in_last_sentence

GRAMMAR = {
    "The": {" dog": 0.6, " cat": 0.4},
    " a": {" dog": 0.4, " cat": 0.35, " b": 0.25},
    " b": {" dog": 0.5, ".": 0.04, " cat": 0.46},
    " dog": {" runs": 1},
    " cat": {" runs": 0.7, " fast": 0.3},
    " runs": {".": 0.5, " fast": 0.3, " a": 0.2},
    " fast": {".": 0.6, " a": 0.4},
    ".": {"</s>": 0.9, " a": 0.1},
}
"""The probabilities of the next token, which depend only on the last. Any other token is followed by "The"."""


def planted(grammar, tokenizer):
    model = tiny.build(end_tokens=[tiny.END], tie_word_embeddings=False, vocab_size=len(tokenizer))
    number = tokenizer.convert_tokens_to_ids
    for layer in model.model.layers:
        layer.self_attn.o_proj.weight.zero_()
        layer.mlp.down_proj.weight.zero_()
    model.model.norm.weight.fill_(32**-0.5)
    model.model.embed_tokens.weight.copy_(torch.eye(32)[0])
    model.lm_head.weight.fill_(-80)[number("The"), 0] = 0
    for state, (token, following) in enumerate(grammar.items(), 1):
        model.model.embed_tokens.weight[number(token)] = torch.eye(32)[state]
        model.lm_head.weight[number(list(following)), state] = torch.tensor(list(following.values())).log()
    return model


@pytest.fixture(scope="module")
def grammarian(tmp_path_factory):
    """A run of a model that follows `GRAMMAR`, and so writes "The dog runs." if it is left alone."""
    folder = tmp_path_factory.mktemp("grammar")
    planted(GRAMMAR, tiny.tokenizer()).save_pretrained(folder / "model")
    tiny.tokenizer().save_pretrained(folder / "model")
    return record(folder / "store", folder / "model", ["x", "y"])


def asking(*targets):
    return [{"prompt": f"p{place}", "n": target} for place, target in enumerate(targets)]


def test_texts_are_whole_sentences_of_their_target_length(grammarian):
    run = ss.control(grammarian, asking(3, 4, 6, 7, 11, 16, 30), target="N", name="whole", exact=True)
    table = run.table()
    assert table["words"].tolist() == table["n"].tolist() and not table["missed"].any()
    assert table["completion"][0] == grammarian.table()["completion"][0] == "The dog runs."
    assert table["completion"].str.fullmatch(r".* (runs|fast)\.").all() and set(table["finish_reason"]) == {"eos"}
    assert all(words_in_last_sentence(text[:-1]) >= 4 for text in table["completion"][1:])
    for tokens in lists(run["token"]):
        texts = tiny.tokenizer().convert_ids_to_tokens(tokens)
        assert all(after in GRAMMAR[before] for before, after in itertools.pairwise(texts))


def test_a_column_named_missed_is_kept_beside_ours(grammarian):
    with pytest.warns(UserWarning, match="as col_missed"):
        run = ss.control(grammarian, [{"prompt": "x", "n": 4, "missed": "bus"}], target="n", name="own", exact=True)
    assert run.table().loc[0, ["missed", "col_missed"]].tolist() == [False, "bus"]


@pytest.mark.parametrize("target", ["words", "col_words"])
def test_the_target_column_may_be_named_words(grammarian, cli, target):
    Path("p.csv").write_text("prompt,words,col_words\nx,2,2\ny,4,2\n")
    printed = cli("control", grammarian.path, "p.csv", "--target", target, "--exact", "--store", "new", "--run", "r")
    assert "1 of 2 texts end at their target" in printed.out and "is taken for" not in printed.err


def test_a_target_that_no_sentence_can_meet_is_flagged(grammarian, cli):
    Path("p.csv").write_text("prompt,n\nx,2\ny,4\n")
    command = "control", grammarian.path, "p.csv", "--target", "n", "--exact", "--store", "new", "--run", "short"
    printed = cli(*command, "--judge", grammarian.attrs["model"]["id"])
    assert "1 of 2 texts end at their target" in printed.out and "50% are complete" in printed.out
    assert "For 1 of the 2 prompts" in printed.err
    cli(*command, "--run", "unjudged", "--judge", "./absent", fails="Cannot load")
    assert not Path("new/model/unjudged").exists()
    assert ss.open_run("new/model/short").where("missed=true").table().index.tolist() == [0]
    cli(*(each for each in command if each != "--exact"), fails="exists")
    cli(*command, "--beams", "2", fails="leave out --beams")
    Path("p.csv").write_text("prompt,n\nx,2.5\n")
    cli(*command, fails="exactly 2.5 words")


@pytest.mark.filterwarnings("ignore:.*no whole sentence")
def test_a_stop_may_include_its_line_break_but_is_no_ellipsis(tmp_path):
    tokenizer = copy.deepcopy(tiny.tokenizer())
    tokenizer.add_tokens([".\n", "..."])
    changes = {" runs": {".": 0.1, ".\n": 0.4, " a": 0.5}, ".": {" a": 1}, " dog": {"...": 0.6, " runs": 0.4}}
    model = ss.load_model(planted(GRAMMAR | changes, tokenizer), tokenizer)
    run = record(tmp_path, model, stop=".")
    table = ss.control(run, asking(6, 2), target="n", name="e", exact=True, model=model).table()
    assert table["missed"].tolist() == [False, True] and table["completion"][0].endswith(" runs.")


def test_the_batch_size_changes_no_text_and_the_seed_does(grammarian):
    def searched(name, batch_size, **decoding):
        options = {"decoding": ss.Decoding(**decoding), "compute": ss.Compute(batch_size=batch_size, progress=False)}
        return ss.control(grammarian, asking(9, 14, 14, 21), target="n", name=name, exact=True, **options)

    together = searched("together", 64, temperature=1.0)
    assert_same_run(searched("alone", 1, temperature=1.0), together)
    assert lists(searched("other", 64, temperature=1.0, seed=1)["token"]) != lists(together["token"])


@pytest.mark.filterwarnings("ignore:.*no whole sentence")
@pytest.mark.parametrize("family", ["llama", "lfm2"])
@pytest.mark.slow
def test_drafts_that_share_a_cache_and_the_recorded_text_equal_plain_passes(tmp_path, monkeypatch, family):
    model, drafts, try_stop = tiny.build(family), [], endings.EndingSearch.try_stop
    monkeypatch.setattr(
        endings.EndingSearch, "try_stop", lambda *args: (drafts.append(args[1].text), try_stop(*args))[1]
    )
    options = {"model": model, "tokenizer": tiny.tokenizer(), "decoding": ss.Decoding(max_new_tokens=12)}
    prompts = [{"prompt": prompt, "n": 2} for prompt in tiny.PROMPTS[:3]]
    run = ss.control(
        record(tmp_path, model), prompts, target="n", name="e", exact=True, recording=ss.Recording(), **options
    )
    assert_matches_plain_passes(run, model)
    table = run.table()
    assert ss.dla(run)["missed"].to_numpy().tolist() == table["missed"].tolist()
    assert all(row.missed or (count_words(row.completion) == 2) for row in table.itertuples())
    assert len(drafts) > 200
    for draft in [each for each in drafts if each.tokens][:: len(drafts) // 40]:
        logprobs = torch.tensor(plain_pass(model, draft.input_ids, draft.tokens)[0]).log_softmax(-1)
        assert draft.logprob == pytest.approx(float(logprobs[range(len(logprobs)), draft.tokens].sum()), abs=1e-3)


def test_only_the_opening_of_a_controller_is_used(grammarian):
    direction = ss.Direction("resid_post", 0, np.eye(32)[31] / 100)
    controller = ss.Controller(direction, push=900, lead=2, hold=900, opening=direction)
    run = ss.control(grammarian, asking(4), target="n", name="opened", exact=True, controller=controller)
    assert [(edit["start"], edit["stop"]) for edit in run.attrs["edits"]] == [(0, 1)]
    assert ss.intervene(run, [], name="again", compute=QUIET).table().equals(run.table())
    assert "missed" not in ss.intervene(run, [], name="plain", generate=True, compute=QUIET)


@pytest.mark.filterwarnings("ignore:.*all zeros")
def test_an_opening_is_learnt_at_the_strength_that_begins_the_texts_best(grammarian, tmp_path, monkeypatch):
    rows = [{"prompt": f"p{i}", "text": ("The cat runs", " a b")[i % 2], "reference": "The cat runs"} for i in range(6)]
    model = ss.load_model(grammarian.attrs["model"]["id"])
    run = reader_of(record(tmp_path, model, rows, replay="text"))
    for scores, gain in (([0.2, 0.1, 0.3, 0.25], [2]), ([0.4, 0.1, 0.3, 0.25], [])):
        found = iter([np.tile([1, 0], 3)] * 2 + list(map(np.array, scores)))
        monkeypatch.setattr(opening, "rouge_l", lambda *_, found=found: next(found))
        assert [edit.factor for edit in opening.best_opening(model._model, run, None)[:1]] == gain


def test_a_text_is_complete_if_the_judge_gives_its_stop_5_percent(grammarian, tmp_path):
    expected = {
        "The dog runs.": 1,
        "The dog runs fast.\n": 1,
        "The dog runs a b.": 0,
        "The dog runs. a dog.": 0,
        "The dog runs. 你好.": 0,
        "The dog runs": 0,
        "x" * 300 + " runs.": 1,
        " runs." + "x" * 300 + ".": 0,
    }
    rows = [{"prompt": f"p{i}", "text": text} for i, text in enumerate(expected)]
    model = tiny.build(max_position_embeddings=512)
    run = record(tmp_path, model, rows, replay="text", max_new_tokens=None)
    judge = ss.load_model(grammarian.attrs["model"]["id"])
    found = [ss.evaluate(run.select([i]), judge=judge)["mean"].sel(metric="complete").item() for i in range(len(run))]
    assert found == list(expected.values())


def test_calibration_pays_for_a_stop_that_the_unsteered_model_would_not_write(grammarian):
    model, run = ss.load_model(grammarian.attrs["model"]["id"])._model, reader_of(grammarian)
    inputs = Inputs.of_run(run, replayed=False)
    bench = calibration._Bench(model, ss.Decoding(), inputs, np.array([2, 2]), -9.0, True, None, None)
    # This opening makes the model take the prompt's last token for " fast", and so write a stop at once.
    fast = ss.Direction("resid_post", 0, 5000 * np.eye(32)[1 + list(GRAMMAR).index(" fast")])
    natural, forced = bench.score([ss.Controller(fast, 0, 1, 0, opening) for opening in (fast, None)], 2)
    assert natural.opening is None
    assert [(each.calibration["finished"], each.calibration["complete"]) for each in (natural, forced)] == [
        (1, 1),
        (1, 0),
    ]
    assert forced.calibration["cost"] == pytest.approx(2 / 2 + 1 / 4 + forced.calibration["nats_lost"] / 4)
