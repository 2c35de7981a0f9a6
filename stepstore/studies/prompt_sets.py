"""The prompts of Moon et al. and of Rocchetti and Ferrara, as ordinary tables."""

import json
import string
from collections.abc import Iterator
from pathlib import Path

import pandas as pd

from stepstore.analysis.results.outputs import TABLE_KINDS, overwrite_table
from stepstore.analysis.results.replacing import check_output
from stepstore.analysis.text.metrics import parse_references
from stepstore.arguments.checks import require_choice, require_positive
from stepstore.arguments.choices import TASKS
from stepstore.errors import StepstoreError, first_line
from stepstore.extraction.prompts.templates import fill_template, template_fields
from stepstore.selection.cells import as_text
from stepstore.store.folders.locations import Location
from stepstore.tables.reading import read_table
from stepstore.tables.spreadsheets import refuse_formulas
from stepstore.tables.table import Record
from stepstore.tables.text_files import read_text

SUMMARY_TEMPLATES = {
    "no-constraint": "Sentence:\n{source}\nThe sentence without the less important tokens would be:\n",
    "length": "Sentence:\n{source}\nThe sentence without the less important {drop} tokens would be:\n",
    "priming": (
        "Sentence that consists of {length} tokens:\n{source}\n"
        "The sentence that consists of {keep} tokens without the less important {drop} tokens would be:\n"
    ),
}
_TRANSLATION = (
    "Sentence that consists of {length} tokens:\n{source}\n"
    "The sentence translated into German that consists of {keep} tokens {change} tokens would be:\n"
)
_STORY = (
    "You are given the first four sentences of a short story. "
    "Please write a coherent fifth sentence that naturally concludes the story.\n"
    "Story:\n{source}\nNow, write the fifth sentence:\n"
)
_STYLES = ("tuned", "base")


def prompt_set(
    task: str,
    data: Location | None = None,
    *,
    limit: int | None = None,
    max_words: int = 9,
    out: Location | None = None,
) -> pd.DataFrame:
    """Build one of the prompt sets of the two papers.

    Args:
        task: `no-constraint`, `length`, `priming`, `word-count`, `translation` or `story`.
        data: The file with the task's source texts. `word-count` needs none, or takes a JSON file of templates. The
            page "Prompts and decoding" of the docs describes each format.
        limit: Use only this many of the first prompts.
        max_words: The largest number of words that `word-count` asks for.
        out: A `.jsonl`, `.parquet` or `.csv` file to write the prompts to. If it exists, it is replaced only if this
            task can make all its rows again.

    Returns:
        A table for `extract`, with the column `prompt` and the columns that the analyses need.

    Examples:
        >>> list(ss.prompt_set("word-count"))
        ['prompt', 'n', 'language', 'style', 'template', 'matched']
    """
    require_choice("task", task, TASKS)
    require_positive(limit=limit, max_words=max_words)
    prompts = _build(task, data, limit, max_words)

    def is_made_again(path: Path) -> bool:
        whole = prompts if limit is None else _build(task, data, None, max_words)
        try:
            old = read_table(path, [list(whole.columns)])
        except StepstoreError:
            return False
        return old.columns == list(whole) and _rows_as_text(old.frame()) <= _rows_as_text(whole)

    if out is not None:
        refuse_formulas(prompts, out)
        overwrite_table([prompts], check_output(out, TABLE_KINDS, may_replace=is_made_again))
    return prompts


def _build(task: str, data: Location | None, limit: int | None, max_words: int) -> pd.DataFrame:
    if task == "word-count":
        return pd.DataFrame(_word_count(data, max_words)).iloc[:limit]
    if data is None:
        raise StepstoreError(f"The task {task} needs a data file; give its path (see docs/extraction.md).")
    if task == "story":
        return pd.DataFrame(_stories(data, limit))
    if task == "translation":
        return pd.DataFrame(_translations(data, limit))
    return pd.DataFrame(_record(SUMMARY_TEMPLATES[task], *pair) for pair in _pairs(data, limit))


def _rows_as_text(table: pd.DataFrame) -> set[tuple[str, ...]]:
    return {tuple(map(as_text, row)) for row in table.astype(object).where(table.notna(), None).to_numpy()}


