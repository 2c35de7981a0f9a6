"""The kinds of probe, by the names that users give."""

from typing import Any

from stepstore.analysis.probes.base import ProbeKind, ProbeOptions, UnitScorer
from stepstore.analysis.probes.binned import BinnedScorer
from stepstore.analysis.probes.estimators import EstimatorProbe, LogisticProbe
from stepstore.analysis.probes.mlp import MlpProbe, MlpUnitScorer
from stepstore.analysis.probes.ridge import RidgeProbe
from stepstore.errors import require_choice

KINDS: dict[str, type[ProbeKind]] = {kind.name: kind for kind in (RidgeProbe, MlpProbe, LogisticProbe)}
UNIT_SCORERS: dict[str, type[UnitScorer]] = {scorer.name: scorer for scorer in (BinnedScorer, MlpUnitScorer)}


def kind_named(name: str, options: ProbeOptions) -> ProbeKind:
    require_choice("kind of probe", name, KINDS)
    return KINDS[name](options)


def as_kind(kind: Any, options: ProbeOptions) -> ProbeKind:
    """Return the kind for a name, or for a scikit-learn estimator. None gives the default kind."""
    if kind is None:
        return RidgeProbe(options)
    return kind_named(kind, options) if isinstance(kind, str) else EstimatorProbe(options, kind)
