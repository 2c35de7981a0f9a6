"""Scoring probes on the rows of another run than the one that they were fitted on."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from stepstore.analysis.probes.places import Place
from stepstore.analysis.probes.predictors import Predictor
from stepstore.analysis.probes.samples import known_targets
from stepstore.analysis.probes.scoring import Scorer, class_numbers
from stepstore.analysis.probes.splits import is_known, units_of_evidence
from stepstore.errors import StepstoreError
from stepstore.messages.notes import warn
from stepstore.reducing.loop import map_rows
from stepstore.reducing.pooling import Pooling
from stepstore.selection.rows import TiledRows
from stepstore.store.format.sites import Site
from stepstore.store.reading.derived_sites import DerivedSite
from stepstore.store.reading.deriving import derivation_in, require_derivation
from stepstore.store.reading.reader import RunReader
from stepstore.store.reading.sources import RowSource
from stepstore.store.reading.table import RunTable


@dataclass(frozen=True)
class Transfer:
    """The rows of a run that have a target, and that a probe has not learnt from."""

    rows: TiledRows
    scorer: Scorer

    @classmethod
    def to(
        cls,
        run: RunTable,
        pooling: Pooling,
        target: str,
        classes: Sequence[str] | None,
        trained_on: Sequence[str],
        seed: int = 0,
    ) -> "Transfer":
        """`trained_on` has the hashes of the prompts to leave out."""
        rows, truth = known_targets(run, pooling, target, classes=classes is not None)
        if not len(truth):
            raise StepstoreError(f"None of these steps of {run} has a value for {target!r}; give a run that has some.")
        if classes is None and len(np.unique(truth)) < 2:
            raise StepstoreError(f"The target {target!r} is constant in {run}; R² needs it to vary.")
        if (is_trained := run.at(is_known(run, trained_on), rows)).any():
            n_trained = len(np.unique(rows.prompt[is_trained]))
            overlap = f"The probe was trained on {n_trained:,} of these {len(run):,} prompts"
            rows, truth = rows[~is_trained], truth[~is_trained]
            if len(set(truth)) < (2 if classes is None else 1):
                raise StepstoreError(
                    f"{overlap}, which leaves too few for a fair score; give other prompts, or pass "
                    "`allow_trained=True`."
                )
            warn(f"{overlap}, so it is scored on the others of {run}.")
        if classes is not None and len(unknown := truth[class_numbers(truth, classes) >= len(classes)]):
            if len(unknown) == len(truth):
                raise StepstoreError(
                    f"The probe knows the classes {', '.join(map(repr, classes[:5]))}, and {run} has only others, such "
                    f"as {min(unknown)!r}; spell its labels in the same way."
                )
            warn(f"The probe knows no class {min(unknown)!r}, so it gets all such steps wrong.")
        return cls(rows, Scorer(truth, classes, units_of_evidence(run, rows), seed))

    def scores(self, probe: Predictor, source: RowSource) -> np.ndarray:
        """Return what `Scorer.scores` does."""
        return self.scorer.scores(map_rows(lambda _, values: probe(values), source, self.rows))


def like_sources(run: RunReader, places: Sequence[Place], like: RunReader) -> list[RowSource]:
    """Return in another run the sources of some places of `like`. Refuse any that has other units or features."""
    sources = []
    for site, own_places in itertools.groupby(places, key=lambda place: place[0]):
        layers = [layer for _, layer in own_places]
        theirs = _like_site(run, site, layers, like)
        for layer in layers:
            sources.append(of_width(run.sources.of_site(theirs, layer), site.width(like.model, layer), run))
    return sources


def _like_site(run: RunReader, site: Site, layers: Sequence[int], like: RunReader) -> Site:
    """Return a run's site of the same name, if it has these layers. A derived one that it lacks is derived again."""
    if isinstance(site, DerivedSite) and site.name not in run.sources.derived:
        return site.with_recorded(_like_site(run, site.recorded, layers, like))
    theirs = run.sources.pick_site(site.name)
    run.sources.pick_site_layers(theirs, layers)
    require_derivation(run, theirs, derivation_in(like, site))
    return theirs


def of_width(source: RowSource, width: int, run: RunReader) -> RowSource:
    if source.width != width:
        raise StepstoreError(f"The probe takes {width} units and {run} has {source.width}; fit anew.")
    return source
