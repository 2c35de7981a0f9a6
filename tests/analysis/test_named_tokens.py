"""Which token a user's answer, id or `end` means, against the tokenizer and plain forward passes."""

import chats
import numpy as np
import pytest
import tiny
import torch
from helpers import QUIET, plain_pass, record, texts
from tokenizers import Tokenizer
from transformers import PreTrainedTokenizerFast

import stepstore as ss
from stepstore.analysis.text.given_tokens import summed_logprob
from stepstore.store.reading.run import reader_of

WORDS = ["Lima", " Lima", "Quito", "利马", " 利马", " 7", " ,", " +", "<|head|>"]
# Each is a prompt, its answer as a user's file has it, and that answer as it is written after the prompt.
ANSWERS = [
    ("The capital of Peru is", "Lima", " Lima"),
    ("The capital of Peru is", " Lima", " Lima"),
    ("Answer:", "Lima", " Lima"),
    ("**Answer:**", "Lima", " Lima"),
    ('Of "Peru"', "Lima", " Lima"),
    ("페루의 수도는", "Lima", " Lima"),
    ("Peru ->", "Lima", " Lima"),
    ("3 + 4 =", "7", " 7"),
    ("3+4=", "7", "7"),
    ("It costs $", "7", "7"),
    ("Answer:\n", "Lima", "Lima"),
    ("Answer: ", "Lima", "Lima"),
    ("Answer: (", "Lima", "Lima"),
    ('She said "', "Lima", "Lima"),
    ("Peru<|head|>", "Lima", "Lima"),
    ("秘鲁的首都是", "Lima", "Lima"),
    ("答案\uff1a", "Lima", "Lima"),
    ("In Chinese it is", "利马", "利马"),
    ("Well", ",", ","),
    ("Answer: **", "Lima", "Lima"),
    ("C'est l'", "Lima", "Lima"),
    ("Peru→", "Lima", "Lima"),
    ("Peru →", "Lima", " Lima"),
    ("Iran:Tehran\nPeru:", "Lima", "Lima"),
    ("Iran: Tehran\nPeru:", "Lima", " Lima"),
    ("4,5,6,", "7", "7"),
    ("4, 5, 6,", "7", " 7"),
    ("At 10:30 I said:", "Lima", " Lima"),
    ("For 1,000 years,", "Lima", " Lima"),
    ("Sign:", "+", " +"),
    ("Grade A", "+", "+"),
]


@pytest.fixture(scope="module")
def worded():
    backend = Tokenizer.from_str(tiny.tokenizer().backend_tokenizer.to_str())
    backend.add_tokens(WORDS)
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=tiny.CHAT_TEMPLATE
    )
    return {"model": tiny.build(vocab_size=len(tokenizer)), "tokenizer": tokenizer, "max_new_tokens": 1}


def assert_measures(run, tokenizer, written, **options):
    ids = [tokenizer(text, add_special_tokens=False)["input_ids"] for text in written]
    expected = run["logits"].to_numpy()[range(len(run)), 0, [token for (token,) in ids]]
    np.testing.assert_allclose(ss.dla(run, **options)["logit"][:, 0], expected)
    np.testing.assert_allclose(ss.logit_lens(run, **options)["logit"][:, 0, -1], expected, atol=1e-3)


def test_an_answer_is_the_token_that_is_written_after_its_prompt(tmp_path, worded):
    _, answers, written = zip(*ANSWERS, strict=True)
    run = record(tmp_path, prompts=[{"prompt": p, "answer": a} for p, a, _ in ANSWERS], **worded)
    assert_measures(run, worded["tokenizer"], written, token_column="answer")
    assert_measures(run, worded["tokenizer"], written, token=answers)
    assert_measures(run.select([0, 10]), worded["tokenizer"], [" Lima", "Lima"], token="Lima")
    assert ss.dla(run.select(0), token=" Lima", minus="Lima")["logit"].compute().item()


def test_an_answer_has_no_space_after_a_chat_header_but_has_one_within_a_turn(tmp_path, worded):
    asked = [{"role": "user", "content": "Peru?"}]
    run = record(tmp_path, prompts=[{"messages": asked}], chat=True, **worded)
    assert_measures(run, worded["tokenizer"], ["Lima"], token=["Lima"])
    begun = [{"messages": [*asked, {"role": "assistant", "content": "It is"}]}]
    run = record(tmp_path, prompts=begun, chat=True, run="begun", **worded)
    assert_measures(run, worded["tokenizer"], [" Lima"], token=["Lima"])


def test_a_cell_that_names_no_token_is_refused(tmp_path, worded):
    faults = {"Quito": "' Quito' is not one", "Lima City": "not one token", "8": "end the prompts with that space"}
    run = record(tmp_path, prompts=[{"prompt": "It is", "answer": cell} for cell in [*faults, ""]], **worded)
    for prompt, message in enumerate([*faults.values(), "an empty cell"]):
        with pytest.raises(ss.StepstoreError, match=message):
            ss.dla(run.select(prompt), token_column="answer")


