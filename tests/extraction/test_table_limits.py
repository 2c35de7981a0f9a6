"""Tables past the limits get one line, in a process whose memory and CPU time are capped."""

import gzip
import json
import multiprocessing
import os
import resource
import signal
import subprocess
import sys
import zipfile
from functools import reduce
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from stepstore.errors import StepstoreError
from stepstore.extraction.prompts.reading import read_prompts

SPARE_BYTES, CPU_SECONDS = 1500 << 20, 20
LARGE = 200_000_000
DEEP, DIGITS, WIDE, LONG = "100 levels deep", "1,000 digits", "5,000 columns", "20,000,000 characters"


def text_file(name, *pieces):
    """Write a file from texts, and from pairs of a text and how often it is repeated."""
    with gzip.open(name, "wt", 1) if name.endswith(".gz") else open(name, "w") as file:
        for text, count in ((piece, 1) if isinstance(piece, str) else piece for piece in pieces):
            for done in range(0, count, 1 << 20):
                file.write(text * min(1 << 20, count - done))
    return name


def parquet(**columns):
    pq.write_table(
        pa.table(columns), "p.parquet", compression="zstd", store_schema=False, dictionary_pagesize_limit=LARGE
    )
    return "p.parquet"


def workbook(*rows, corner=None):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    if corner:
        book.active[corner] = "x"
    book.save("p.xlsx")
    return "p.xlsx"


def workbook_with_a_long_cell():
    with zipfile.ZipFile(workbook(["prompt"], ["CELL"])) as short, zipfile.ZipFile("long.xlsx", "w") as long:
        for name in short.namelist():
            long.writestr(name, short.read(name).replace(b"CELL", b"a" * LARGE), zipfile.ZIP_DEFLATED, 1)
    return "long.xlsx"


def nested(depth):
    return reduce(lambda inner, _: [inner], range(depth), 1)


def names(count):
    return ["prompt", *(f"k{number}" for number in range(count))]


def row_with(name, *value):
    return text_file(name, '{"prompt": "a", "x": ', *value, "}")


