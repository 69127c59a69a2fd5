"""The Python state that a trace depends on: its function's globals, closure cells and dotted attributes."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from operator import attrgetter, itemgetter
from types import BuiltinMethodType, FunctionType, MemberDescriptorType, MethodType
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from shunter._pipeline.captures import digest_of
from shunter._pipeline.names_read import names_read

_MISSING: Any = object()
_MOST_ATTRIBUTES = 24  # in one place; a proxy may have them without end
_BY_VALUE = (int, float, complex, str, bytes, range, np.generic, np.dtype, type(None))


# A function, its positional arguments and its keywords.
Call: TypeAlias = tuple[Callable[..., Any], tuple[Any, ...], Mapping[str, Any]]


@dataclass(frozen=True, slots=True)
class _Place:
    """Where to find a value again. It starts from the call, so that it keeps neither arguments nor `self` alive."""

    key: Hashable  # of the root
    root: Callable[[Call], Any]
    text: str
    attributes: tuple[str, ...] = ()

    def dot(self, attribute: str) -> _Place:
        text = self.text if attribute.startswith("__") else f"{self.text}.{attribute}"
        return replace(self, text=text, attributes=(*self.attributes, attribute))

    def reader(self) -> Callable[[Call], Any]:
        root = self.root
        get = attrgetter(".".join(self.attributes)) if self.attributes else None

        def read(call: Call) -> Any:
            try:
                return get(root(call)) if get else root(call)
            except Exception:  # the function may never reach it; if it does, it raises the same
                return _MISSING

        return read


class PythonState:
    """What a function is about to read. Numbers and text count by value, and everything else by identity."""

    def __init__(self, call: Call) -> None:
        finder = _Finder(call)
        self._watched = list(finder.watched.values())
        arrays = ((text, x) for _, x, text in self._watched if isinstance(x, np.ndarray))
        self._arrays = [(text, x, digest_of(x)) for text, x in arrays]
        self._changed_by_the_function: tuple[str, object] | None = None

    def change(self, call: Call) -> tuple[str, object] | None:
        """The name and the old value of something that is not as it was."""
        for read, seen, text in self._watched:
            value = read(call)
            if value is not seen and not _is_same(value, seen):
                return text, seen
        return self._changed_by_the_function

    def end_trace(self, call: Call) -> None:
        """A function that changes what it reads has to run at every call, to change it again."""
        written = ((text, None) for text, array, digest in self._arrays if digest_of(array) != digest)
        self._changed_by_the_function = self.change(call) or next(written, None)
        self._arrays = []


def _is_same(a: Any, b: Any) -> bool:
    if a is b:
        return True
    if type(a) is not type(b):
        return False
    if isinstance(a, float | complex | np.inexact):
        return repr(a) == repr(b)  # -0.0 equals 0.0, and NaN equals nothing
    if isinstance(a, tuple):
        return len(a) == len(b) and all(map(_is_same, a, b))
    return isinstance(a, (*_BY_VALUE, BuiltinMethodType)) and bool(a == b)


def _is_tensor(x: Any) -> bool:
    # Asked of the type, since an object's own __getattr__ may answer or raise anything.
    return hasattr(type(x), "__dlpack__") or hasattr(type(x), "__cuda_array_interface__")


def _holds(value: Any, attribute: str) -> bool:
    """Whether it stores this attribute or has such a method. No library's property is run on a mere guess."""
    found = inspect.getattr_static(value, attribute, _MISSING)
    if found is _MISSING or isinstance(value, list | dict | set):
        return False
    return callable(found) or isinstance(found, MemberDescriptorType) or not hasattr(type(found), "__get__")


