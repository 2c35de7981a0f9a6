"""Writing one run as a Parquet table with a row for each step, which needs nothing but pandas to be read."""

import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from stepstore.errors import StepstoreError
from stepstore.messages.progress import Advance
from stepstore.selection.rows import Rows
from stepstore.store.copying.data_card import parquet_card
from stepstore.store.copying.draft_store import require_unused
from stepstore.store.copying.subset import Subset
from stepstore.store.folders.drafts import draft_path
from stepstore.store.folders.local import LocalFolder
from stepstore.store.format.array_records import TURN
from stepstore.store.format.layout import is_small, is_tiled
from stepstore.store.format.sites import STORED_SITES
from stepstore.store.reading.reader import RunReader
from stepstore.store.reading.sources import RowSource, fetched_together
from stepstore.store.reading.token_table import token_table, unused_name

PARQUET_SUFFIX = ".parquet"
_GROUP_BYTES = 64 << 20
"""About how large a row group is in memory. The Hub's viewer reads whole groups, and refuses those past 300 MB."""
_ROW_BYTES = 200


def write_parquet(path: Path, subsets: Sequence[Subset], advance: Advance) -> None:
    """Write the file, and its data card beside it."""
    if len(subsets) > 1:
        names = ", ".join(subset.run.full_name for subset in subsets)
        raise StepstoreError(f"A Parquet file holds one run, and these are {names:.300}; choose one, or their concat.")
    (subset,) = subsets
    run = subset.run
    if not run.table.n_steps.any():
        raise StepstoreError(f"{run} has no steps, so the table would be empty; export it in another form.")
    # The card goes into the schema, so the rows are counted first. Keeping them all would take too much memory.
    n_rows = sum(len(_rows(subset, run.narrowed(table.prompts))) for table in run.table.in_pieces())
    card, sources = parquet_card(subset, path.name, n_rows), _sources(subset)
    groups = _row_groups(subset, sum(each.width for each in sources.values()), advance)
    tables = (_table(piece, rows, sources, bool(subset.settings.pool)) for piece, rows in groups)
    first = next(tables)
    schema = first.schema.with_metadata({"data_card": card})
    # A dictionary of values costs much time and saves nothing for activations, which hardly ever repeat.
    repeating = [name for name in schema.names if name not in sources]
    with draft_path(path) as draft:
        with pq.ParquetWriter(
            draft,
            schema,
            compression="zstd",
            use_dictionary=repeating,
            write_statistics=["prompt", "step"],
            write_page_index=True,
            write_page_checksum=True,
        ) as writer:
            writer.write_table(first)
            del first
            for table in tables:
                writer.write_table(table)
        require_unused(LocalFolder(path))  # Something may have appeared there in the meantime.
    _write_card(path, card)


def _sources(subset: Subset) -> dict[str, RowSource]:
    """Return the source of each column of lists, by the column's name."""
    run, sources, specs = subset.run, {}, subset.layout.generated_specs()
    if subset.settings.pool and any(map(is_tiled, specs)):
        raise StepstoreError(
            f"{run} has both pooled sites and values at each step, which one table cannot hold; choose with `sites=`."
        )
    for spec in itertools.filterfalse(is_small, specs):
        site, layers = STORED_SITES.get(spec.name), subset.layout.layers_of(spec.name)
        if layers is None:
            sources[spec.name] = run.sources.of_array(spec.name)
        for layer in layers or ():
            width = site.width(run.model, layer) if site else None
            sources[f"{spec.name}_{layer}"] = run.sources.arrays.source(spec.name, layer, width)
    return sources


def _rows(subset: Subset, run: RunReader) -> Rows:
    """Return the table's rows for some of the prompts. A pooled row goes by the last of its steps."""
    if not subset.settings.pool:
        return run.recorded_steps().rows()
    pooled = run.select(subset.settings.pooled_steps)
    if not subset.settings.pool_by:
        return pooled.last().rows()
    rows = pooled.rows()
    return rows[np.diff(_as_pools(run, rows).keys(), append=-2) != 0]


def _as_pools(run: RunReader, rows: Rows) -> Rows:
    return Rows(rows.prompt, run.table.structure_at(TURN, rows)) if run.settings.pool_by else rows


def _row_groups(subset: Subset, n_values: int, advance: Advance) -> Iterator[tuple[RunReader, Rows]]:
    """Yield the rows of whole tiles, so that no chunk is read twice, with a reader of only their prompts."""
    run = subset.run
    for table in run.table.in_pieces(run.sources.tiling.tile.prompts):
        rows = run.sources.tiling.ordered(_rows(subset, run.narrowed(table.prompts)))
        texts = (table.read("prompt_text"), table.read("completion"), *table.read_own_columns().values())
        text_bytes = sum(max(len(str(cell)) for cell in column) for column in texts)
        for batch in rows.batches(max(1, _GROUP_BYTES // (4 * n_values + text_bytes + _ROW_BYTES))):
            own = Rows.of_keys(np.sort(rows[batch].keys()))
            yield run.narrowed(np.unique(own.prompt)), own
        advance(len(table))


def _table(run: RunReader, rows: Rows, sources: dict[str, RowSource], are_pooled: bool) -> pa.Table:
    steps, table = token_table(run, rows), run.table
    columns = {name: _column(steps[name]) for name in steps.columns}
    for name, column in table.shown_columns.items():
        of_prompts = _column(pd.Series(column.read(table.read)))
        columns[unused_name(name, columns)] = of_prompts.take(np.searchsorted(table.prompts, rows.prompt))
    columns = {unused_name(name, [*sources, *(set(columns) - {name})]): each for name, each in columns.items()}
    rows = _as_pools(run, rows) if are_pooled else rows
    with fetched_together(sources.values(), rows):
        for name, source in sources.items():
            columns[name] = pa.FixedSizeListArray.from_arrays(source.read(rows).ravel(), source.width)
    return pa.table(columns)


def _column(values: pd.Series) -> pa.Array:
    """Convert a column to a type that does not depend on its values, so that all row groups have the same."""
    cells = values.to_numpy()
    return pa.array(cells, pa.string() if cells.dtype == object else None, from_pandas=True)


def _write_card(path: Path, card: str) -> None:
    """The Hub looks for README.md. One that exists already is the user's, so the card then gets another name."""
    numbered = (f"{path.stem}.README.{number}.md" for number in itertools.count(2))
    for name in itertools.chain(["README.md", f"{path.stem}.README.md"], numbered):
        if not (place := path.with_name(name)).exists():
            with draft_path(place) as draft:
                draft.write_text(card, "utf-8")
            return
