"""Saying in plain words what the values of a site are, for the legends of the page."""

from collections.abc import Mapping

from stepstore.analysis.attribution.metric import METRIC_NAMES
from stepstore.analysis.probes.directions import Direction
from stepstore.analysis.probes.fitted_probe import Probe
from stepstore.store.format.attributes import Json
from stepstore.store.format.sites import EffectSite, FeatureSite, Site
from stepstore.store.reading.reader import RunReader

Saved = Direction | Probe
_VECTORS = {
    "attn_out": "what the attention layer adds to the residual stream",
    "resid_mid": "the residual stream after the attention layer",
    "mlp_out": "what the MLP adds to the residual stream",
    "resid_post": "the residual stream after the layer",
    "head_out": "the heads' outputs, before their projection",
    "embed": "the token's embedding",
    "mlp_hidden": "the MLP's hidden layer",
    "query": "the heads' queries",
    "key": "the heads' keys",
}


def describe_sites(run: RunReader, saved: Mapping[str, Saved]) -> list[Json]:
    """Describe each site that has a value at every step. `saved` has the directions and probes behind derived ones."""
    sites = [*run.sources.step_features, *run.sources.step_sites]
    return [_described(run, site, saved.get(site.name)) for site in sites]


def _described(run: RunReader, site: Site, saved: Saved | None) -> Json:
    layers = run.sources.pick_site_layers(site, None)
    is_feature = isinstance(site, FeatureSite)
    described = {
        "name": site.name,
        "layers": layers,
        "widths": [site.width(run.model, layer) for layer in layers],
        "isDerived": is_feature,
        "unit": "feature" if is_feature else site.unit_dim if isinstance(site, EffectSite) else "unit",
        "meaning": _of_saved(saved, run) if saved else _of_site(site, run),
    }
    if isinstance(saved, Probe) and saved.classes and len(saved.classes) > 2:
        described["classes"] = list(saved.classes)
    return described


def metric_in_words(run: RunReader) -> str:
    """Say what the effects in a run of `backward` are effects on."""
    gradient = run.settings.gradient or {}
    metric, token, minus, at = map(gradient.get, ("metric", "of_token", "minus", "at"))
    if metric in (METRIC_NAMES["sampler"], METRIC_NAMES["logprob"]) and (token, at) == ("chosen", "0:") and not minus:
        return "how likely the model is to write this whole text, in nats"
    tokens = "the text's own token" if token == "chosen" else token
    steps = "the last step" if at == "last" else f"the steps {at}"
    return f"the {metric} of {tokens}{f' and {minus}' if minus else ''} at {steps}"


def _of_site(site: Site, run: RunReader) -> str:
    if isinstance(site, EffectSite):
        return (
            f"How scaling it up at this step changes {metric_in_words(run)}. Above 0 that rises, and below 0 it falls."
        )
    if not isinstance(site, FeatureSite):
        return f"One number of {_VECTORS.get(site.name, site.name)}. Its sign has no meaning of its own."
    kept = f" It is 0 where it was not among the {site.top:,} features that were kept of a step." if site.top else ""
    return f"What the function {site.name} gives for {site.base.name}.{kept}"


def _of_saved(saved: Saved, run: RunReader) -> str:
    foreign = "" if saved.fingerprint in (None, run.model.fingerprint) else " It was found in another model."
    if isinstance(saved, Direction):
        return f"How far {saved.site} reaches along the direction. {_higher_means(saved.origin or {})}{foreign}"
    if not saved.classes:
        return f"What the probe predicts for {saved.target} from {saved.site}.{foreign}"
    if len(saved.classes) == 2:
        low, high = saved.classes
        return f"The probe's score for {saved.target}: above 0 it says {high}, and below 0 {low}.{foreign}"
    return f"The probe's score for this class of {saved.target}. It says the class with the highest score.{foreign}"


def _higher_means(origin: Json) -> str:
    if isinstance(origin.get("of"), list) and isinstance(origin.get("minus"), list):
        of, minus = (" and ".join(map(str, origin[side])) for side in ("of", "minus"))
        return f"Higher is more like the steps with {of}, and lower more like those with {minus}."
    if origin.get("target"):
        return f"Higher means a higher {origin['target']}."
    return "Above 0 is the way that the direction points, and below 0 is against it."
