"""The commands that generate again from a stored run."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import click

import stepstore as ss
from stepstore.arguments.choices import PICKS
from stepstore.cli import options as shared
from stepstore.cli.options import INTEGERS, NUMBERS, Options, take
from stepstore.cli.printing import say, say_lengths
from stepstore.errors import StepstoreError
from stepstore.extraction.options import TEXT_ONLY
from stepstore.store.format.sites import HEAD_OUT, resolve_layers, site_named

moved_model_options = shared.together(
    click.option("--model", metavar="ID_OR_DIR", help="The run's model, if it has moved."),
    click.option("--adapter", help="The run's adapter, if it has moved."),
    shared.device_options,
)
regeneration_options = shared.together(
    click.option(
        "--run", "name", required=True, help="The new run's name, or the start of each name if there are several."
    ),
    click.option("--store", help="The store to write to. By default the new run goes beside RUN."),
    moved_model_options,
    shared.template_options,
    shared.selection_options,
    shared.decoding_options,
    shared.recording_options,
    shared.compute_options,
)
prompts_option = shared.together(
    click.option("--prompts", metavar="FILE", help="A file of new prompts. By default those of RUN are used."),
    click.option("--generate", is_flag=True, help="Generate plainly, even if RUN is a replay or an exact search."),
    shared.keep_edits_option,
)
steps_option = shared.together(
    click.option(
        "--steps",
        default="generated",
        help="When edits apply: generated (from step 1), prompt, all, prompt-but-first, all-but-first, reasoning, "
        "answer, a range such as 0: or -5:, where negative steps lie in the prompt, or @COLUMN for the last token of "
        "that column's text in the prompt.",
    ),
    click.option(
        "--any-model", is_flag=True, help="Accept a direction or ranking from another model of the same shape."
    ),
)


def take_model(run: ss.Run, options: Options) -> ss.ModelSpec:
    """Return a run's model, with the changes that `moved_model_options` ask for."""
    spec, moved = ss.model_spec_of(run), options.pop("model")
    if moved is not None and moved != spec.id:
        spec = replace(spec, id=moved, revision=None)
    return replace(spec, **take(options, ss.ModelSpec))


def _take_regeneration(path: str, options: Options, *, generating: bool, exact: bool = False) -> tuple[ss.Run, Options]:
    """Open the run, and build the arguments that `sweep` and `control` have in common."""
    from stepstore.intervention.inheriting import decoding_like

    run = shared.open_selected(path, options)
    decoding = take(options, ss.Decoding)
    if decoding.keys() & {"top_k", "top_p"} and not ss.decoding_of(run).temperature:
        decoding.setdefault("temperature", 1.0)
    return run, {
        "model": take_model(run, options),
        "decoding": replace(decoding_like(run, generating=generating, exact=exact), **decoding),
        "recording": replace(TEXT_ONLY, **take(options, ss.Recording)),
        "compute": ss.Compute(**take(options, ss.Compute)),
        "template": shared.take_template(options),
        "store": options["store"],
    }


def _targets(options: Options) -> list[ss.Target]:
    site, layer, top = options["site"], options["layer"], options["top"]
    given = [f"--{name}" for name in ("units", "heads", "ranking", "cwa") if options[name] is not None]
    if len(given) > 1:
        raise StepstoreError(f"Both {given[0]} and {given[1]} are given; keep one.")
    if (top is None) != (options["ranking"] is None and options["cwa"] is None):
        raise StepstoreError("--top goes with --ranking or --cwa; give both or neither.")
    if top is None:
        if options["pick"] != "top":
            raise StepstoreError("--pick goes with --ranking or --cwa; give one of them, or leave it out.")
        site = site or (HEAD_OUT.name if options["heads"] else None)
        if site is None or (layer is None and site_named(site).has_layers):
            raise StepstoreError("The edit has no target; give --site and --layer, or --ranking and --top.")
        return [ss.Target(site, layer or 0, options["units"], options["heads"])]
    if options["cwa"]:
        if site is not None or layer is not None:
            raise StepstoreError("--cwa chooses the site and layer itself; leave out --site and --layer.")
        return ss.top_components(options["cwa"], top, pick=options["pick"])
    return ss.top_units(options["ranking"], top, pick=options["pick"], site=site, layer=layer)


def _direction(path: str) -> ss.Direction:
    """Load a saved direction, or take the direction of a saved probe."""
    try:
        return ss.Direction.load(path)
    except StepstoreError as error:
        try:
            probe = ss.Probe.load(path)
        except StepstoreError:
            raise error from None
    return probe.direction()


