"""Scoring probes on the rows of another run than the one that they were fitted on."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from stepstore.analysis.common.pooling import Pooling
from stepstore.analysis.probes.predictors import Predictor
from stepstore.analysis.probes.samples import known_targets
from stepstore.analysis.probes.scoring import Scorer, class_numbers
from stepstore.analysis.probes.splits import units_of_evidence
from stepstore.errors import StepstoreError
from stepstore.messages import warn
from stepstore.sites import Site
from stepstore.store.reading.derived_sites import DerivedSite
from stepstore.store.reading.reader import RunReader
from stepstore.store.reading.rows import Rows
from stepstore.store.reading.sources import RowSource, read_in_batches


@dataclass(frozen=True)
class Transfer:
    """All rows of a run that have a target."""

    rows: Rows
    scorer: Scorer

    @classmethod
    def to(
        cls, run: RunReader, pooling: Pooling, target: str, classes: Sequence[str] | None, seed: int = 0
    ) -> "Transfer":
        rows, truth = known_targets(run, pooling.rows(), target, classes=classes is not None)
        if classes is None and len(np.unique(truth)) < 2:
            raise StepstoreError(f"The target {target!r} is constant in {run}; R² needs it to vary.")
        if not len(truth):
            raise StepstoreError(f"None of these steps of {run} has a label; give a run that has some.")
        if classes is not None and len(unknown := truth[class_numbers(truth, classes) >= len(classes)]):
            warn(f"The probe knows no class {min(unknown)!r}, so it gets all such steps wrong.")
        return cls(rows, Scorer(truth, classes, units_of_evidence(run, rows), seed))

    def scores(self, probe: Predictor, source: RowSource) -> np.ndarray:
        """Return what `Scorer.scores` does."""
        return self.scorer.scores(np.concatenate([probe(values) for _, values in read_in_batches(source, self.rows)]))


def like_source(run: RunReader, site: Site, layer: int, width: int) -> RowSource:
    """Return a site of another run, and refuse it if it has another width. A derived site is derived again."""
    if isinstance(site, DerivedSite) and site.name not in run.derived:
        run.pick_place(site.recorded.name, layer)
        source = run.source(site, layer)
    else:
        theirs, layer = run.pick_place(site.name, layer)
        if isinstance(site, DerivedSite) and isinstance(theirs, DerivedSite) and site.function.fn != theirs.function.fn:
            warn(f"{run} derives {site.name!r} with another function, so its features may not be those of the probes.")
        source = run.source(theirs, layer)
    return of_width(source, width, run)


def of_width(source: RowSource, width: int, run: RunReader) -> RowSource:
    if source.width != width:
        raise StepstoreError(f"The probe takes {width} units and {run} has {source.width}; fit anew.")
    return source
