"""Changed bytes seldom leave a file valid, so these change a value in it. Each gives None if it finds none."""

import json
import re

import numpy as np
import onnx
from google.protobuf.message import DecodeError, Message

from tests.fuzz.sizes import EXPRESSIONS

_INTEGERS = [0, 1, -1, 2, -2, 3, 33, 1000, 2**20, 2**31, 2**62, 2**63 - 1, -(2**63)]
_NUMBERS = [*_INTEGERS, 0.5, 2**63, 10**30, 10**400, 1e308, float("nan")]
_ODD = [*_NUMBERS, None, True, "", "n", "x", "-", "NaN", "\ud800", "\0", "int8", "bool", "float16", "BF16", [], {}]
# Of a model. These decide how much time and memory it takes.
_NUMBER_FIELDS = ("i", "ints", "f", "raw_data", "dim_value")
_OPERATORS = ["+", "-", "*", "//", "%", "==", "<", ">="]


def changed_json(data, rng, start=0):
    """`start` is 8 for the header of safetensors."""
    try:
        value, length = json.JSONDecoder().raw_decode(data[start:].decode("latin-1"))
    except (ValueError, RecursionError):
        return None
    words = re.findall(r'"([\w .]*)"', data.decode("latin-1"))
    text = json.dumps(_with_one_value_changed(value, words, rng)).encode()
    return len(text).to_bytes(8, "little")[:start] + text + data[start + length :].lstrip(b" ")


def changed_request(data, rng):
    target, line_end, body = data.partition(b"\n")
    return target + line_end + (changed_json(body, rng) or body)


def _with_one_value_changed(value, words, rng):
    if isinstance(value, dict | list) and value and rng.random() < 0.95:
        key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
        if rng.random() < 0.04:
            del value[key]
        else:
            value[key] = _with_one_value_changed(value[key], words, rng)
        return value
    odd, size, word = rng.choice(_ODD), _expression(rng, 2, "nk"), rng.choice(words or [""])
    wrapped = [[odd], [value, odd], {"shape": [0, odd], "data": []}, {"ref": odd}, {"size": size}]
    return rng.choice([odd, odd, odd, size, size, word, word, *wrapped])


def _expression(rng, depth, names="nkm"):
    if not depth or rng.random() < 0.2:
        return rng.choice([*names, *names, str(rng.randint(-3, 9)), str(rng.choice(_INTEGERS))])
    a, b = _expression(rng, depth - 1, names), _expression(rng, depth - 1, names)
    function = rng.choice(["min", "max", "min", "max", "broadcast"])
    return f"{function}({a}, {b})" if rng.random() < 0.25 else f"({a} {rng.choice(_OPERATORS)} {b})"


def changed_expression(data, rng):
    leaves = list(re.finditer(rb"\b(?:[nkm]|\d+)\b", data))
    if not leaves or rng.random() < 0.2:
        return _expression(rng, 4).encode()
    leaf, new = rng.choice(leaves), rng.choice([_expression(rng, 2), f"({rng.choice(EXPRESSIONS)})"])
    return data[: leaf.start()] + new.encode() + data[leaf.end() :]


def changed_model(data, rng):
    try:
        model = onnx.ModelProto.FromString(data)
    except DecodeError:
        return None
    if not (places := list(_places(model))):
        return None
    (message, field), *_ = rng.choices(places, [8 if field.name in _NUMBER_FIELDS else 1 for _, field in places])
    values = getattr(message, field.name)
    is_repeated = not isinstance(values, Message | str | bytes | int | float)
    try:
        if rng.random() < 0.05 or (field.message_type and not is_repeated):
            message.ClearField(field.name)
        elif field.name == "dim_value" and rng.random() < 0.5:
            message.dim_param = rng.choice(["n", "m", "n + 1"])
        elif not is_repeated:
            setattr(message, field.name, _other_value(message, field, places, rng))
        elif field.message_type or rng.random() < 0.3:
            at = rng.randrange(len(values))
            values.pop(at) if rng.random() < 0.5 else values.append(values[at])
        else:
            values[rng.randrange(len(values))] = _other_value(message, field, places, rng)
    except (ValueError, TypeError):  # The field cannot hold it.
        return None
    return model.SerializeToString()


def _places(message):
    """Each field that is set, however deep."""
    for field, value in message.ListFields():
        if field.name not in ("producer_name", "ir_version"):
            yield message, field
        for inner in () if not field.message_type else [value] if isinstance(value, Message) else value:
            yield from _places(inner)


def _other_value(message, field, places, rng):
    if field.name == "op_type":
        return rng.choice(onnx.defs.get_all_schemas()).name
    if field.name == "raw_data":
        is_integer = message.data_type == onnx.TensorProto.INT64
        odd = np.int64(rng.choice(_INTEGERS)) if is_integer else np.float32(rng.choice([0, -1, 1e9, np.nan, np.inf]))
        at = rng.randrange(0, len(message.raw_data) or 1, odd.itemsize)
        return message.raw_data[:at] + odd.tobytes() + message.raw_data[at + odd.itemsize :]
    if field.type == field.TYPE_STRING:
        names = [getattr(each, other.name) for each, other in places if other.name in ("name", "dim_param")]
        return rng.choice([*names, "", "n + 1"])
    if field.type == field.TYPE_BYTES:
        return rng.choice([b"", b"\xff", b"SAME_UPPER", b"reflect", b"cubic", b"ij,jk->ik", b"...i->i..."])
    if field.type in (field.TYPE_FLOAT, field.TYPE_DOUBLE):
        return rng.choice([0, -1, 1e-30, 1e30, float("nan"), float("inf")])
    return rng.choice([rng.choice(_INTEGERS), rng.randint(-4, 25)])
