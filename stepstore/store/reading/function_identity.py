"""Telling one function of a user's from another, without keeping its code.

A name does not identify a function, and neither do its values on a few inputs: two functions may differ only in a
feature that is rarely active. So a fingerprint has both those values and a hash of the function's contents.
"""

import dataclasses
import dis
import functools
import hashlib
import site
import sys
import sysconfig
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from stepstore.store.format.attributes import Json

_LIBRARY_FOLDERS = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())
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
    before = _Snapshot.of(fn, {})
    call_once()
    return before.steady_digest(_Snapshot.of(fn, {})).hex()


@dataclasses.dataclass(frozen=True)
class _Snapshot:
    """What a value holds at one time, and the same for each value inside it."""

    own: bytes
    parts: dict[str, "_Snapshot"]

    @classmethod
    def of(cls, value: Any, seen: dict[int, Any], depth: int = 0) -> "_Snapshot":
        parts = dict(_parts(value)) if id(value) not in seen and depth < _DEEPEST else {}
        if parts:
            seen[id(value)] = value  # Holding the value keeps its id from being given to another.
        return cls(_plain_value(value), {name: cls.of(part, seen, depth + 1) for name, part in parts.items()})

    def steady_digest(self, later: "_Snapshot") -> bytes:
        """Hash what is still the same in a later snapshot. A list that has grown is left out whole."""
        if self.own != later.own or self.parts.keys() != later.parts.keys():
            return b""
        inner = (name.encode() + part.steady_digest(later.parts[name]) for name, part in self.parts.items())
        return hashlib.sha256(self.own + b"".join(inner)).digest()


def is_library_code(thing: Any) -> bool:
    """Tell whether a function, class or module belongs to Python, to an installed package or to stepstore."""
    name = thing.__name__ if isinstance(thing, types.ModuleType) else str(getattr(thing, "__module__", ""))
    if isinstance(thing, types.FunctionType):  # A wrapper takes on the `__module__` of the function inside it.
        name = str(thing.__globals__.get("__name__"))
    if name == "__main__":
        return False
    if name.partition(".")[0] in ("stepstore", *sys.builtin_module_names):
        return True
    return str(getattr(sys.modules.get(name), "__file__", "")).startswith(_LIBRARY_FOLDERS)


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
    if isinstance(value, types.FunctionType) and not is_library_code(value):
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
        return [("items", sorted(contents_digest(item, lambda: None) for item in value))]
    if isinstance(value, types.CodeType):
        return [("constants", value.co_consts)]
    if isinstance(value, types.FunctionType):
        return _function_parts(value)
    if isinstance(value, types.MethodType):
        return [("method", value.__func__), *_parts(value.__self__)]
    if isinstance(value, functools.partial):
        return [("function", value.func), ("arguments", value.args), ("keywords", value.keywords)]
    if isinstance(value, type):
        return _class_parts(value)
    return () if isinstance(value, types.ModuleType) else _object_parts(value)


def _function_parts(fn: types.FunctionType) -> Iterator[tuple[str, Any]]:
    is_foreign = is_library_code(fn)
    if hasattr(fn, "__wrapped__"):
        yield "wrapped", fn.__wrapped__
        if is_foreign:  # A compiler or a cache captures much that differs between processes.
            return
    for index, cell in enumerate(fn.__closure__ or ()):
        with suppress(ValueError):  # A variable may have no value yet.
            yield f"captured {index}", cell.cell_contents
    if is_foreign:
        return
    yield "code", fn.__code__
    yield "defaults", (fn.__defaults__, fn.__kwdefaults__)
    for name in sorted(_globals_read(fn.__code__) & fn.__globals__.keys()):
        yield f"global {name}", (value := fn.__globals__[name])
        if isinstance(value, types.ModuleType) and not is_library_code(value):
            yield from ((f"{name}.{each}", vars(value)[each]) for each in fn.__code__.co_names if each in vars(value))


def _globals_read(code: types.CodeType) -> set[str]:
    own = {each.argval for each in dis.get_instructions(code) if each.opname == "LOAD_GLOBAL"}
    return own.union(*(_globals_read(each) for each in code.co_consts if isinstance(each, types.CodeType)))


def _class_parts(kind: type) -> Iterator[tuple[str, Any]]:
    """Yield the methods and constants that the user wrote for a class."""
    for index, own in enumerate(each for each in kind.__mro__ if not is_library_code(each)):
        for name, member in vars(own).items():
            # A property and a static method each hold a function.
            member = member.fget if isinstance(member, property) else getattr(member, "__func__", member)
            if isinstance(member, types.FunctionType) or not name.startswith("__"):
                yield f"member {index} {name}", member


def _object_parts(value: Any) -> Iterator[tuple[str, Any]]:
    """Yield the attributes of a torch module, a record of settings or an object of the user's own class."""
    torch, kind = sys.modules.get("torch"), type(value)
    is_module = torch is not None and isinstance(value, torch.nn.Module)
    is_record = dataclasses.is_dataclass(value) or kind.__name__.endswith("Namespace")
    if is_module or is_record or not is_library_code(kind):
        for name, part in getattr(value, "__dict__", {}).items():
            are_hooks = is_module and "_hooks" in name and isinstance(part, Mapping)  # Each process numbers them anew.
            yield f"attribute {name}", list(part.values()) if are_hooks else part
    yield from _class_parts(kind)
