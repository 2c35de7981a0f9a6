"""The prompts that the papers used."""

import json

import pytest

import stepstore as ss
from stepstore.extraction.prompts.reading import read_prompts


@pytest.fixture
def pairs(tmp_path):
    (tmp_path / "pairs.jsonl").write_text(json.dumps({"text": "A big {dog} runs .", "summaries": ["A dog runs"]}))
    return tmp_path / "pairs.jsonl"


def test_a_priming_prompt_states_all_three_lengths(cli, pairs, tmp_path):
    cli("prompts", "priming", pairs.name, "--out", "p.jsonl")
    assert json.loads((tmp_path / "p.jsonl").read_text()) == {
        "prompt": "Sentence that consists of 5 tokens:\nA big {dog} runs .\n"
        "The sentence that consists of 3 tokens without the less important 2 tokens would be:\n",
        "source": "A big {dog} runs .",
        "reference": "A dog runs",
        "keep": 3,
    }


def test_a_length_prompt_says_how_many_tokens_to_drop_and_an_unconstrained_one_does_not(pairs):
    assert "less important 2 tokens" in ss.prompt_set("length", pairs)["prompt"][0]
    assert "less important tokens" in ss.prompt_set("no-constraint", pairs)["prompt"][0]


def test_word_count_prompts_cover_every_language_style_template_and_length():
    counts = ss.prompt_set("word-count", max_words=11)
    assert len(counts) == 2 * 2 * 4 * 12
    mismatched = counts.query("language == 'en' and style == 'tuned' and n == 11 and not matched")
    assert mismatched[["prompt", "template"]].to_numpy().tolist() == [["This is a sentence with 11 words:", "d"]]


def test_translation_prompts_state_the_change_in_length(tmp_path):
    (tmp_path / "news.en").write_text("Good morning to you\nYes\n")
    (tmp_path / "news.de").write_text("Guten Morgen\nJa doch\n")
    shorter, longer = ss.prompt_set("translation", tmp_path / "news.en")["prompt"]
    assert "2 tokens without 2 tokens" in shorter and "2 tokens with 1 additional" in longer


def test_story_prompts_number_their_sentences(tmp_path):
    (tmp_path / "s.csv").write_text("InputSentence1,InputSentence2,InputSentence3,InputSentence4\nA.,B.,C.,D.\n")
    assert "Story:\n1) A.\n2) B.\n3) C.\n4) D.\n" in ss.prompt_set("story", tmp_path / "s.csv")["prompt"][0]


def test_a_text_that_a_spreadsheet_would_run_is_not_saved_as_csv(tmp_path):
    (tmp_path / "pairs.csv").write_text("source,reference\n=1+1 is two,two\n")
    with pytest.raises(ss.StepstoreError, match=r"'=1\+1 is two' in 'source'.*JSONL"):
        ss.prompt_set("length", tmp_path / "pairs.csv", out=tmp_path / "p.csv")
    ss.prompt_set("length", tmp_path / "pairs.csv", out=tmp_path / "p.jsonl")
    assert not (tmp_path / "p.csv").exists() and read_prompts(tmp_path / "p.jsonl").columns["source"] == "=1+1 is two"


@pytest.mark.parametrize("name", ["p.csv", "p.jsonl", "p.parquet"])
def test_a_prompt_set_replaces_only_what_it_can_make_again(tmp_path, name):
    for limit in (5, None, 3):
        written = ss.prompt_set("word-count", None, out=tmp_path / name, limit=limit)
        assert read_prompts(tmp_path / name).contents == written["prompt"].tolist()
    (tmp_path / "t.json").write_text('{"en": {"tuned": ["Say {n} words."], "base": ["{n} words:"]}}')
    with pytest.raises(ss.StepstoreError, match=name):
        ss.prompt_set("word-count", tmp_path / "t.json", out=tmp_path / name)
    assert read_prompts(tmp_path / name).contents == written["prompt"].tolist()