def _check_only_directions(options: Options) -> None:
    """Refuse a target option that contradicts a direction's own site and layer, since it would be ignored."""
    for direction in map(_direction, (*options["add"], *options["project"])):
        for name in ("site", "layer", "units", "heads", "ranking", "cwa", "top"):
            if options[name] not in (None, getattr(direction, name, None)):
                raise StepstoreError(
                    f"The direction acts on all of {direction.site} in layer {direction.layer}; leave out --{name}."
                )


def _allowed(conditions: dict[str, list[ss.Edit]], options: Options) -> dict[str, list[ss.Edit]]:
    """Apply `--any-model` to every edit."""
    return {name: [replace(e, any_model=options["any_model"]) for e in edits] for name, edits in conditions.items()}


def _conditions(name: str, run: ss.Run, options: Options) -> dict[str, list[ss.Edit]]:
    from stepstore.store.format.catalog import factor_name

    steps, factors = options["steps"], options["scale"]
    edits: list[ss.Edit] = [ss.Project(_direction(path), steps=steps) for path in options["project"]]
    if options["zero"]:
        edits.append(ss.Zero(_targets(options), steps=steps))
    if options["mean"]:
        edits.append(ss.Mean(_targets(options), steps=steps))
    if options["patch"]:
        edits.append(ss.Patch(_targets(options), shared.open_donor(options["patch"], run.path, options), steps=steps))
    if options["strength"] and not options["add"]:
        raise StepstoreError("--strength goes with --add; give a direction, or use --scale.")
    directions, strengths = [_direction(path) for path in options["add"]], options["strength"] or [1.0]
    if not (edits or factors or directions):
        raise StepstoreError("No edit is given; pass --scale, --zero, --mean, --patch, --add or --project.")
    if not (factors or options["zero"] or options["mean"] or options["patch"]):
        _check_only_directions(options)
    if len(factors or ()) > 1 and len(strengths) > 1:
        raise StepstoreError("Both --scale and --strength list several values; vary one at a time.")
    scaled, conditions = _targets(options) if factors else None, {}
    for factor in factors or [1.0]:
        for strength in strengths:
            varied = [value for value, listed in ((factor, factors), (strength, strengths)) if len(listed or ()) > 1]
            label = factor_name(name, varied[0]) if varied else name
            scaling = [ss.Scale(scaled, factor, steps=steps)] if scaled else []
            conditions[label] = [*edits, *scaling, *(ss.Add(each, strength, steps=steps) for each in directions)]
    return conditions


@click.command()
@click.argument("run")
@click.option("--site", help="The site to edit.")
@click.option("--layer", type=int, help="The layer to edit.")
@click.option("--units", type=INTEGERS, help="The units to edit. By default all are.")
@click.option("--heads", type=INTEGERS, help="The attention heads to edit, in place of units.")
@click.option("--ranking", metavar="FILE", help="Take the units to edit from a file that units --out wrote.")
@click.option("--cwa", metavar="FILE", help="Take the heads or sublayers to edit from a file that cwa or dla wrote.")
@click.option("--top", type=int, help="How many to take from --ranking or --cwa.")
@click.option(
    "--pick",
    type=shared.choice(PICKS),
    default="top",
    help="Which to take: the best, or as a control the worst or random ones.",
)
@click.option(
    "--scale", type=NUMBERS, help="Multiply the target by this. Several factors write one run each, such as NAME_x-2."
)
@click.option("--zero", is_flag=True, help="Set the target to 0.")
@click.option("--mean", is_flag=True, help="Replace the target by its mean over all steps of RUN.")
@click.option("--patch", metavar="RUN", help="Replace the target by that run's values at the same step.")
@click.option(
    "--add",
    multiple=True,
    metavar="FILE",
    help="Add a saved direction, or the direction of a saved probe. May be repeated.",
)
@click.option(
    "--strength", type=NUMBERS, help="The multiple of the direction to add. Several multiples write one run each."
)
@click.option(
    "--project",
    multiple=True,
    metavar="FILE",
    help="Remove the part that lies along a saved direction. May be repeated.",
)
@steps_option
@prompts_option
@regeneration_options
def intervene(run: str, name: str, prompts: str | None, generate: bool, **options: Any) -> None:
    """Generate again with edits, and compare the lengths.

    The model, prompts and decoding settings are those of RUN, unless you give others. No activations or logits are
    recorded unless you ask for them.
    """
    from stepstore.store.reading.run import reader_of

    opened, common = _take_regeneration(run, options, generating=generate or prompts is not None)
    if options["layer"] is not None:
        (options["layer"],) = resolve_layers(options["layer"], reader_of(opened).model.n_layers)
    conditions, keep_edits = _allowed(_conditions(name, opened, options), options), options["keep_edits"]
    written = ss.sweep(opened, conditions, prompts=prompts, generate=generate, keep_edits=keep_edits, **common)
    settings = reader_of(opened).settings
    is_comparable = not prompts and not (generate and (settings.replay or settings.exact))
    say_lengths(written, opened if is_comparable else None)


