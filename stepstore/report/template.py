"""The page that a report and the explorer have in common, with its style and script inside it."""

import base64
import hashlib
from collections.abc import Sequence
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

import jinja2
from jinja2.utils import htmlsafe_json_dumps

from stepstore.report.sections import Section
from stepstore.report.shown import ShownRun
from stepstore.store.format.attributes import Json

_ASSETS = Path(__file__).with_name("assets")
# They are joined into one script, so later ones use the names of earlier ones.
_SCRIPTS = """
    elements address scrolling asking query embedded scales colourings charts tokens maps list generation step
    word_changes pair probes influence units figures runs main
"""


def as_json(value: Any) -> str:
    """Write JSON that is safe inside a script element. It is ASCII, so its length is also its size in bytes."""
    return str(htmlsafe_json_dumps(value, separators=(",", ":"), allow_nan=False))


@cache
def _templates() -> jinja2.Environment:
    loader = jinja2.FileSystemLoader(_ASSETS)
    return jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)


def render_sections(sections: Sequence[Section]) -> str:
    return _templates().get_template("sections.html").render(sections=sections)


def render_page(title: str, sections: Sequence[Section], *, is_study: bool, data: Json | None) -> bytes:
    """Return the page. Without `data`, it asks the server that it came from."""
    script = "\n".join(['"use strict";', *((_ASSETS / f"{name}.js").read_text("utf-8") for name in _SCRIPTS.split())])
    return (
        _templates()
        .get_template("page.html")
        .render(
            title=title,
            sections=sections,
            is_study=is_study,
            is_served=data is None,
            data=as_json(data),
            version=version("stepstore"),
            style=(_ASSETS / "page.css").read_text("utf-8"),
            script=script,
            script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        )
        .encode()
    )


def title_of(place: str, shown_runs: Sequence[ShownRun]) -> str:
    """Name the models, since a store is usually just called `store`."""
    models = list(dict.fromkeys(shown_run.reader.model_name for shown_run in shown_runs))
    named = ", ".join(models[:3])
    if len(models) > 3:
        named += f" and {len(models) - 3} more"
    return named if place in ("store", *models) and models else " · ".join(filter(None, [named, place]))
