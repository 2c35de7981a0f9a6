"""Prompt files as people save them, and the papers' prompt sets."""

import csv
import io
import json

import numpy as np
import pandas as pd
import pytest
import tiny
from helpers import record, texts

import stepstore as ss
from stepstore.extraction.prompts.reading import read_prompts

TEXTS = ["NA", "null", "007", 'Grüße, {name}; "quoted"', "two\nlines", "=1+1"]
ROWS = [{"prompt": text, "n": n, "id": f"0{n}"} for n, text in enumerate(TEXTS)]


def delimited(separator=",", header=("prompt", "n", "id"), ending="\n"):
    out = io.StringIO()
    csv.writer(out, delimiter=separator, lineterminator=ending).writerows([header, *(row.values() for row in ROWS)])
    return out.getvalue()


JSON_LINES = "".join(json.dumps(row) + "\n" for row in ROWS)
FILES = {
    "clean.csv": delimited(),
    "windows.CSV": "\ufeff" + delimited(ending="\r\n"),
    "semicolons.csv": delimited(";"),
    "tabs.tsv": delimited("\t"),
    "header.csv": delimited(header=(" Prompt ", "n", "id ")),
    "blank.csv": "\n" + delimited().replace("null", "\n,,\nnull") + ",,\n\n",
    "title.csv": "My prompts, second try\n\n" + delimited(";"),
    "lines.jsonl": "\ufeff" + JSON_LINES.replace("\n", "\r\n\r\n").replace('"prompt"', '"PROMPT"', 1),
    "list.json": json.dumps(ROWS, indent=2),
}


@pytest.mark.parametrize("name", [*FILES, "table.parquet", "book.xlsx"])
def test_every_form_gives_the_same_prompts(tmp_path, name):
    path = tmp_path / name
    if name in FILES:
        path.write_bytes(FILES[name].encode())
    elif name.endswith("parquet"):
        pd.DataFrame(ROWS).to_parquet(path)
    else:
        with pd.ExcelWriter(path) as book:
            pd.DataFrame(ROWS).to_excel(book, index=False, startrow=2)
            book.book.active["A8"], book.book.active["A9"].data_type = "two_x000D_\nlines", "s"
    prompts = read_prompts(path)
    assert prompts.contents == TEXTS
    assert {k: v.tolist() for k, v in prompts.columns.items()} == {"n": [*range(6)], "id": [r["id"] for r in ROWS]}


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", b"prompt\nfine\nHello, world\n", "row 3, has more cells"),
        ("a.csv", b'prompt,n\n"open,1\nnext,2\n', "row 2, has broken quoting"),
        ("a.csv", b"prompt,n\nfine,1\n ,2\n", "row 3, has an empty 'prompt'"),
        ("a.csv", b"kind,text\nprompt,Write\nother,Read\n", "row 1 looks like a header too"),
        ("a.csv", b"n,prompt\n1,two\nlines\n", "row 3, has one cell only"),
        ("a.csv", b"prompt,Prompt\na,b\n", "twice"),
        ("a.csv", b"text\nhello\n", "no column 'prompt' or 'messages', only text"),
        ("a.csv", "prompt\nok\ncafé\n".encode("cp1252"), "row 3, is not UTF-8"),
        ("a.jsonl", b'{"prompt": "a"}\n{"prompt": \n', "row 2, is not valid JSON"),
        ("a.jsonl", b'{"prompt": "a"}\n{"n": 1}\n', "row 2, has an empty 'prompt'"),
        ("a.jsonl", b'{"prompt": "\\ud83d"}\n', "surrogate"),
        ("a.jsonl", b'{"messages": [{"role": "user"}]}\n', "row 1, has no usable messages"),
        ("a.txt", b"\n \n", "no rows"),
        ("a.xlsx", b"text", "no readable workbook"),
        ("a.parquet", b"text", "no readable Parquet"),
        ("a.docx", b"text", "Unknown kind of file"),
    ],
)
def test_what_is_ambiguous_names_its_cause(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ss.StepstoreError, match=message):
        read_prompts(tmp_path / name)


def test_python_inputs():
    turns = [{"role": "user", "content": "Hi"}]
    assert read_prompts(pd.DataFrame({"prompt": [np.array(turns)]})).contents == [turns]
    with pytest.raises(ss.StepstoreError, match="one dict"):
        read_prompts({"prompt": ["a", "b"]})


def test_limits(tmp_path):
    with open(tmp_path / "huge.txt", "wb") as file:
        file.truncate(2**30 + 1)
    with pytest.raises(ss.StepstoreError, match="larger than 1 GiB"):
        read_prompts(tmp_path / "huge.txt")
    with pytest.raises(ss.StepstoreError, match="over 1,000,000"):
        read_prompts(["a", "b"], repeats=500_001)


def test_templates_leave_braces_in_the_text_alone():
    prompts = read_prompts([{"Text": "{n} {0.__class__}", "n": 3}], '{{x}} {"a": 1} {text} in {n}')
    assert prompts.contents == ['{x} {"a": 1} {n} {0.__class__} in 3']


def test_messages_and_lists(tmp_path):
    turns = [{"role": "system", "content": "Be brief"}, {"role": "user", "content": "Hi"}]
    run = record(tmp_path, tiny.build(), [{"messages": turns, "tags": ["é", 1], "ok": True}], chat=None)
    assert tiny.tokenizer().decode(texts(run)[0][0]) == "<s>s:Be brief\nu:Hi\na:"
    assert run.table().loc[0, ["tags", "ok"]].tolist() == ['["é", 1]', True]


def test_summarisation_prompts(cli, tmp_path):
    (tmp_path / "pairs.jsonl").write_text(json.dumps({"text": "A big {dog} runs .", "summaries": ["A dog runs"]}))
    cli("prompts", "priming", "pairs.jsonl", "--out", "p.jsonl")
    assert json.loads((tmp_path / "p.jsonl").read_text()) == {
        "prompt": "Sentence that consists of 5 tokens:\nA big {dog} runs .\n"
        "The sentence that consists of 3 tokens without the less important 2 tokens would be:\n",
        "source": "A big {dog} runs .",
        "reference": "A dog runs",
        "keep": 3,
    }
    assert "less important 2 tokens" in ss.prompt_set("length", tmp_path / "pairs.jsonl")["prompt"][0]
    assert "less important tokens" in ss.prompt_set("no-constraint", tmp_path / "pairs.jsonl")["prompt"][0]


def test_other_prompt_sets(tmp_path):
    counts = ss.prompt_set("word-count", max_words=11)
    assert len(counts) == 2 * 2 * 4 * 12
    mismatched = counts.query("language == 'en' and style == 'tuned' and n == 11 and not matched")
    assert mismatched[["prompt", "template"]].to_numpy().tolist() == [["This is a sentence with 11 words:", "d"]]
    (tmp_path / "news.en").write_text("Good morning to you\nYes\n")
    (tmp_path / "news.de").write_text("Guten Morgen\nJa doch\n")
    shorter, longer = ss.prompt_set("translation", tmp_path / "news.en")["prompt"]
    assert "2 tokens without 2 tokens" in shorter and "2 tokens with 1 additional" in longer
    (tmp_path / "s.csv").write_text("InputSentence1,InputSentence2,InputSentence3,InputSentence4\nA.,B.,C.,D.\n")
    assert "Story:\n1) A.\n2) B.\n3) C.\n4) D.\n" in ss.prompt_set("story", tmp_path / "s.csv")["prompt"][0]