def test_digits_are_taken_for_ids_or_tokens_only_where_that_is_clear(tmp_path, worded):
    row = {"prompt": "3+4=", "candidate": 7, "text": "7", "answer_id": 55, "Lima": "a"}
    run, tokenizer = record(tmp_path, prompts=[row, row | {"prompt": "1 2"}], **worded), worded["tokenizer"]
    with pytest.raises(ss.StepstoreError, match="'id:candidate' or 'text:candidate'"):
        ss.dla(run, token_column="candidate")
    for column, written in (("text:candidate", "7"), ("id:candidate", "\x07"), ("text", "7"), ("answer_id", "7")):
        assert_measures(run.select(0), tokenizer, [written], token_column=column)
    with pytest.raises(ss.StepstoreError, match="ends in a number"):
        ss.dla(run, token_column="text")
    with pytest.raises(ss.StepstoreError, match=r"both a token and a column; .* `token_column=`"):
        ss.dla(run, token="Lima")


def test_the_end_is_all_end_tokens_for_a_probability_and_must_be_clear_for_a_logit(run):
    lens = ss.logit_lens(run, token="end", top=True, layers=[-1])
    np.testing.assert_allclose(np.exp(lens["logprob"][..., 0]), run["end_prob"], rtol=1e-3)
    assert "logit" not in lens
    ended, options = run.where("finish_reason=eos"), {"site": "mlp_out", "zero": True, "layers": [1], "compute": QUIET}
    at_end = ended.tokens().groupby("prompt")["end_prob"].last()
    np.testing.assert_allclose(np.exp(ss.scan(ended, token="end", **options)["baseline"]), at_end, rtol=1e-3)
    for analyse in (ss.dla, ss.logit_lens, lambda run, **token: ss.scan(run, metric="logit", **token, **options)):
        with pytest.raises(ss.StepstoreError, match=r"several end tokens.* `257` for '</s>'"):
            analyse(run, token="end")


def test_the_command_line_is_told_ids_in_the_form_that_it_takes_them(run, cli):
    said = cli("dla", run.path, "--token", "end", fails="several end tokens").err
    assert all(f"id:{token} " in said for token in tiny.END_TOKENS)


def test_a_replayed_end_token_is_clear_only_if_the_model_expects_it(tmp_path):
    model = tiny.build(end_tokens=[3, 4])
    logits = plain_pass(model, [tiny.START, 72], [65, 3])[0][-1]
    likely, unlikely = sorted([3, 4], key=lambda token: -logits[token])
    assert torch.tensor(logits[[likely, unlikely]]).softmax(0)[0] > 0.9
    own, foreign = (
        record(tmp_path, model, [{"prompt": "H", "ids": [65, end]}], replay="ids", run=f"r{end}")
        for end in (likely, unlikely)
    )
    logit = ss.dla(own, token="end")["logit"]
    np.testing.assert_array_equal(logit, own["logits"].sel(step=logit["step"])[..., likely])
    with pytest.raises(ss.StepstoreError, match="several end tokens"):
        ss.dla(foreign, token="end")


def test_the_log_probability_of_a_replay_is_of_the_given_tokens(tmp_path):
    model = tiny.build()
    for name, given, counts in (("text", [" a", "xy", "x</s>"], [1, 2, 2]), ("ids", [[65], [65, tiny.END]], [1, 2])):
        run = record(tmp_path, model, [{"prompt": "Hi", name: each} for each in given], replay=name, run=name)
        expected = [
            torch.tensor(plain_pass(model, ids, tokens)[0]).log_softmax(-1)[range(n), tokens[:n]].sum().item()
            for (ids, tokens), n in zip(texts(run), counts, strict=True)
        ]
        np.testing.assert_allclose(summed_logprob(reader_of(run)), expected, atol=1e-4)
        scanned = ss.scan(run, site="mlp_out", zero=True, model=model, tokenizer=tiny.tokenizer(), compute=QUIET)
        np.testing.assert_allclose(scanned["baseline"], expected, atol=1e-4)
        assert ss.evaluate(run)["mean"].sel(metric="logprob") == pytest.approx(np.mean(expected), abs=1e-4)


@pytest.mark.parametrize(("template", "written"), [("llama2", " A"), ("qwen3", "A")])
def test_what_a_chat_template_puts_around_a_replayed_answer_does_not_count(tmp_path, template, written):
    options = chats.model("sentencepiece", template)
    run = record(tmp_path, prompts=[{"prompt": "Pick", "answer": "A"}], replay="answer", chat=True, **options)
    steps = run.tokens()
    assert len(steps) > 2
    assert summed_logprob(reader_of(run)) == pytest.approx(steps["token_logprob"][steps["text"] == written].item())
    if template == "llama2":
        np.testing.assert_array_equal(ss.dla(run, token=["A"])["logit"][0, 0], run["token_logit"][0, 0])
