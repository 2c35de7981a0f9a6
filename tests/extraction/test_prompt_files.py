"""Prompt files as people save them, and prompts given in Python."""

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
from stepstore.selection.values import as_numbers
from stepstore.tables.reading import read_table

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
    "list.jsonl": json.dumps(ROWS, indent=2),
    "lines.json": JSON_LINES,
    "wrapped.json": json.dumps({"version": 2, "examples": ROWS}),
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
        ("a.json", b'{"prompt": {"0": "a"}, "n": {"0": 1}}', "save just the list of rows"),
        ("a.json", b'{"prompt": "a"}\n{"prompt": \n', "row 2, is not valid JSON"),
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


CELLS = ["'-ing' is a suffix", "'=1+1", "- a", " two\r\nlines\r", "a\nb", "\tx", '"', "1.10"]


@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
@pytest.mark.parametrize("header", ['"prompt","n"', "Tokens, with spaces\r\n\r\nprompt,n,x"])
def test_reading_changes_no_cell(tmp_path, header, quoting):
    with open(tmp_path / "p.csv", "w", newline="") as file:
        file.write(header + "\r\n")
        csv.writer(file, quoting=quoting).writerows([cell, " Dan"] for cell in CELLS)
    prompts = read_prompts(tmp_path / "p.csv")
    assert prompts.contents == CELLS and set(prompts.columns["n"]) == {" Dan"}


@pytest.mark.parametrize(
    ("cells", "stored"),
    [
        (["7", "-12"], [7, -12]),
        (["0.5", "2", "3.0", "1e-05", "0.00002"], [0.5, 2.0, 3.0, 1e-05, 2e-05]),
        (["5", "12 ", " 3"], [5, 12, 3]),
        (["1.250", "2.500"], [1.25, 2.5]),
        *((cells, cells) for cells in (["1.1", "1.10"], ["3.9", "3.10"], ["1", "1.0"], [" 7", " 8"], ["5", "1.200"])),
    ],
)
def test_a_cell_becomes_a_number_only_if_that_spells_it_back(tmp_path, cells, stored):
    (tmp_path / "p.csv").write_text("prompt,x\n" + "".join(f"Hi,{cell}\n" for cell in cells))
    for source in (tmp_path / "p.csv", read_table(tmp_path / "p.csv", [["prompt"]]).frame()):
        assert repr(read_prompts(source).columns["x"].tolist()) == repr(stored)
    assert read_prompts([{"prompt": "Hi", "x": cell} for cell in cells]).columns["x"].tolist() == cells


@pytest.mark.parametrize(
    "content",
    ["prompt;n\nA;1.200\nB;2.500", "prompt\tn\tp\nA\t5\t1,5\nB\t1.234\t2", 'prompt,n,p\nA,5,"1,5"\nB,1.234,2'],
)
def test_a_point_that_could_mark_thousands_gives_no_number(tmp_path, content):
    (tmp_path / "p.csv").write_text(content)
    with pytest.raises(ss.StepstoreError, match=r"'n' holds '1\.2..', whose point could mark thousands"):
        as_numbers(read_prompts(tmp_path / "p.csv").columns["n"], "n")


FACTS = [
    {"case": case, "fact": {"subject": city, "answers": [{"text": land}], "rank": case}}
    for case, (city, land) in enumerate([("Lima", "Peru"), ("Oslo", "Norway")])
]


@pytest.mark.parametrize("name", ["f.json", "one.json", "f.csv", "f.parquet"])
def test_a_template_names_the_fields_inside_an_object(tmp_path, name):
    (tmp_path / "f.json").write_text(json.dumps(FACTS))
    (tmp_path / "one.json").write_text(json.dumps(FACTS[0]))
    pd.DataFrame(FACTS).to_parquet(tmp_path / "f.parquet")
    pd.DataFrame({"fact": [json.dumps(row["fact"]) for row in FACTS]}).to_csv(tmp_path / "f.csv")
    contents = read_prompts(tmp_path / name, "{fact.subject} lies in {fact.answers.0.text}").contents
    assert contents == ["Lima lies in Peru", "Oslo lies in Norway"][: 1 if name == "one.json" else 2]
    with pytest.raises(ss.StepstoreError, match=r"no column 'fact\.subjekt', only .*fact\.subject, "):
        read_prompts(tmp_path / name, "{fact.subjekt}")


