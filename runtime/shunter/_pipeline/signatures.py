"""What a function takes."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import suppress
from types import FunctionType
from typing import Any


def is_a_method(function: Callable[..., Any]) -> bool:
    """Whether it was defined in a class. Any other function stays unbound when a class holds it."""
    *scopes, name = getattr(function, "__qualname__", "").split(".")
    in_a_class = bool(scopes) and scopes[-1] != "<locals>" and name != "<lambda>"
    if not inspect.isfunction(function):
        return False
    if not (names := positional_names(function)):  # a decorator's wrapper(*args), whose closure holds the method
        names = [name for inner in _enclosed(function) for name in positional_names(inner)]
    return in_a_class or names[:1] == ["self"]


def _enclosed(function: FunctionType) -> Iterator[FunctionType]:
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # it is still empty
            if isinstance(cell.cell_contents, FunctionType):
                yield cell.cell_contents


def signature_of(function: Callable[..., Any]) -> inspect.Signature | None:
    with suppress(TypeError, ValueError):
        return inspect.signature(function)
    return None


def accepts(signature: inspect.Signature, /, *args: Any, **keywords: Any) -> bool:
    try:
        signature.bind(*args, **keywords)
    except TypeError:
        return False
    return True


def positional_names(function: Callable[..., Any]) -> list[str]:
    parameters = signature.parameters.values() if (signature := signature_of(function)) else ()
    return [each.name for each in parameters if each.kind <= inspect.Parameter.POSITIONAL_OR_KEYWORD]