@click.command()
@click.argument("run")
@click.option("--ranking", required=True, metavar="FILE", help="The file that units --out wrote.")
@click.option(
    "--top",
    type=INTEGERS,
    default="1,10",
    help="How many of the best units to scale. Each number listed gets its own set of runs.",
)
@click.option("--scale", type=NUMBERS, default="-10,-5,-2,0,2,5,10", help="The factors to scale by.")
@click.option(
    "--controls/--no-controls", default=True, help="Also scale as many of the worst units, and of random ones."
)
@steps_option
@prompts_option
@regeneration_options
def sweep(
    run: str, name: str, ranking: str, scale: list[float], prompts: str | None, generate: bool, **options: Any
) -> None:
    """Scale the best units, and control units, by many factors."""
    opened, common = _take_regeneration(run, options, generating=generate or prompts is not None)
    conditions = ss.scaling_conditions(
        name, ranking, scale, **{key: options[key] for key in ("top", "controls", "steps")}
    )
    common |= {"prompts": prompts, "generate": generate, "keep_edits": options["keep_edits"]}
    written = ss.sweep(opened, _allowed(conditions, options), **common)
    baseline = written.pop(f"{name}_baseline")
    say_lengths(written, baseline)


@click.command()
@click.argument("run")
@click.argument("prompts")
@click.option(
    "--target", required=True, metavar="COLUMN", help="The column of PROMPTS that holds each target length in words."
)
@click.option(
    "--exact", is_flag=True, help="Search for a whole sentence that ends at the target, in place of steering."
)
@click.option(
    "--judge", metavar="ID_OR_DIR", help="A model such as gpt2, to say afterwards how many texts are complete."
)
@click.option("--save", metavar="FILE", help="Save the controller as JSON.")
@click.option("--controller", metavar="FILE", help="Use a saved controller, without calibrating.")
@shared.keep_edits_option
@regeneration_options
def control(run: str, prompts: str, target: str, exact: bool, judge: str | None, **options: Any) -> None:
    """Bring the text for each of PROMPTS to its target length.

    Steering is learnt from RUN, unless you give a saved --controller. It only shortens, and often breaks the last
    sentence. --exact also lengthens, and searches for a whole sentence.
    """
    from stepstore.selection.columns import COLUMN_PREFIX

    opened, common = _take_regeneration(run, options, generating=True, exact=exact)
    judging = None if judge is None else ss.load_model(judge)  # A wrong judge fails now, and not after the work.
    saved = options["controller"] and ss.Controller.load(options["controller"])
    written = ss.control(
        opened,
        prompts,
        target=target,
        name=options["name"],
        exact=exact,
        controller=saved,
        save=options["save"],
        keep_edits=options["keep_edits"],
        **common,
    )
    n_kept = len(opened.attrs["edits"]) if options["keep_edits"] else 0
    edit: Options = next(iter(written.attrs["edits"][n_kept:]), {})
    if exact:
        opening = f", with an opening direction at layer {edit['layer']}" if edit else ""
        say(f"{(~written.table()['missed']).sum():,} of {len(written):,} texts end at their target{opening}.")
    else:
        gains = f"push {edit['push']:.2f}, lead {edit['lead']:.1f}, hold {edit['hold']:.2f}"
        say(f"Steered at layer {edit['layer']}: {gains}.")
    asked = COLUMN_PREFIX + target.removeprefix(COLUMN_PREFIX)  # It is the user's column, even if it is named words.
    means = ss.evaluate(written, target=asked, allow_cut_off=True, judge=judging)["mean"].to_series()
    complete = f"{means['complete']:.0%} are complete" if judge else "evaluate --judge gpt2 says how many are complete"
    say(
        f"{written.path}: length error {means['mae']:.2f} words; {means['finished']:.0%} end in a stop, and {complete}."
    )


COMMANDS = [intervene, sweep, control]