def test_options_name_the_fields_inside_an_object(tmp_path):
    options = {"template": "{fact.subject} is in", "replay": "fact.answers.0.text", "prompt_steps": "all"}
    run = record(tmp_path, tiny.build(), FACTS, **options)
    assert run.where("fact.rank>0", "fact.subject=Oslo").table()["completion"].tolist() == ["Norway"]
    assert run.tokens(steps="@fact.subject")["step"].tolist() == [-len(" is in")] * 2


@pytest.mark.parametrize("field", ["{n:03d}", "{n:>999999999999}", "{n!r}", "{n[0]}"])
def test_a_format_in_a_template_is_refused(field):
    with pytest.raises(ss.StepstoreError, match="takes no formats"):
        read_prompts(ROWS, "{prompt} " + field)
    assert read_prompts(ROWS, "{prompt} {n: a number} {m:03d}").contents[0] == "NA {n: a number} {m:03d}"


def test_the_settings_of_batch_requests_are_kept_as_columns():
    rows = [{"custom_id": "a", "body": {"prompt": "Hi", "max_tokens": 5}}]
    with pytest.warns(UserWarning, match="max_tokens are stored, but have no effect"):
        prompts = read_prompts(rows)
    assert prompts.contents == ["Hi"] and list(prompts.columns) == ["custom_id", "max_tokens"]


@pytest.mark.parametrize(
    "row",
    [
        *({"prompt": "Hi", name: "Rhyme"} for name in ("systemPrompt", "system-prompt", "sys_prompt")),
        {"params": {"system": "Rhyme", "messages": [{"role": "user", "content": "Hi"}]}},
    ],
)
def test_a_system_prompt_is_found_under_its_usual_names(row):
    assert read_prompts([row]).contents == [[{"role": "system", "content": "Rhyme"}, {"role": "user", "content": "Hi"}]]


def test_a_prompt_that_is_an_object_is_refused_with_its_field():
    with pytest.raises(ss.StepstoreError, match=r"as in \{prompt.text\}"):
        read_prompts([{"prompt": {"toxicity": 0.1, "text": "Hi"}}])


def test_a_data_frame_may_hold_messages_as_arrays():
    turns = [{"role": "user", "content": "Hi"}]
    assert read_prompts(pd.DataFrame({"prompt": [np.array(turns)]})).contents == [turns]


def test_a_dict_of_columns_is_refused():
    with pytest.raises(ss.StepstoreError, match="one dict"):
        read_prompts({"prompt": ["a", "b"]})


def test_a_huge_file_is_refused(tmp_path):
    with open(tmp_path / "huge.txt", "wb") as file:
        file.truncate(2**30 + 1)
    with pytest.raises(ss.StepstoreError, match="larger than 1 GiB"):
        read_prompts(tmp_path / "huge.txt")


def test_over_a_million_generations_are_refused():
    with pytest.raises(ss.StepstoreError, match="over 1,000,000"):
        read_prompts(["a", "b"], repeats=500_001)


def test_templates_leave_braces_in_the_text_alone():
    prompts = read_prompts([{"Text": "{n} {0.__class__}", "n": 3}], '{{x}} {"a": 1} {text} in {n}')
    assert prompts.contents == ['{x} {"a": 1} {n} {0.__class__} in 3']


def test_messages_go_through_the_chat_template(tmp_path):
    turns = [{"role": "system", "content": "Be brief"}, {"role": "user", "content": "Hi"}]
    run = record(tmp_path, tiny.build(), [{"messages": turns}], chat=None)
    assert tiny.tokenizer().decode(texts(run)[0][0]) == "<s>s:Be brief\nu:Hi\na:"


def test_a_list_column_is_stored_as_json_and_a_boolean_as_it_is(tmp_path):
    run = record(tmp_path, tiny.build(), [{"prompt": "Hi", "tags": ["é", 1], "ok": True}])
    assert run.table().loc[0, ["tags", "ok"]].tolist() == ['["é", 1]', True]