QUICK = {
    "deep lines": (DEEP, lambda: row_with("p.jsonl", ("[", 600), ("]", 600))),
    "deeper lines": (DEEP, lambda: row_with("p.jsonl", ("[", 10**5), ("]", 10**5))),
    "deep JSON": (DEEP, lambda: row_with("p.json", ("[", 10**5), ("]", 10**5))),
    "deep list": (DEEP, lambda: [{"prompt": "a", "x": nested(5000)}]),
    "deep frame": (DEEP, lambda: pd.DataFrame({"prompt": "a", "x": pd.Series([{"y": nested(600)}])})),
    "deep cell": (DEEP, lambda: text_file("p.csv", "messages\n", ("[", 10**5))),
    "deep tools": (DEEP, lambda: [{"prompt": "a", "tools": '[{"a": %s}]' % ("[" * 600 + "]" * 600)}]),
    "digits in lines": (DIGITS, lambda: row_with("p.jsonl", ("9", 5000))),
    "digits in JSON": (DIGITS, lambda: row_with("p.json", ("9", 2000))),
    "digits in a list": (DIGITS, lambda: [{"input_ids": [10**5000]}]),
    "digits in a cell": (DIGITS, lambda: text_file("p.csv", "input_ids\n[", ("9", 5000), "]")),
    "wide CSV": (WIDE, lambda: text_file("p.csv", ",".join(names(10**5)), "\na,b")),
    "own keys": (WIDE, lambda: ({"prompt": "a", key: 1} for key in names(20_000)[1:])),
    "wide frame": (WIDE, lambda: pd.DataFrame(np.ones((2, 6001)), columns=names(6000))),
    "wide Parquet": (WIDE, lambda: parquet(**{name: ["a"] for name in names(6000)})),
    "wide workbook": (WIDE, lambda: workbook(names(6000), ["a", "b"])),
    "short rows": ("50,000,000 cells", lambda: text_file("p.csv", ",".join(names(4000)), ("\na,b", 10**5))),
    "long text": (LONG, lambda: ["a" * (LARGE // 9)]),
    "long array": (LONG, lambda: [{"prompt": "a", "x": np.zeros(LARGE, np.int8)}]),
    "long template": (LONG, lambda: (["a" * 10**6], "{text}" * 10**5)),
}
SLOW = {
    "long CSV": (LONG, lambda: text_file("p.csv.gz", "prompt\n", ("a", LARGE))),
    "long quoted cell": (LONG, lambda: text_file("p.csv.gz", 'prompt\n"', ("a" * 99 + "\n", LARGE // 100), '"')),
    "long TSV": (LONG, lambda: text_file("p.tsv.gz", "prompt\tn\na", ("\t", LARGE))),
    "long line": (LONG, lambda: text_file("p.txt.gz", ("a", LARGE))),
    "long lines": (LONG, lambda: row_with("p.jsonl.gz", '"', ("a", LARGE), '"')),
    "long JSON": (LONG, lambda: row_with("p.json.gz", '"', ("a", LARGE), '"')),
    "long Parquet": (LONG, lambda: parquet(prompt=["a" * (LARGE // 4)])),
    "repeated cell": (LONG, lambda: parquet(prompt=pa.DictionaryArray.from_arrays([0] * 99, ["a" * (LARGE // 4)]))),
    "many values": ("20,000,000 commas", lambda: text_file("p.json.gz", "[", ("{},", LARGE // 3), "{}]")),
    "million columns": (WIDE, lambda: text_file("p.csv", ",".join(names(10**6)), "\na,b")),
    "million columns in many rows": (WIDE, lambda: text_file("p.csv", ("ab," * 10**6 + "c\n", 20))),
    "long workbook": (LONG, workbook_with_a_long_cell),
    "far corner": ("more cells", lambda: workbook(["prompt"], ["a"], corner="XFD1048576")),
    "empty lines": ("empty rows", lambda: text_file("p.txt.gz", ("\n", LARGE // 10))),
}


def print_answer(name, make):
    cap = psutil.Process().memory_info().data + SPARE_BYTES
    resource.setrlimit(resource.RLIMIT_DATA, (cap, cap))
    given = make()
    signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)  # This signal ends the process.
    try:
        read_prompts(*given if isinstance(given, tuple) else [given])
    except StepstoreError as error:
        print(json.dumps([name, str(error)]), flush=True)


def print_answers(cases):
    """Give each case a process. Arrow reserves 1 GiB on first use, which would count against all later cases."""
    for name, (_, make) in cases.items():
        process = multiprocessing.get_context("fork").Process(target=print_answer, args=(name, make))
        process.start()
        process.join()


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux enforces the cap on memory.")
@pytest.mark.parametrize("group", ["QUICK", pytest.param("SLOW", marks=pytest.mark.slow)])
def test_a_table_past_a_limit_gets_one_line(tmp_path, group):
    root = {"PYTHONPATH": str(Path(__file__).parents[2])}
    command = [sys.executable, __file__, group]
    done = subprocess.run(command, cwd=tmp_path, env=os.environ | root, capture_output=True, text=True, check=False)
    answers = dict(map(json.loads, done.stdout.splitlines()))
    for name, (limit, _) in globals()[group].items():
        assert limit in answers.get(name, ""), (name, answers.get(name), done.stderr[-1000:])
        assert "\n" not in answers[name] and len(answers[name]) < 300


def test_a_table_within_the_limits_is_read():
    row = dict.fromkeys(names(4000), "a") | {"x": nested(90), "y": 10**900, "z": "a" * 10**7}
    assert len(read_prompts([row]).columns) == 4003


def test_empty_cells_past_the_most_columns_are_ignored(tmp_path):
    path = text_file(str(tmp_path / "p.csv"), "prompt,n", (",", 16_382), "\na,1", (",", 16_382))
    assert read_prompts(path).contents == ["a"]


if __name__ == "__main__":
    print_answers(globals()[sys.argv[1]])
