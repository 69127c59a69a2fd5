"""Finds the places that a function reads, in its own code and in the user's code that it calls."""

from __future__ import annotations

import inspect
import re
import sysconfig
from collections import deque
from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import partial
from itertools import islice
from operator import methodcaller
from types import BuiltinMethodType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any, NamedTuple

from shunter._native import Handle
from shunter._pipeline import places
from shunter._pipeline.names_read import Key, Path, Write, names_read
from shunter._pipeline.names_written import ANYTHING, names_written
from shunter._pipeline.places import BY_VALUE, MISSING, Call, Place, is_same

# The nearest come first, so these cut only the far end of a huge program, or a proxy that has attributes without end.
_MOST_STEPS, _MOST_ATTRIBUTES, _MOST_ITEMS, _MOST_DEPTH = 20_000, 24, 1000, 8
# Each call compares this many items of containers. Of those that do not fit, it compares the length.
_MOST_COMPARED = 2000
_CONTAINERS = (list, dict, deque, set)
_METHODS_THAT_ONLY_WRITE = ("add", "append", "appendleft", "clear", "extend", "insert", "update")
# Operators and built-ins call these without naming them.
_OPERATOR = re.compile(
    r"__([ri]?(add|sub|mul|matmul|truediv|floordiv|mod|pow|and|or|xor)|neg|pos|abs|invert|[lg][te]"
    r"|getitem|contains|iter|next|len|bool|int|float|index|array|enter)__"
)
_LIBRARY_FOLDERS = tuple({sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib")})


class State(NamedTuple):
    read: list[tuple[Place, Any]]  # each with the value that it has
    owners: list[tuple[Place, Any]]  # on the way to those, as `self.cache` is to `self.cache.keys`
    names_written: set[str]


def search_state(call: Call, with_writes: bool = False) -> State:
    """`with_writes` also finds what is only written, such as a log."""
    search = _Search(call, with_writes)
    return State(list(search.found.values()), list(search.owners.values()), search.written)


class _Search:
    def __init__(self, call: Call, with_writes: bool) -> None:
        self._with_writes = with_writes
        self.found: dict[Hashable, tuple[Place, Any]] = {}
        self.owners: dict[Hashable, tuple[Place, Any]] = {}
        self.written: set[str] = set()
        self._call, (self._function, args, keywords) = call, call
        self._own_modules = _modules_of(self._function)
        self._followed: set[Hashable] = set()
        # After `c = self.config` or `helper(config)`, `c.scale` may be that of any object that is passed around.
        self._passed_around: dict[int, tuple[Place, Any, set[str]]] = {}
        self._loose_attributes: dict[Path, None] = {}
        self._optional_attributes: set[str] = set()  # which an object may gain later
        self._inner_items_left, self._containers_left, self._compared_left = _MOST_STEPS, _MOST_ITEMS, _MOST_COMPARED
        self._names: set[str] = set()  # all that the code mentions
        self._searched_for_layers = 0  # how many of those that are passed around
        self._queue: deque[tuple[Place, Path]] = deque()

        positional, named = list(map(places.argument, range(len(args)))), {x: places.argument(x) for x in keywords}
        self._follow(places.THE_FUNCTION, positional, named)
        self._queue.extend((place, ()) for place in (*positional, *named.values()))
        for _ in range(_MOST_STEPS):
            if not self._queue and not self._queue_computed_attributes():
                break
            self._walk(*self._queue.popleft())
        self._watch_unnamed_attributes()
        if with_writes:
            self._watch_written_attributes()

    def _queue_computed_attributes(self) -> bool:
        """`getattr(self, f"layer{i}")` may find any layer or tensor that an object holds."""
        if "getattr" in self._names:
            for place, value, _ in list(self._passed_around.values())[self._searched_for_layers :]:
                stored = getattr(value, "__dict__", {}) if self._is_users_class(type(value)) else {}
                parts = (name for name, x in stored.items() if _is_tensor(x) or self._is_users_class(type(x)))
                self._queue.extend((place, (name,)) for name in parts)
            self._searched_for_layers = len(self._passed_around)
        return bool(self._queue)

    def _watch_unnamed_attributes(self) -> None:
        """Those that `getattr` and `hasattr` may find later, and all that `vars` gives."""
        reads_all = not self._names.isdisjoint(("vars", "__dict__", "asdict", "astuple"))
        for place, value, names in list(self._passed_around.values()):
            stored = getattr(value, "__dict__", None) if type(value).__dictoffset__ else None
            if isinstance(stored, dict) and not isinstance(value, ModuleType):
                for name in (self._optional_attributes - names).union(stored if reads_all else ()):
                    entry = place.dot("__dict__").item(name, f".{name}")
                    entry = replace(entry, is_a_guess=name in names, way_to_root=(*entry.way_to_root, name))
                    self._watch(entry, self._read(entry))

    def _watch_written_attributes(self) -> None:
        for place, value, names in list(self._passed_around.values()):
            for name in self.written:
                entry = place.dot(name) if name in names else place.dot("__dict__").item(name, f".{name}")
                self._watch(entry, self._read(entry))
            if ANYTHING in self.written and isinstance(stored := getattr(value, "__dict__", None), dict):
                self._watch_items(place.dot("__dict__"), stored)

    def _read(self, place: Place) -> Any:
        return place.reader()(self._call)

    def _is_users(self, namespace: dict[str, Any]) -> bool:
        """Whether a module is the function's own, or else neither installed nor part of Python."""
        name = str(namespace.get("__name__"))
        return name.partition(".")[0] != "shunter" and (name in self._own_modules or not _is_installed(namespace))

    def _is_users_class(self, kind: type) -> bool:
        module = inspect.getmodule(kind)
        return kind.__module__ != "builtins" and (module is None or self._is_users(vars(module)))

    def _is_users_code(self, function: Any) -> bool:
        return isinstance(function, FunctionType) and self._is_users(function.__globals__)

    def _follow(self, place: Place, args: list[Place], named: dict[str, Place]) -> None:
        """Looks at what a call of the value in this place would read."""
        value = self._read(place)
        if not callable(value) or len(place.attributes) > _MOST_ATTRIBUTES:
            return
        if isinstance(value, MethodType):
            self._follow(place.dot("__func__"), [place.dot("__self__"), *args], named)
            return
        if isinstance(value, partial):
            given = {name: places.fixed(x, name) for name, x in value.keywords.items()}
            self._follow(place.dot("func"), [*(places.fixed(x, "") for x in value.args), *args], given | named)
        elif isinstance(value, FunctionType):
            self._read_code(value, args, named)
        elif isinstance(value, type):
            for name in ("__init__", "__call__", "forward"):  # its instance is made in the call, so it has no place
                self._read_code(inspect.getattr_static(value, name, None), [], {})
        else:
            for name in ("__call__", "forward"):  # a library's __call__ may call the user's forward
                self._read_code(inspect.getattr_static(type(value), name, None), [place, *args], named)
        if "__wrapped__" in getattr(value, "__dict__", ()):  # decorators leave this, and so does `compile`
            self._follow(place.dot("__wrapped__"), args, named)

    def _read_code(self, function: Any, args: list[Place], named: dict[str, Place]) -> None:
        identity = id(function), *(id(self._read(place)) for place in args[:1])
        if identity in self._followed or not self._is_users_code(function):
            return
        self._followed.add(identity)
        local, code = places.variables_of(function, args, named), function.__code__
        self._queue.extend((place, ()) for place in args[code.co_argcount :])  # *args hands them on
        for variable, is_global, attributes in names_read(code):
            if variable is None or not (is_global or variable in local):
                self._add_loose(attributes)
            elif not is_global:
                self._queue.append((replace(local[variable], text=variable), attributes))
            elif variable in function.__globals__:
                self._queue.append((places.global_variable(function.__globals__, variable), attributes))
        if not {"getattr", "hasattr"}.isdisjoint(code.co_names):
            self._optional_attributes.update(x for x in code.co_consts if isinstance(x, str) and x.isidentifier())
            for text in code.co_consts:
                self._add_loose((text,) if isinstance(text, str) else ())
        self._names.update(code.co_names)
        self.written |= names_written(code)
        for name in names_written(code) if self._with_writes else ():
            outer = local[name] if name in code.co_freevars else places.global_variable(function.__globals__, name)
            self._watch(outer, self._read(outer))
        if "__class__" in local and args:  # it calls super()
            for base in self._read(local["__class__"]).__mro__[1:]:
                for name in vars(base).keys() & code.co_names:
                    self._follow(places.fixed(vars(base)[name], name), args[:1], {})

    def _walk(self, place: Place, path: Path) -> None:
        """Goes to the end of a dotted name, or to the first tensor or number on the way: `w` for `w.T`."""
        if path and isinstance(path[-1], Write) and not (self._with_writes or self._writes_a_tensor(place, path)):
            return
        value = self._read(place)
        for attribute in path:
            if isinstance(attribute, Write):
                break
            if value is MISSING or isinstance(value, BY_VALUE) or _is_tensor(value):
                break
            if not isinstance(value, MethodType):  # which is a new object each time
                self.owners[place.key, place.attributes] = place, value
            if isinstance(attribute, Key):
                if not (item := _item(place, value, attribute.value)):
                    break
                place, value = item, self._read(item)
                continue
            owner, inner = value, place.dot(attribute)
            if place.is_argument and attribute in getattr(type(owner), "_fields", ()):  # a named tuple's item
                inner = replace(inner, is_argument=True)
            value = self._read(inner)
            is_container_method = isinstance(owner, _CONTAINERS) and isinstance(value, BuiltinMethodType)
            if is_container_method and (self._with_writes or attribute not in _METHODS_THAT_ONLY_WRITE):
                value = owner  # `values`, `get` and `pop` may read any of it
                break
            if not isinstance(value, (*BY_VALUE, MethodType)) and not is_same(value, self._read(inner)):
                # It is made afresh, as by `return self.w.T`, so only its owner and what makes it can be watched.
                getter = getattr(inspect.getattr_static(type(owner), attribute, None), "fget", None)
                self._read_code(getter or getattr(type(owner), "__getattr__", None), [place], {})
                self._follow(inner, [], {})
                self._watch(place, owner)
                return
            place = inner
        self._watch(place, value)
        if not (isinstance(value, BY_VALUE) or _is_tensor(value) or len(place.attributes) > _MOST_ATTRIBUTES):
            self._follow(place, [], {})
            self._pass_around(place, value)

    def _writes_a_tensor(self, place: Place, path: Path) -> bool:
        value = self._read(place)
        for attribute in path:
            if isinstance(attribute, Write) or isinstance(value, Handle) or value is MISSING:
                break
            inner = _item(place, value, attribute.value) if isinstance(attribute, Key) else place.dot(attribute)
            if not inner:
                return False
            place, value = inner, self._read(inner)
        if path[-1] is Write.TO_AN_ITEM and isinstance(value, list | dict | deque):
            items = islice(value.values() if isinstance(value, dict) else value, _MOST_ITEMS)
            return any(isinstance(item, Handle) for item in items)
        return isinstance(value, Handle)

    def _watch(self, place: Place, value: Any) -> None:
        if isinstance(value, MethodType) and not place.is_argument:  # which is a new object each time
            self._watch(place.dot("__func__"), value.__func__)
            self._watch(place.dot("__self__"), value.__self__)
        elif not (place.is_argument or (isinstance(self._function, MethodType) and value is self._function.__self__)):
            self.found[place.key, place.attributes] = place, value
            if hasattr(type(value), "data_ptr"):  # PyTorch's `parameter.data = x` gives it other memory
                address = place.then(methodcaller("data_ptr"), ".data")
                self.found[address.key, ()] = address, self._read(address)

    def _pass_around(self, place: Place, value: Any, depth: int = 0) -> None:
        if id(value) in self._passed_around or isinstance(value, FunctionType | MethodType):
            return
        names = self._names_in(value)
        self._passed_around[id(value)] = place, value, names
        self._queue.extend((place, attributes) for attributes in self._loose_attributes if attributes[0] in names)
        for name in filter(_OPERATOR.fullmatch, map(str, names)):
            method = inspect.getattr_static(type(value), name, None)
            if not _is_installed(getattr(method, "__globals__", {})):
                self._read_code(method, [place], {})
        if isinstance(value, _CONTAINERS) and not place.is_argument:
            self._watch_items(place, value)
        if isinstance(value, list | tuple | dict | deque) and depth < _MOST_DEPTH:
            self._pass_items_around(place, value, depth)

    def _pass_items_around(self, place: Place, container: Any, depth: int) -> None:
        """Such as a model's layers."""
        every = dict.items(container) if isinstance(container, dict) else enumerate(container)
        items = list(islice(every, min(_MOST_ITEMS, self._inner_items_left) if depth else _MOST_ITEMS))
        self._inner_items_left -= len(items) if depth else 0
        for key, item in items:
            if isinstance(item, (*BY_VALUE, ModuleType)) or _is_tensor(item):
                continue
            inner = place.item(key, f"[{key!r}]")
            if callable(item):
                self._queue.append((inner, ()))
            else:  # A long list of records costs nothing, unless their attributes are read.
                self._pass_around(inner, item, depth + 1)

    def _watch_items(self, place: Place, container: Any) -> None:
        if self._containers_left:
            fits = len(container) <= self._compared_left
            self._containers_left -= 1
            self._compared_left -= len(container) * fits
            whole = _keys_and_values if isinstance(container, dict) else tuple
            items = place.then(whole, "'s content", _refill) if fits else place.then(len, "'s length")
            self._watch(items, self._read(items))

    def _add_loose(self, attributes: Path) -> None:
        if attributes and isinstance(attributes[0], str) and attributes not in self._loose_attributes:
            self._loose_attributes[attributes] = None
            holders = (place for place, _, names in self._passed_around.values() if attributes[0] in names)
            self._queue.extend((place, attributes) for place in holders)

    def _names_in(self, value: Any) -> set[str]:
        """The attributes that it stores, and the user's methods and properties. No library's code runs on a guess."""
        if type(value) in (list, tuple, dict):
            return set()
        if isinstance(value, ModuleType):
            return set(vars(value)) if self._is_users(vars(value)) else set()
        names = set(getattr(value, "__dict__", ())) if type(value).__dictoffset__ else set()
        for base in value.__mro__ if isinstance(value, type) else type(value).__mro__:
            is_users = self._is_users_class(base)
            names.update(name for name, x in vars(base).items() if is_users or isinstance(x, MemberDescriptorType))
        return names


def _item(place: Place, container: Any, key: int | str) -> Place | None:
    """None unless it is Python's own lookup, which runs nobody's code."""
    lookup = getattr(type(container), "__getitem__", None)
    return place.item(key, f"[{key!r}]") if lookup in (dict.__getitem__, list.__getitem__, tuple.__getitem__) else None


def _keys_and_values(container: dict[Any, Any]) -> tuple[Any, ...]:
    return *container, *dict.values(container)


def _refill(container: Any, content: tuple[Any, ...]) -> None:
    container.clear()
    if isinstance(container, dict):
        keys = content[: len(content) // 2]
        for key, value in zip(keys, content[len(keys) :], strict=True):
            container[key] = value
    else:
        (container.update if isinstance(container, set) else container.extend)(content)


def _is_installed(namespace: dict[str, Any]) -> bool:
    file = str(namespace.get("__file__"))
    return file.startswith(_LIBRARY_FOLDERS) or "-packages" in file


def _is_tensor(x: Any) -> bool:
    # Asked of the type, since an object's own __getattr__ may answer or raise anything.
    return hasattr(type(x), "__dlpack__") or hasattr(type(x), "__cuda_array_interface__")


def _modules_of(function: Callable[..., Any]) -> set[str]:
    """Where it is written, and for a method where its object's class is. These count even if they are installed."""
    while isinstance(function, partial):
        function = function.func
    owner = function.__self__ if isinstance(function, MethodType) else function
    return {str(getattr(each, "__module__", None)) for each in (function, owner)}