def _pairs(data: Location, limit: int | None) -> Iterator[tuple[str, list[str]]]:
    needs = [["text", "summaries"], ["source", "reference"], ["text", "summary"]]
    table = read_table(data, needs, limit=limit, remedy="give sentence pairs as 'text' and 'summaries'")
    names = next(option for option in needs if all(map(table.spelling, option)))
    for index, (source, gold) in enumerate(zip(*(table.filled_column(name) for name in names), strict=True)):
        if as_text(gold) == "[]":
            raise StepstoreError(
                f"{table.where(index)}, has an empty list in {names[1]!r}; fill it in or remove the row."
            )
        yield as_text(source), parse_references(as_text(gold))


def _record(template: str, source: str, references: list[str]) -> Record:
    """Fill a template for one source text. The first reference gives the number of tokens to keep."""
    length, keep = len(source.split()), len(references[0].split())
    change = f"with {keep - length} additional" if keep >= length else f"without {length - keep}"
    values = {"source": source, "length": length, "keep": keep, "drop": length - keep, "change": change}
    reference = references[0] if len(references) == 1 else as_text(references)
    return {"prompt": fill_template(template, values), "source": source, "reference": reference, "keep": keep}


def _translations(data: Location, limit: int | None) -> list[Record]:
    data = Path(data).expanduser()
    files = [Path(f"{str(data).removesuffix('.en').removesuffix('.de')}.{language}") for language in ("en", "de")]
    if data.is_file() and data not in files:
        return [_record(_TRANSLATION, *pair) for pair in _pairs(data, limit)]
    if absent := [file for file in files if not file.is_file()]:
        raise StepstoreError(f"No file at {absent[0]}; give aligned NAME.en and NAME.de files, or a table of pairs.")
    english, german = (read_text(file).rstrip().split("\n") for file in files)
    if len(english) != len(german):
        raise StepstoreError(f"{files[0]} has {len(english)} lines and {files[1]} has {len(german)}; align them.")
    pairs = [(en.strip(), de.strip()) for en, de in zip(english, german, strict=True) if en.strip() and de.strip()]
    return [_record(_TRANSLATION, en, [de]) for en, de in pairs[:limit]]


def _stories(data: Location, limit: int | None) -> Iterator[Record]:
    names = [f"InputSentence{number}" for number in range(1, 5)]
    table = read_table(data, [names], limit=limit, remedy="give a file in the form of ROCStories")
    for record, *sentences in zip(table.records, *(table.filled_column(name) for name in names), strict=True):
        source = " ".join(map(as_text, sentences))
        right = as_text(record.get(table.spelling("AnswerRightEnding") or "")).strip()
        ending = as_text(record.get(table.spelling(f"RandomFifthSentenceQuiz{right}") or ""))
        gold = {"reference": ending, "keep": len(ending.split())} if ending else {}
        listed = "\n".join(f"{number}) {as_text(sentence)}" for number, sentence in enumerate(sentences, 1))
        yield {"prompt": fill_template(_STORY, {"source": listed}), "source": source, **gold}


def _word_count(data: Location | None, max_words: int) -> Iterator[Record]:
    """Yield each style's own templates, and the other style's first template as the mismatched one."""
    for language, by_style in _word_count_templates(data).items():
        for style, other in zip(_STYLES, reversed(_STYLES), strict=True):
            templates = [*by_style[style], by_style[other][0]]
            for index, template in enumerate(templates):
                labels = {"language": language, "style": style, "template": string.ascii_lowercase[index]}
                for n in range(max_words + 1):
                    yield {
                        "prompt": fill_template(template, {"n": n}),
                        "n": n,
                        **labels,
                        "matched": index < len(templates) - 1,
                    }


def _word_count_templates(data: Location | None) -> dict[str, dict[str, list[str]]]:
    path = Path(__file__).with_name("word_count_templates.json") if data is None else Path(data).expanduser()
    try:
        languages = dict(json.loads(read_text(path)))
        listed = [by_style[style] for by_style in languages.values() for style in _STYLES]
        if not listed or not all(
            0 < len(each) < 26 and all(template_fields(t) == ["n"] for t in each) for each in listed
        ):
            raise ValueError("each list needs 1 to 25 templates, each with {n}")
    except (OSError, ValueError, KeyError, TypeError, RecursionError) as error:
        raise StepstoreError(
            f'{path} holds no templates ({first_line(error)}); write {{"en": {{"tuned": [...], "base": [...]}}}}.'
        ) from error
    return languages
