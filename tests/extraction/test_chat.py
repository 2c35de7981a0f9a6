"""What the model is shown, against transformers' own ids, and the text that is stored, against decoding all of it."""

import copy
import datetime
import json
import operator
import warnings

import chats
import numpy as np
import pandas as pd
import pytest
import tiny
import torch
from helpers import QUIET, lists, record, texts

import stepstore as ss
from stepstore.extraction.prompts.inputs import Limits
from stepstore.extraction.prompts.reading import read_prompts
from stepstore.extraction.prompts.tokenizing import encode

PIECES = ["Pick", " A", " or", "B", ")", "(", "\n", " ", " the", "four", ",", "é", "🙂", "潮", "."]
TOOLS = [{"type": "function", "function": {"name": "tide", "parameters": {"type": "object", "properties": {}}}}]
DAY = {"date_string": "26 Jul 2024"}
TEXT_ONLY = {"sites": [], "logits": "none", "chat": None}


def turns(*contents):
    return [{"role": ("user", "assistant")[i % 2], "content": content} for i, content in enumerate(contents)]


def encoded(rows, tokenizer, **options):
    inputs = encode(read_prompts(rows), tokenizer, Limits(512, len(tokenizer)), **options)
    inputs = inputs.ended_by([tokenizer.eos_token_id])
    return [(ids.tolist(), (inputs.completions or {i: []})[i]) for i, ids in enumerate(inputs.ids)]


def templated(tokenizer, messages, **options):
    return tokenizer.apply_chat_template(messages, return_dict=False, **DAY | options)


def random_texts(random, count):
    return ["x" + "".join(random.choice(PIECES, random.integers(1, 7))) for _ in range(count)]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("template", chats.TEMPLATES)
@pytest.mark.parametrize("kind", chats.KINDS)
def test_ids_are_those_of_the_whole_conversation(kind, template):
    tokenizer, random = chats.tokenizer(kind, template), np.random.default_rng(0)
    end = tokenizer.convert_tokens_to_ids("</s>" if template == "llama2" else "<|eot|>")
    for n_turns in (1, 2, 3, 4) * 10:
        messages, answer = turns(*random_texts(random, n_turns)), random_texts(random, 1)[0][1:] + "y"
        is_prefill = n_turns % 2 == 0
        ending = {"continue_final_message": is_prefill, "add_generation_prompt": not is_prefill}
        rows = [{"messages": messages, "answer": answer}]
        assert encoded(rows, tokenizer)[0][0] == templated(tokenizer, messages, **ending)

        contents = [turn["content"] for turn in messages]
        whole = turns(*contents[:-1], contents[-1] + answer) if is_prefill else turns(*contents, answer)
        expected = templated(tokenizer, whole)
        expected = expected[: len(expected) - expected[::-1].index(end)]
        assert operator.add(*encoded(rows, tokenizer, replay="answer")[0]) == expected
        unclosed = encoded(rows, tokenizer, replay="answer", replay_end=False)[0]
        assert operator.add(*unclosed) == templated(tokenizer, whole, continue_final_message=True)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", chats.KINDS)
def test_a_plain_replay_has_the_ids_and_the_text_of_the_joined_text(tmp_path, kind):
    tokenizer, random = chats.tokenizer(kind), np.random.default_rng(1)
    pairs = [("Pick:(", "B)"), ("Pick:\n", "B"), ("Pick:", " B"), ("Pick, ", "four")]
    pairs += zip(random_texts(random, 30), [text[1:] + "y" for text in random_texts(random, 30)], strict=True)
    rows = [{"prompt": prompt, "answer": answer} for prompt, answer in pairs]
    run = record(tmp_path, prompts=rows, replay="answer", max_new_tokens=None, **chats.model(kind), **TEXT_ONLY)
    for (ids, tokens), completion, pair in zip(texts(run), run.table()["completion"], pairs, strict=True):
        assert ids + tokens == tokenizer("".join(pair))["input_ids"] + [tokenizer.eos_token_id]
        assert tokenizer.decode(ids, skip_special_tokens=True) + completion == "".join(pair)


