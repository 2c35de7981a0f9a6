"""How a name finds its column, how cells are compared, and how numbers and texts pick prompts and places."""

import itertools

import numpy as np
import pytest
import tiny
from helpers import record

import stepstore as ss
from stepstore.arguments.indices import as_indices
from stepstore.selection.cells import typed_column
from stepstore.selection.prompt_places import steps_of_texts
from stepstore.selection.values import as_categories, as_labels, holds_numbers, matches


def met(condition, cells):
    return np.flatnonzero(matches(condition, lambda _: typed_column(cells))).tolist()


@pytest.mark.parametrize(
    ("cells", "value"),
    [
        ([True, False, None], "true"),
        (["Yes", "no", " "], "true"),
        ([1, 0, None], "true"),
        ([5, 2.5, None], "5"),
        (["b", "a", ""], "b"),
        (["TRUE", "FALSE", "NA"], "true"),
        (["5", "2.5", "null"], "5"),
        (["0.50", "0.25", ""], "0.5"),
    ],
)
def test_an_empty_cell_meets_no_comparison_with_a_value(cells, value):
    assert [met(f"x{sign}{value}", cells) for sign in ("=", "!=")] == [[0], [1]]
    assert [met(condition, cells) for condition in ("x=", "x=''", "x!=")] == [[2], [2], [0, 1]]
    if value != "true":
        assert [met(f"x{sign}{value}", cells) for sign in (">=", "<")] == [[0], [1]]


@pytest.mark.parametrize("cells", [["1.1", "1.10", "1.2"], ["1", "1.0", "1e+00"], ["1", "true", "2"]])
def test_different_texts_stay_apart(cells):
    assert [met(f"x={cell}", cells) for cell in cells] == [[index] for index in range(len(cells))]
    assert as_labels(typed_column(cells)).tolist() == cells and not holds_numbers(typed_column(cells))


def test_na_is_a_value_when_it_is_named_or_stands_among_texts():
    assert [met(condition, ["1", "NA", "0"]) for condition in ("x=NA", "x!=NA")] == [[1], [0, 2]]
    assert met("x!=EU", ["EU", "NA", "AS"]) == [1, 2]


def test_dates_that_begin_with_the_year_are_compared():
    assert met("x>=2020-02", ["2020-01-31", "2020-02-01", "2019-12-01 10:00", "2021-01-01"]) == [1, 3]


def test_true_may_have_any_case_beside_other_values():
    assert met("private!=true", ["TRUE", "true", "unknown", "False", None]) == [2, 3]


def test_a_column_of_flags_has_two_classes_however_they_are_spelt():
    assert as_labels(typed_column(["TRUE", "true", "0", "False"])).tolist() == ["TRUE", "TRUE", "0", "0"]
    assert as_categories(typed_column(["TRUE", "true", " ", "False"])).tolist() == ["TRUE", "TRUE", None, "False"]


@pytest.mark.parametrize(
    ("condition", "cells", "message"),
    [
        ("x=3.1", ["3.9", "3.10"], "holds '3.10'"),
        ("x!=Private", ["private", "open"], "holds 'private'"),
        ("x!=ture", [True, False, None], "is neither"),
        ("x!=nan", [1, None], "nothing for an empty cell"),
        ("x<", [1, 2], "no value"),
        *((condition, ["a", "b", "c"], "as in x!=a") for condition in ("x!=a,b", "x!=['a', 'b']", "x!=a|b", "x!==a")),
        ("x>v9", ["v2", "v10"], "'v10', which cannot be compared"),
        ("x>01/05/2020", ["02/01/2019"], "cannot be compared"),
    ],
)
def test_a_value_that_only_resembles_a_cell_is_refused(condition, cells, message):
    with pytest.raises(ss.StepstoreError, match=message):
        met(condition, cells)


@pytest.mark.filterwarnings("ignore:A run has its own")
def test_a_name_has_one_meaning(tmp_path):
    rows = [{"prompt": "Hi", "n_steps": 99, "col_n_steps": 98, "Words": 97, "repeat": 0}]
    run = record(tmp_path, tiny.build(), rows, max_new_tokens=1)
    shown = {"col_n_steps": 99, "col_col_n_steps": 98, "Words": 97, "repeat": 0}
    assert run.table().loc[0, list(shown)].to_dict() == shown
    assert len(run.where("run_n_steps=1", *(f"{name}={value}" for name, value in shown.items()))) == 1
    for name, own in (("n_steps", "n_steps"), ("N steps", "n_steps"), ("words", "Words")):
        with pytest.raises(ss.StepstoreError, match=f"col_{own} for your own, or run_{own.lower()} for"):
            run.where(f"{name}>0")


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ([0, 1, 1, 0], "could be a mask"),
        (np.ones(4), "could be a mask"),
        (range(10**12), "list fewer"),
        (itertools.count(), "list fewer"),
        *(([number], "whole numbers") for number in (2**63, 10**400, np.nan)),
    ],
    ids=lambda value: type(value).__name__,
)
def test_numbers_that_pick_nothing_clearly_are_refused(given, message):
    with pytest.raises(ss.StepstoreError, match=message):
        as_indices(given, "heads", range(4))


def test_a_text_that_occurs_twice_needs_a_choice():
    text = "Bo saw Bob and Bo run"
    seen, vocabulary = np.frombuffer(text.encode(), np.uint8), [bytes([each]) for each in range(256)]
    arguments = np.array(["Bo"], object), [0], [text], [seen], vocabulary
    assert steps_of_texts("who:first", *arguments) == -len(" saw Bob and Bo run")
    assert steps_of_texts("who:last", *arguments) == -len(" run")
    with pytest.raises(ss.StepstoreError, match="@who:first or @who:last"):
        steps_of_texts("who", *arguments)
