"""Describing the runs to the page: what each is, and what can be shown of it."""

from collections.abc import Mapping, Sequence

from stepstore.analysis.differences.divergence import stores_logits
from stepstore.report.columns import step_columns
from stepstore.report.sections import shortened
from stepstore.report.shown import ShownRun
from stepstore.report.site_meanings import Saved, describe_sites
from stepstore.store.format.attributes import Json
from stepstore.store.format.private_paths import without_paths
from stepstore.store.format.sites import KEY, QUERY
from stepstore.store.reading.reader import RunReader
from stepstore.text.formatting import format_edit, ranges


def overview(
    shown_runs: Sequence[ShownRun],
    sweeps: Sequence[Sequence[ShownRun]],
    notes: Sequence[str],
    saved: Mapping[str, Saved] | None = None,
) -> Json:
    baselines = {shown_run: first.reader.full_name for first, *others in sweeps for shown_run in others}
    parents, runs = parents_of(shown_runs), []
    for shown_run in shown_runs:
        run, parent = shown_run.reader, parents.get(shown_run)
        entry = {
            "name": run.full_name,
            "total": len(run.table),
            "steps": int(run.table.n_steps.sum()),
            "depth": run.model.n_layers,
            "layers": run.sources.layers,
            "columns": list(run.table.shown_columns),
            "stepColumns": list(step_columns(run)),
            "stepLabels": list(run.table.step_labels),
            "sites": describe_sites(run, saved or {}),
            "maps": {kind: each.described(run) for kind, each in shown_run.maps.items()},
            "outcomes": shown_run.outcomes(parent),
            "hasLens": shown_run.has_lens,
            "canBeProbed": shown_run.can_be_probed,
            "hasAttention": {QUERY, KEY} <= set(run.sources.step_sites),
            "hasPrompts": bool(run.sources.arrays.prefill_specs),
            "lacksWeights": run.lacks_weights,
            "baseline": baselines.get(shown_run),
            "parent": parent.reader.full_name if parent else None,
            "facts": _facts(run, parent),
        }
        runs.append(entry)
    return {"runs": runs, "notes": list(notes)}


def parents_of(shown_runs: Sequence[ShownRun]) -> dict[ShownRun, ShownRun]:
    """Find for each run the one among them that it was made from, whatever that is called today."""
    parents = {}
    for shown_run in shown_runs:
        made = shown_run.reader.attributes.provenance
        alike = [each for each in shown_runs if each.reader.groups[0].identity == made.parent_identity]
        named = [each for each in alike if each.reader.full_name == made.parent]
        if made.parent_identity and (others := [each for each in named or alike if each is not shown_run]):
            parents[shown_run] = others[0]
    return parents


def _facts(run: RunReader, parent: ShownRun | None) -> dict[str, str]:
    """Describe a run for the list of runs. What does not apply to it is left out."""
    public, made, gradient = without_paths(run.attrs), run.attributes.provenance, run.settings.gradient or {}
    model = ", ".join(filter(None, map(public["model"].get, ("id", "dtype", "quantize", "adapter"))))
    facts = {
        "note": made.note,
        "made from": parent.reader.full_name if parent else made.parent,
        "created": made.created and f"{made.created[:16].replace('T', ' ')} UTC",
        "model": f"{model}; fingerprint {run.model.fingerprint[:12]}",
        "edits": "\n".join(map(format_edit, public["edits"])),
        "effects on": format_edit({name: value or None for name, value in gradient.items()}),
        "settings": run.settings.describe(),
        "recorded": _recorded(run),
        "labels": ", ".join(run.table.labels),
    }
    return {name: shortened(text, 1200) for name, text in facts.items() if text}


def _recorded(run: RunReader) -> str:
    sources, settings = run.sources, run.settings
    parts = ["no activations"]
    if sources.sites:
        parts = [f"{', '.join(site.name for site in sources.sites)} of layers {ranges(sources.layers)}"]
    parts += [f"{name} is pooled ({how})" for name, how in settings.pool.items()]
    parts += settings.derive
    if settings.dla:
        parts.append("DLA by head")
    is_derived = sources.has("logits") and not stores_logits(run)
    return "; ".join([*parts, f"logits: {settings.logits}{', derived' if is_derived else ''}"])
