"""Telling one function of a user's from another, without keeping its code.

A name does not identify a function, and neither do its values on a few inputs: two functions may differ only in a
feature that is rarely active. So a fingerprint has both those values and a hash of the function's contents.
"""

import dataclasses
import functools
import hashlib
import sys
import sysconfig
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from stepstore.store.format.attributes import Json

_LIBRARY_FOLDERS = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
_DEEPEST = 16
_ROUNDING = 1e-5  # Another processor or device may round the values differently by this share.


def same_function(a: Json | None, b: Json | None) -> bool:
    """Tell whether two fingerprints are of the same function. One that is missing equals no other."""
    if not a or not b or a["contents"] != b["contents"] or len(a["values"]) != len(b["values"]):
        return False
    return bool(np.allclose(a["values"], b["values"], rtol=_ROUNDING, atol=0))


def contents_digest(fn: object, call_once: Callable[[], object]) -> str:
    """Hash a function's code and the values that it uses.

    What changes during `call_once`, such as a counter, is the function's state and no part of what it is.
    """
    before = _variables(fn)
    call_once()
    steady = [digest for name, digest in _variables(fn).items() if before.get(name) == digest]
    return hashlib.sha256("".join(steady).encode()).hexdigest()


def _is_library_code(thing: Any) -> bool:
    """Tell whether a function or a class belongs to Python, to an installed package or to stepstore."""
    name = getattr(thing, "__module__", None) or "builtins"
    if name.partition(".")[0] in ("stepstore", *sys.builtin_module_names):
        return True
    return str(getattr(sys.modules.get(name), "__file__", "")).startswith(_LIBRARY_FOLDERS)


def _variables(fn: Any) -> dict[str, str]:
    return {name: _digest(part, {id(fn): fn}, 0) for name, part in [("", _plain_value(fn)), *_parts(fn)]}


def _digest(value: Any, seen: dict[int, Any], depth: int) -> str:
    hashed = hashlib.sha256(_plain_value(value))
    if id(value) not in seen and depth < _DEEPEST:
        for name, part in _parts(value):
            seen[id(value)] = value  # Holding the value keeps its id from being given to another.
            hashed.update((name + _digest(part, seen, depth + 1)).encode())
    return hashed.hexdigest()


def _plain_value(value: Any) -> bytes:
    """Return what a value holds itself, apart from its `_parts`. For a library's objects that is only their name."""
    if isinstance(value, bytes):
        return value
    if value is None or isinstance(value, str | int | float | complex | range | slice | np.generic):
        return repr(value).encode()
    if isinstance(value, np.ndarray) and value.dtype != object:
        return repr((value.shape, value.dtype)).encode() + hashlib.sha256(value.tobytes()).digest()
    if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor) and not value.is_meta:
        data = value.detach().cpu().to_dense().contiguous().view(-1).view(torch.uint8).numpy()
        return repr((value.shape, value.dtype)).encode() + hashlib.sha256(data.data).digest()
    if isinstance(value, types.CodeType):
        return value.co_code + repr(value.co_names).encode()
    if isinstance(value, types.FunctionType) and not _is_library_code(value):
        return b"function"
    name = getattr(value, "__name__", None)
    return (name if isinstance(name, str) else type(value).__name__).encode()


def _parts(value: Any) -> Iterable[tuple[str, Any]]:
    """Return the named values that are inside another."""
    if isinstance(value, Mapping):
        return [(f"{index}", pair) for index, pair in enumerate(value.items())]
    if isinstance(value, list | tuple):
        return [(f"{index}", item) for index, item in enumerate(value)]
    if isinstance(value, np.ndarray) and value.dtype == object:
        return [("items", value.tolist())]
    if hasattr(type(value), "to_numpy"):  # These are the tables and arrays of pandas and xarray.
        return [("values", value.to_numpy())]
    if isinstance(value, set | frozenset):
        return [("", item) for item in sorted(value, key=_plain_value)]
    if isinstance(value, types.CodeType):
        return [("constants", value.co_consts)]
    if isinstance(value, types.FunctionType):
        return _function_parts(value)
    if isinstance(value, types.MethodType):
        return [("method", value.__func__), *_parts(value.__self__)]
    if isinstance(value, functools.partial):
        return [("function", value.func), ("arguments", value.args), ("keywords", value.keywords)]
    return _object_parts(value)


def _function_parts(fn: types.FunctionType) -> Iterator[tuple[str, Any]]:
    yield "wrapped", getattr(fn, "__wrapped__", None)
    if _is_library_code(fn):
        return
    yield "code", fn.__code__
    yield "defaults", (fn.__defaults__, fn.__kwdefaults__)
    for index, cell in enumerate(fn.__closure__ or ()):
        with suppress(ValueError):  # A variable may have no value yet.
            yield f"captured {index}", cell.cell_contents
    for name in sorted(_names_used(fn.__code__) & fn.__globals__.keys()):
        yield f"global {name}", fn.__globals__[name]


def _names_used(code: types.CodeType) -> set[str]:
    inner = (_names_used(each) for each in code.co_consts if isinstance(each, types.CodeType))
    return set(code.co_names).union(*inner)


def _object_parts(value: Any) -> Iterator[tuple[str, Any]]:
    """Yield the attributes of a torch module, a record of settings or an object of the user's own class."""
    if isinstance(value, type | types.ModuleType):
        return
    torch, kind = sys.modules.get("torch"), type(value)
    is_module = torch is not None and isinstance(value, torch.nn.Module)
    is_record = dataclasses.is_dataclass(value) or kind.__name__.endswith("Namespace")
    if is_module or is_record or not _is_library_code(kind):
        for name, part in getattr(value, "__dict__", {}).items():
            if not (is_module and "_hooks" in name):  # Hooks are numbered anew in each process.
                yield f"attribute {name}", part
    for own in (each for each in kind.__mro__ if not _is_library_code(each)):
        for name, method in vars(own).items():
            if isinstance(method, types.FunctionType):
                yield f"method {name}", method
