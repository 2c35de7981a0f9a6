"""The kinds of probe, by the names that users give."""

from typing import Any

from stepstore.analysis.probes.base import ProbeKind, ProbeOptions, UnitScorer
from stepstore.analysis.probes.binned import BinnedScorer
from stepstore.analysis.probes.estimators import EstimatorProbe, LogisticProbe
from stepstore.analysis.probes.mass_mean import MassMeanProbe
from stepstore.analysis.probes.mlp import MlpProbe, MlpUnitScorer
from stepstore.analysis.probes.ridge import RidgeProbe
from stepstore.arguments.checks import require_choice
from stepstore.messages.notes import warn

KINDS: dict[str, type[ProbeKind]] = {kind.name: kind for kind in (RidgeProbe, MlpProbe, LogisticProbe, MassMeanProbe)}
UNIT_SCORERS: dict[str, type[UnitScorer]] = {scorer.name: scorer for scorer in (BinnedScorer, MlpUnitScorer)}


def kind_named(name: str, options: ProbeOptions) -> ProbeKind:
    require_choice("kind of probe", name, KINDS)
    return KINDS[name](options)


def as_kind(kind: Any, options: ProbeOptions) -> ProbeKind:
    """Return the kind for a name, or for a scikit-learn estimator. None gives the default kind."""
    if kind is None:
        return RidgeProbe(options)
    return kind_named(kind, options) if isinstance(kind, str) else EstimatorProbe(options, kind)


def note_idle_options(kind: str, **is_given: bool) -> None:
    """Warn of options that were given, but belong to another kind of probe."""
    for option, owner in (("alpha", "ridge"), ("seeds", "mlp"), ("device", "mlp")):
        if is_given.get(option) and kind != owner:
            warn(f"`{option}=` has no effect, since it is for {owner} probes and this is {kind}.")