class _Finder:
    """Looks through the function, and through the helpers in its own package that it names."""

    def __init__(self, call: Call) -> None:
        self.watched: dict[Hashable, tuple[Callable[[Call], Any], Any, str]] = {}
        self._call = call
        self._packages: set[str] = set()
        self._followed: set[Hashable] = set()
        self._objects: dict[int, tuple[_Place, Any]] = {}  # at the ends of names, and so passed around
        self._loose_attributes: dict[tuple[str, ...], None] = {}  # of objects that the code alone does not tell
        self._function, args, keywords = call
        positional = [_argument(at) for at in range(len(args))]
        named = {name: _argument(name) for name in keywords}
        self._follow(_Place("function", itemgetter(0), "self"), positional, named, is_own=True)
        self._walk_loose_attributes()

    def _follow(self, place: _Place, args: list[_Place], named: dict[str, _Place], is_own: bool = False) -> None:
        """Watches what a call of the value in this place would read."""
        if len(place.attributes) > _MOST_ATTRIBUTES:
            return
        value = place.reader()(self._call)
        if isinstance(value, MethodType):
            self._follow(place.dot("__func__"), [place.dot("__self__"), *args], named, is_own)
        elif isinstance(value, partial):
            given = {name: _fixed(x, name) for name, x in value.keywords.items()}
            self._follow(place.dot("func"), [*(_fixed(x, "") for x in value.args), *args], given | named, is_own)
        elif isinstance(value, FunctionType):
            self._read_code(value, args, named, is_own)
        elif callable(value) and isinstance(method := type(value).__call__, FunctionType):
            self._read_code(method, [place, *args], named, is_own)
        # Decorators leave this, and so does `compile`.
        if callable(value) and "__wrapped__" in getattr(value, "__dict__", ()) and not isinstance(value, MethodType):
            self._follow(place.dot("__wrapped__"), args, named, is_own)

    def _read_code(self, function: FunctionType, args: list[_Place], named: dict[str, _Place], is_own: bool) -> None:
        package = str(function.__globals__.get("__name__")).partition(".")[0]
        identity = function, *(id(place.reader()(self._call)) for place in args[:1])
        if package == "shunter" or not (is_own or package in self._packages) or identity in self._followed:
            return
        self._followed.add(identity)
        self._packages.add(package)
        local = _variables_of(function, args, named)
        for variable, is_global, attributes in names_read(function.__code__):
            if variable is None or not (is_global or variable in local):
                self._loose_attributes[attributes] = None
            elif not is_global:
                self._walk(replace(local[variable], text=variable), attributes)
            elif variable in function.__globals__:
                self._walk(_global(function.__globals__, variable), attributes)
        if "__class__" in local and args:  # it calls super()
            for base in local["__class__"].reader()(self._call).__mro__[1:]:
                for name in function.__code__.co_names:
                    if callable(method := vars(base).get(name)):
                        self._follow(_fixed(method, name), args[:1], {})

    def _walk_loose_attributes(self) -> None:
        """After `c = self.config` or `helper(config)`, `c.scale` may be that of any object that has one."""
        tried: set[Hashable] = set()
        while pairs := [pair for pair in product(self._objects, self._loose_attributes) if pair not in tried]:
            tried.update(pairs)
            for identity, attributes in pairs:
                place, value = self._objects[identity]
                if attributes and _holds(value, attributes[0]) and len(place.attributes) < _MOST_ATTRIBUTES:
                    self._walk(place, attributes)

    def _walk(self, place: _Place, attributes: tuple[str, ...]) -> None:
        """Watches the end of a dotted name, or the first tensor or number on the way: `w` for `w.T`."""
        value = place.reader()(self._call)
        # Arguments, and what tuples among them hold, have chosen the trace already.
        is_argument = isinstance(place.key, _Argument) and not place.attributes
        for attribute in attributes:
            if value is _MISSING or isinstance(value, _BY_VALUE) or _is_tensor(value):
                break
            if is_argument and isinstance(value, list | dict):
                break
            owner, owner_place, place = value, place, place.dot(attribute)
            is_argument = is_argument and isinstance(owner, tuple)
            value = place.reader()(self._call)
            getter = getattr(inspect.getattr_static(type(owner), attribute, None), "fget", None)
            if isinstance(getter, FunctionType) and self._is_made_afresh(place, value):
                # A property such as `return self.w.T` is the same as long as `self.w` is.
                self._read_code(getter, [owner_place], {}, is_own=True)
                return
        if not is_argument:
            self._watch(place, value)
        if not isinstance(value, (*_BY_VALUE, FunctionType, MethodType)) and not _is_tensor(value):
            self._objects.setdefault(id(value), (place, value))
        self._follow(place, [], {})

    def _is_made_afresh(self, place: _Place, value: Any) -> bool:
        return not isinstance(value, _BY_VALUE) and not _is_same(value, place.reader()(self._call))

    def _watch(self, place: _Place, value: Any) -> None:
        if isinstance(value, MethodType):
            self._watch(place.dot("__func__"), value.__func__)
            self._watch(place.dot("__self__"), value.__self__)
        elif callable(value) and place.attributes and self._is_made_afresh(place, value):
            # Another kind of method, such as a compiled one. It is the same as long as its owner is.
            owner = replace(place, attributes=place.attributes[:-1])
            self._watch(owner, owner.reader()(self._call))
        elif not (isinstance(self._function, MethodType) and value is self._function.__self__):
            self.watched[place.key, place.attributes] = place.reader(), value, place.text


class _Argument(NamedTuple):
    at: int | str


def _argument(at: int | str) -> _Place:
    if isinstance(at, int):
        return _Place(_Argument(at), lambda call: call[1][at], "")
    return _Place(_Argument(at), lambda call: call[2][at], at)


def _global(namespace: dict[str, Any], name: str) -> _Place:
    return _Place((id(namespace), name), lambda call: namespace[name], name)


def _cell(cell: Any, name: str) -> _Place:
    return _Place(id(cell), lambda call: cell.cell_contents, name)


def _fixed(value: Any, name: str) -> _Place:
    return _Place(id(value), lambda call: value, name)


def _variables_of(function: FunctionType, args: list[_Place], named: dict[str, _Place]) -> dict[str, _Place]:
    """Its closure's variables, and its parameters in a call with these arguments."""
    code = function.__code__
    positional = code.co_varnames[: code.co_argcount]
    defaults = dict(zip(reversed(positional), reversed(function.__defaults__ or ()), strict=False))
    defaults |= function.__kwdefaults__ or {}
    cells = zip(code.co_freevars, function.__closure__ or (), strict=True)
    return (
        {name: _cell(cell, name) for name, cell in cells}
        | {name: _fixed(value, name) for name, value in defaults.items()}
        | named
        | dict(zip(positional, args, strict=False))
    )