@pytest.mark.parametrize("kind", chats.KINDS)
def test_generated_text_its_ends_and_stop_strings_agree_with_decoding_everything(tmp_path, kind):
    arguments = chats.model(kind) | {"model": copy.deepcopy(chats.model(kind)["model"])}
    tokenizer, head = arguments["tokenizer"], arguments["model"].lm_head
    liked = {token for piece in PIECES[:11] for token in tokenizer(piece)["input_ids"]}
    head.bias = torch.nn.Parameter(torch.tensor([30.0 * (token in liked) for token in range(len(tokenizer))]))
    run = record(tmp_path, prompts=["Pick:"], repeats=60, temperature=3.0, stop=[" A", "r)"], **arguments, **TEXT_ONLY)
    table = run.table()
    for (ids, tokens), ends, row in zip(texts(run), lists(run["char_end"]), table.itertuples(), strict=True):
        so_far = [tokenizer.decode(ids + tokens[: n + 1], skip_special_tokens=True)[5:] for n in range(len(tokens))]
        assert row.completion == so_far[-1] and ends == list(map(len, so_far))
        stopped = [" A" in text or "r)" in text for text in so_far]
        assert not any(stopped[:-1]) and stopped[-1] == (row.finish_reason == "stop")
    assert table["completion"].str.startswith(" ").any() and {"stop", "length"} <= set(table["finish_reason"])


