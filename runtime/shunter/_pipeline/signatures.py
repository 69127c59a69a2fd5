"""What a function takes."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from typing import Any


def is_a_method(function: Callable[..., Any]) -> bool:
    """Whether it was defined in a class. Any other function stays unbound when a class holds it."""
    *scopes, name = getattr(function, "__qualname__", "").split(".")
    in_a_class = bool(scopes) and scopes[-1] != "<locals>" and name != "<lambda>"
    return inspect.isfunction(function) and (in_a_class or positional_names(function)[:1] == ["self"])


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
