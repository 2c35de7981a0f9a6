"""Opening the runs that a command names, under the options `--partial` and `--where`."""

from __future__ import annotations

from typing import Any

import stepstore as ss
from stepstore.cli.parsing import Options


def open_selected(path: str, options: Options) -> ss.Run:
    return ss.open_run(path, partial=options["partial"]).where(*options["where"])


def take_runs(paths: str | tuple[str, ...], options: Options) -> Any:
    """Open the runs, and remove `partial` and `where` from `options`. Return a list only if there are several runs."""
    selection = {name: options.pop(name) for name in ("partial", "where")}
    runs = [open_selected(path, selection) for path in ([paths] if isinstance(paths, str) else paths)]
    return runs if len(runs) > 1 else runs[0]


def open_donor(path: str | None, run_path: str, options: Options) -> ss.Run | None:
    """Open any run to patch from. `--where` must not change the pairs, as it would if the two runs' columns differ."""
    if path is None:
        return None
    run, donor = (ss.open_run(each, partial=options["partial"]) for each in (run_path, path))
    if options["where"] and run.prompts == donor.prompts:
        return donor.select(run.where(*options["where"]).prompts)
    return donor.where(*options["where"])


def open_unless_result(path: str, partial: bool) -> ss.Run | str:
    """Open a run, and leave the path of a saved result as it is."""
    from stepstore.analysis.results.saved_arrays import is_array_file

    return path if is_array_file(path) else ss.open_run(path, partial=partial)