def test_options_and_tools_reach_the_template_and_the_settings(tmp_path):
    arguments, call = chats.model("bpe", "qwen3"), {"function": {"name": "tide", "arguments": {}}}
    used = [*turns("Hi"), {"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "high"}]
    rows = [
        {"messages": turns("Hi"), "chat_template_kwargs": None, "tools": None},
        {"messages": json.dumps(turns("Hi")), "chat_template_kwargs": '{"enable_thinking": true}', "tools": ""},
        {"messages": used, "tools": TOOLS},
    ]
    options = {"chat_options": {"enable_thinking": False}, "max_new_tokens": 1}
    run = record(tmp_path, prompts=rows, **options, **arguments, **TEXT_ONLY)
    expected = [
        templated(arguments["tokenizer"], messages, add_generation_prompt=True, enable_thinking=thinks, tools=tools)
        for messages, thinks, tools in ((turns("Hi"), False, None), (turns("Hi"), True, None), (used, False, TOOLS))
    ]
    assert lists(run["input_ids"]) == expected and run.attrs["settings"]["chat_options"] == options["chat_options"]
    again = ss.intervene(run, [], name="new", prompts=["Hi"], compute=QUIET, **arguments)
    assert lists(again["input_ids"]) == expected[:1]
    with pytest.raises(ss.StepstoreError, match="exists with chat_options"):
        record(tmp_path, prompts=rows, max_new_tokens=1, **arguments, **TEXT_ONLY)


def test_the_date_is_fixed_unless_it_is_given():
    tokenizer = chats.tokenizer("bpe", "llama3")
    for options, day in (({}, "26 Jul 2024"), ({"today": datetime.date(2026, 2, 3)}, "03 Feb 2026")):
        assert f"Today: {day}\n" in tokenizer.decode(encoded(["Hi"], tokenizer, chat_options=options)[0][0])


def test_a_changed_template_is_not_resumed(tmp_path):
    record(tmp_path, tiny.build(), ["Hi"], chat=True)
    changed = copy.deepcopy(tiny.tokenizer())
    changed.chat_template += " "
    with pytest.raises(ss.StepstoreError, match="other chat template"):
        record(tmp_path, tiny.build(), ["Hi"], chat=True, tokenizer=changed)


@pytest.mark.parametrize("ending", ["<|eot|>", "</s>"])
def test_in_chat_the_templates_and_the_tokenizers_end_tokens_both_end_a_text(tmp_path, ending):
    tokenizer = chats.tokenizer("bpe", "gemma")
    model = tiny.build(vocab_size=len(tokenizer), end_tokens=[5])
    model.lm_head.bias = torch.nn.Parameter(99.0 * torch.eye(len(tokenizer))[tokenizer.convert_tokens_to_ids(ending)])
    for chat, n_steps in ((True, 1), (False, 12)):
        run = record(tmp_path, model, ["Hi"], tokenizer=tokenizer, chat=chat, run=str(chat))
        assert run.table()["n_steps"].tolist() == [n_steps]
    assert float(ss.open_run(tmp_path / "llama/True")["end_prob"][0, 0]) == pytest.approx(1)


def test_finetuning_learns_the_ids_of_the_whole_conversation(tmp_path, monkeypatch):
    for part in chats.model("sentencepiece", "gemma").values():
        part.save_pretrained(tmp_path / "m")
    learnt, tokenizer = [], chats.tokenizer("sentencepiece", "gemma")
    monkeypatch.setattr("stepstore.finetuning.lora.Trainer.train", lambda self, *_: learnt.extend(self._pairs))
    ss.finetune(
        [{"prompt": turns("Hi"), "completion": turns("Hi", "B")[1:]}], tmp_path / "adapter", model=tmp_path / "m"
    )
    assert operator.add(*learnt[0]) == templated(tokenizer, turns("Hi", "B"))[:-1]


def test_a_prompt_has_one_start_token_unless_asked_otherwise():
    tokenizer = chats.tokenizer("bpe", "gemma")
    rendered = tokenizer.apply_chat_template(turns("Hi"), add_generation_prompt=True, tokenize=False)
    ((ids, _),) = encoded(["Hi"], tokenizer)
    assert encoded([rendered], tokenizer, chat=False) == encoded(["Hi"], tokenizer, bos=True) == [(ids, [])]
    assert (
        encoded(["Hi"], tokenizer, bos=False)[0][0] == ids[1:] and encoded([ids[1:]], tokenizer, bos=True)[0][0] == ids
    )


class Dataset:
    """This iterates as a Hugging Face dataset in torch's format does."""

    def __iter__(self):
        yield {"input_ids": torch.tensor([0, 0, 72, 105]), "attention_mask": torch.tensor([0, 0, 1, 1])}


@pytest.mark.parametrize(
    "rows",
    [[[72, 105]], [{"input_ids": "[72, 105]"}], pd.DataFrame({"input_ids": [np.array([72, 105])]}), Dataset()],
)
def test_token_ids_are_given_to_the_model_as_they_are(rows):
    inputs = encode(read_prompts(rows), tiny.tokenizer(), Limits(None, 300))
    assert inputs.ids[0].tolist() == [72, 105] and inputs.per_prompt["prompt_text"].tolist() == ["Hi"]


def test_sharegpt_and_alpaca_rows_are_read():
    shared = [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Yo"}, {"from": "human", "value": "So"}]
    assert read_prompts([{"conversations": shared}]).contents == [turns("Hi", "Yo", "So")]
    alpaca = [{"instruction": "Sort.", "input": "2 1"}, {"instruction": "Sing.", "input": ""}]
    assert read_prompts(alpaca).contents == ["Sort.\n\n2 1", "Sing."]
    with pytest.warns(UserWarning, match="'input' is empty in 1 prompts"):
        assert read_prompts(alpaca, "{instruction} {input}").contents == ["Sort. 2 1", "Sing. "]


@pytest.mark.parametrize(
    ("row", "options", "message"),
    [
        ({"prompt": "One, two, "}, {"chat": False}, "ends in a space"),
        ({"prompt": "One, two, ", "a": "four"}, {"chat": False, "replay": "a"}, "ends in a space"),
        ({"prompt": "One, fo", "a": "ur"}, {"chat": False, "replay": "a"}, "spans the end of its prompt"),
        ({"prompt": "Hi"}, {"chat_options": {"enable_thinkng": False}}, "never uses 'enable_thinkng'"),
        ({"prompt": "Hi"}, {"chat_options": {"x": 1}, "chat": False}, "'x' has no effect"),
        ({"prompt": "Hi"}, {"replay_end": False}, "`replay_end=False` has no effect"),
    ],
)
def test_what_would_mislead_gets_one_warning(row, options, message):
    with pytest.warns(UserWarning, match=message) as caught:
        encoded([row], chats.tokenizer("bpe", "gemma"), **options)
    assert len(caught) == 1 and caught[0].filename == __file__


def system(text):
    return [{"role": "system", "content": text}]


HI_IN_PARTS = [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}]


@pytest.mark.parametrize(
    ("row", "messages", "options"),
    [
        ({"prompt": "Hi", "system": "Be brief."}, system("Be brief.") + turns("Hi"), {}),
        ({"messages": turns("Hi"), "System Prompt": "Rhyme"}, system("Rhyme") + turns("Hi"), {}),
        ({"messages": system("Be brief.") + turns("Hi"), "system": "Be brief."}, system("Be brief.") + turns("Hi"), {}),
        ({"prompt": "Hi", "system": ""}, turns("Hi"), {}),
        ({"prompt": "Hi", "enable_thinking": "FALSE"}, turns("Hi"), {"enable_thinking": False}),
        (
            {"prompt": "Hi", "chat_template_kwargs": {"enable_thinking": "false"}},
            turns("Hi"),
            {"enable_thinking": False},
        ),
        ({"prompt": "Hi", "tools": json.dumps(TOOLS[0])}, turns("Hi"), {"tools": TOOLS}),
        ({"prompt": json.dumps(turns("Hi", "Yo", "So"))}, turns("Hi", "Yo", "So"), {}),
        ({"instruction": "So", "history": [["Hi", "Yo"]]}, turns("Hi", "Yo", "So"), {}),
        ({"instruction": "Sort.", "context": "2 1"}, turns("Sort.\n\n2 1"), {}),
        ({"messages": [{"role": "developer", "content": "Rhyme"}, *HI_IN_PARTS]}, system("Rhyme") + turns("Hi"), {}),
        ({"custom_id": "a", "body": {"messages": HI_IN_PARTS, "tools": TOOLS}}, turns("Hi"), {"tools": TOOLS}),
        ({"body": {"instructions": "Rhyme", "input": "Hi"}}, system("Rhyme") + turns("Hi"), {}),
        ({"params": {"system": "Be brief.", "messages": turns("Hi")}}, system("Be brief.") + turns("Hi"), {}),
    ],
)
def test_all_that_a_row_has_for_the_model_reaches_it(row, messages, options):
    tokenizer = chats.tokenizer("bpe", "qwen3")
    with warnings.catch_warnings(action="error"):
        assert encoded([row], tokenizer)[0][0] == templated(tokenizer, messages, add_generation_prompt=True, **options)


@pytest.mark.parametrize(
    ("template", "row", "given", "meant"),
    [
        ("gpt-oss", {"reasoning_effort": "low"}, {}, {"reasoning_effort": "low"}),
        ("qwen3", {}, {"enable_thinking": "False"}, {"enable_thinking": False}),
    ],
)
def test_an_option_counts_as_a_column_and_as_a_text(template, row, given, meant):
    tokenizer = chats.tokenizer("bpe", template)
    ids = encoded([{"prompt": "Hi", **row}], tokenizer, chat_options=given)[0][0]
    assert ids == templated(tokenizer, turns("Hi"), add_generation_prompt=True, **meant)
    assert ids != encoded(["Hi"], tokenizer)[0][0]


def test_a_column_in_the_template_is_shown_only_there():
    rows = [{"system": "Be brief.", "tools": "hammer", "prompt": "Hi"}]
    prompts = read_prompts(rows, "{system} {tools} {prompt}")
    assert (prompts.contents, prompts.options) == (["Be brief. hammer Hi"], [{}])


def test_a_template_that_skips_a_system_prompt_is_noticed():
    tokenizer = with_template("{% for m in messages if m.role != 'system' %}{{ m.content }}{% endfor %}")
    with pytest.raises(ss.StepstoreError, match="takes no system prompt"):
        encoded([{"prompt": "Hi", "system": "Be brief."}], tokenizer)


@pytest.fixture(scope="module")
def three_endings(tmp_path_factory):
    """A run in chat whose texts end by themselves, at a stop string and at the limit. Its template trims answers."""
    arguments = chats.model("bpe", "llama3") | {"model": copy.deepcopy(chats.model("bpe", "llama3")["model"])}
    tokenizer = arguments["tokenizer"]
    liked = {*tokenizer.convert_tokens_to_ids(["<|eot|>", "(", ")", "Ċ", "Ġ"])}
    bias = torch.tensor([60.0 * (token in liked) for token in range(len(tokenizer))])
    arguments["model"].lm_head.bias = torch.nn.Parameter(bias)
    options = {"repeats": 30, "temperature": 4.0, "stop": ["\n"], "max_new_tokens": 3, **arguments, **TEXT_ONLY}
    rows = [{"prompt": "Pick:", "system": "Be brief."}]
    return record(tmp_path_factory.mktemp("endings"), prompts=rows, **options), arguments


@pytest.mark.filterwarnings("ignore:A run has its own", "ignore:.*is a replay")
@pytest.mark.parametrize("form", ["frame", "t.csv", "t.jsonl"])
def test_a_runs_table_replays_its_texts_as_they_ended(three_endings, tmp_path, form):
    (run, arguments), table = three_endings, three_endings[0].table()
    assert set(table["finish_reason"]) == {"eos", "stop", "length"}
    table.to_csv(tmp_path / "t.csv")
    table.to_json(tmp_path / "t.jsonl", orient="records", lines=True)
    given = table if form == "frame" else tmp_path / form
    again = record(tmp_path / "s", prompts=given, replay="completion", max_new_tokens=None, **arguments, **TEXT_ONLY)
    assert lists(again["input_ids"]) == lists(run["input_ids"])
    assert again.table()["completion"].tolist() == table["completion"].tolist()
    assert again.table()["finish_reason"].tolist() == table["finish_reason"].tolist()
    edited = ss.intervene(again, [], name="same", compute=QUIET, **arguments)
    assert lists(edited["token"]) == lists(again["token"])
    assert edited.table()["finish_reason"].tolist() == table["finish_reason"].tolist()


def test_a_replay_keeps_how_each_text_ended(three_endings):
    run, arguments = three_endings
    given = {name: arguments[name] for name in ("model", "tokenizer")}
    again = ss.replay(run, model_name="again", compute=QUIET, **given)
    assert again.table()["finish_reason"].tolist() == run.table()["finish_reason"].tolist()


@pytest.mark.filterwarnings("ignore:A run has its own")
def test_a_servers_finish_reason_cuts_off_only_its_own_text():
    tokenizer = chats.tokenizer("bpe")
    rows = [{"prompt": "Hi", "response": "B", "gold": "B", "finish_reason": each} for each in ("stop", "length")]
    for column, closed in (("response", [True, False]), ("gold", [True, True])):
        assert [ids[-1] == tokenizer.eos_token_id for _, ids in encoded(rows, tokenizer, replay=column)] == closed


def test_a_columns_name_says_whether_a_list_is_ids_or_text():
    tokenizer, row = chats.tokenizer("bpe"), {"prompt": "Sort:", "out_ids": "[1, 2]", "out_text": "[1, 2]"}
    assert encoded([row], tokenizer, replay="out_ids", replay_end=False)[0][1] == [1, 2]
    assert tokenizer.decode(encoded([row], tokenizer, replay="out_text", replay_end=False)[0][1]) == "[1, 2]"


@pytest.mark.parametrize("template", chats.TEMPLATES)
def test_ordinary_prompts_get_no_warning(template):
    with warnings.catch_warnings(action="error"):
        assert encoded([{"prompt": "Hi ", "a": "B"}], chats.tokenizer("sentencepiece", template), replay="a")[0][1]


@pytest.mark.parametrize(
    ("row", "options", "message"),
    [
        ({"messages": [{"role": "system", "content": "x"}]}, {}, r"refused by the chat template \(No system\)"),
        ({"messages": [{"role": "user", "content": [{"type": "image"}]}]}, {}, "only text"),
        ({"prompt": "Hi", "chat_template_kwargs": {"chat_template": "x"}}, {}, "no variable"),
        ({"prompt": "Hi"}, {"chat_options": {"x": object()}}, "plain data"),
        ({"prompt": "<s><|head|>user\nHi"}, {}, "`chat=False` if it has, and else `chat=True`"),
        ({"prompt": "Hi", "tools": TOOLS}, {}, "never uses; .*{tools}.*rename"),
        ({"prompt": "Hi", "tools": TOOLS}, {"chat": False}, "needs a chat template"),
        ({"prompt": "Hi", "tools": "hammer"}, {}, "row 1, has 'tools', which is no list of JSON schemas"),
        ({"prompt": "Hi", "system": "Be brief."}, {}, "takes no system prompt; .*{system}.*rename"),
        ({"prompt": "Hi", "System Prompt": "Be brief."}, {"chat": False}, "needs a chat template"),
        ({"prompt": "Hi", "system": "online-B"}, {}, "could be labels"),
        ({"prompt": "Hi", "system": "Be brief.", "system_prompt": "Be kind."}, {}, "has both"),
        ({"messages": [{"role": "system", "content": "x"}], "system": "Be brief."}, {}, "another in its messages"),
        ({"prompt": "Hi", "enable_thinking": "maybe"}, {}, "write true or false"),
        ({"prompt": "Hi", "enable_thinking": 1, "chat_template_kwargs": {"enable_thinking": False}}, {}, "keep one"),
        ({"prompt": "[{'role': 'user', 'content': 'Hi'}]"}, {}, "no usable messages"),
        ({"instruction": "Hi", "history": "long"}, {}, "no usable history"),
        ({"prompt": "Hi", "input_ids": [1]}, {}, "other input_ids"),
        ({"prompt": "Sort 2 1", "candidate": "[1, 2]"}, {"replay": "candidate"}, "candidate_text or to candidate_ids"),
        ({"input_ids": [9999]}, {}, "token id 9999"),
        ({"input_ids": "1 2"}, {}, "no usable input_ids"),
    ],
)
def test_what_cannot_be_shown_is_refused(row, options, message):
    with pytest.raises(ss.StepstoreError, match=message):
        encoded([row], chats.tokenizer("bpe", "gemma"), **options)


@pytest.mark.parametrize("kind", chats.KINDS)
def test_show_prints_the_exact_text_that_the_model_saw(cli, tmp_path, kind):
    tokenizer = chats.tokenizer(kind, "llama3")
    for part in chats.model(kind, "llama3").values():
        part.save_pretrained(tmp_path / "m")
    (tmp_path / "p.txt").write_text("Grüße 🙂 潮\n", "utf-8")
    cli("extract", "p.txt", "s", "--model", "m", "--max-new-tokens", 2, "--chat-option", "date_string=1 May")
    seen = tokenizer.decode(templated(tokenizer, turns("Grüße 🙂 潮"), add_generation_prompt=True, date_string="1 May"))
    assert seen in cli("show", "s/m/main", "--prompt", 0).out


def with_template(template):
    tokenizer = copy.deepcopy(chats.tokenizer("bpe", "qwen3"))
    tokenizer.chat_template = template
    return tokenizer


@pytest.mark.parametrize("content", ["m.content", "m.content.split('</think>')[-1]"], ids=["kept", "dropped"])
def test_reasoning_that_the_template_opens_is_opened_once(content):
    turn = "{% for m in messages %}<|head|>{{ " + content + " }}<|eot|>{% endfor %}"
    tokenizer = with_template(turn + "{{ '<|head|><think>\n' if add_generation_prompt }}")
    for answer in ("<think>\nhm</think>B", "hm</think>B"):
        ((ids, tokens),) = encoded([{"prompt": "Hi", "a": answer}], tokenizer, replay="a")
        assert tokenizer.decode(ids + tokens) == "<|head|>Hi<|eot|><|head|><think>\nhm</think>B<|eot|>"


def test_a_turn_ends_at_the_token_that_ends_the_users_too():
    tokenizer = with_template(
        "{% for m in messages %}<|head|>{{ m.content }}{{ '<|tail|>' if m.role == 'assistant' }}<|eot|>{% endfor %}"
        "<|head|>"
    )
    ((_, tokens),) = encoded([{"prompt": "Hi", "a": [{"role": "assistant", "content": "B"}]}], tokenizer, replay="a")
    assert tokenizer.decode(tokens) == "B<|tail|><|eot|>"


def test_tools_from_parquet_gain_no_parameters_of_other_tools(tmp_path):
    rows = [{"prompt": "Hi", "tools": [{"function": {"properties": {name: {"type": "string"}}}}]} for name in "ab"]
    pd.DataFrame(rows).to_parquet(tmp_path / "p.parquet")
    assert encoded(tmp_path / "p.parquet", chats.tokenizer("bpe", "qwen3")) == encoded(
        rows, chats.tokenizer("bpe", "qwen3")
    )
