"""Taking the paths of this machine, which often hold the user's name, out of attributes that are meant for others."""

import re
from pathlib import PureWindowsPath
from typing import Any

from stepstore.store.format.attributes import Json

_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_PATH_OR_URL = re.compile(r"(~?/|[A-Za-z]:[/\\]|\\\\|\w+://).+", re.DOTALL)


def without_paths(attrs: Json) -> Json:
    """Return the attributes of a run or of weights with only the last part of each path or URL."""
    model = attrs["model"]
    local = [name for name in ("id", "adapter") if model.get(name) and not _HUB_ID.fullmatch(model[name])]
    public = attrs | {"model": model | {name: _last_part(model[name]) for name in local}}
    if "config" in model:  # A shortened entry would differ from the model's own, while an absent one is not compared.
        public["model"]["config"] = {key: value for key, value in model["config"].items() if _shortened(value) == value}
    if "edits" in attrs:
        public["edits"] = _shortened(attrs["edits"])
    return public | ({"local": local} if local else {})


def _last_part(place: str) -> str:
    if "://" in place:  # A secret may stand before the host, or in the query.
        place = re.sub(r"^\w+://([^/]*@)?|[?#].*", "", place)
    return PureWindowsPath(place).name  # This kind of path knows both kinds of slash.


def _shortened(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _shortened(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return list(map(_shortened, value))
    return _last_part(value) if isinstance(value, str) and _PATH_OR_URL.fullmatch(value) else value
