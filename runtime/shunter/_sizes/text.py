"""Sizes as JSON spells them, such as "length + 1". The text is parsed, and never run."""

import ast
import operator
import re
from collections.abc import Callable, Mapping

from shunter._errors import ArgumentError, LimitError, suggest
from shunter._sizes.evaluation import FUNCTIONS, Values
from shunter._sizes.expressions import LONGEST_TEXT, TOO_LONG, Size, broadcast, equal, maximum, minimum

_CALLS: dict[str, Callable[..., int]] = {"min": minimum, "max": maximum, "broadcast": broadcast}
_OPERATORS: dict[type[ast.AST], Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Eq: equal,
    ast.GtE: operator.ge,
    ast.Gt: operator.gt,
    ast.LtE: operator.le,
    ast.Lt: operator.lt,
}
_WORD = re.compile(r"(?<![\w.])[A-Za-z_][\w.-]*")
_SYMBOLIC = FUNCTIONS | _CALLS | {"is_zero": lambda x: equal(x, 0), "not_negative": lambda x: x >= 0}


def size_text(size: Size) -> str:
    if len(text := repr(size)) > LONGEST_TEXT or TOO_LONG in text:
        raise LimitError(f"a size may take {LONGEST_TEXT:,} characters to write, and {text:.80}... takes more")
    return text


def parse_size(text: str, names: Mapping[str, Size]) -> int:
    if text in names:
        return names[text]
    if len(text) > LONGEST_TEXT:
        raise LimitError(f"a size may take {LONGEST_TEXT:,} characters to write, not {len(text):,}")
    found: dict[str, Size] = {}

    def with_stand_ins(word: re.Match[str]) -> str:
        """A name may have dots and dashes, so `n-1` is a name if there is one, and else a difference."""
        if word[0] in _CALLS and text[word.end() :].lstrip().startswith("("):
            return word[0]
        parts = word[0].split("-")
        for count in range(len(parts), 0, -1):
            if (name := "-".join(parts[:count])) in names:
                found[stand_in := f"size{len(found)}"] = names[name]
                return stand_in + _WORD.sub(with_stand_ins, word[0][len(name) :])
        hint = suggest(parts[0], names) if names else "there are none"
        raise ArgumentError(f"{parts[0]!r:.80} is not a size of the inputs, nor one in sizes; {hint:.300}")

    try:
        value = _value(ast.parse(_WORD.sub(with_stand_ins, text).strip(), mode="eval").body, found)
    except ZeroDivisionError:
        raise ArgumentError(f"the size {text!r:.80} divides by 0") from None
    except ArgumentError:
        raise
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        raise ArgumentError(
            f"{text!r:.80} is not a size; use names, whole numbers, + - * // %, min and max, as in 'length + 1'"
        ) from None
    return value if isinstance(value, Size) else int(value)


def _value(node: ast.AST, names: Mapping[str, Size]) -> int:
    match node:
        case ast.Constant(number) if type(number) is int:
            return number
        case ast.Name(name) if name in names:
            return names[name]
        case ast.UnaryOp(ast.USub(), x):
            return -_value(x, names)
        case ast.BinOp(a, sign, b) | ast.Compare(a, [sign], [b]) if type(sign) in _OPERATORS:
            return _OPERATORS[type(sign)](_value(a, names), _value(b, names))
        case ast.Call(ast.Name(function), [_, _, *_] as arguments, []) if function in _CALLS:
            values = [_value(x, names) for x in arguments]
            if function == "broadcast" and any(not isinstance(x, Size) and x != 1 for x in values):
                raise ArgumentError("broadcast takes named sizes; with a number, the size is that number, so write it")
            return _CALLS[function](*values)
    raise ValueError


def renamer(names: Mapping[str, int]) -> Values:
    """Fills in other sizes, or numbers, for the names."""
    return Values(names, _SYMBOLIC)
