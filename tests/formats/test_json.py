import json
import re
from decimal import Decimal

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from shunter._dtypes import DTYPES
from shunter._errors import ContentError, DTypeError, FormatError, LimitError
from shunter._formats import JsonValue, read, write

LIMIT = 1 << 26
quick = settings(max_examples=150, derandomize=True, database=None, deadline=None)


def tensor(text):
    return JsonValue.parse(text.encode()).to_tensor()


def parse(text, dtype=None, **options):
    return tensor(text).to_array(dtype and np.dtype(dtype), max_bytes=LIMIT, **options)


def printed(array):
    return b"".join(write(array, "json")).decode()


def assert_same_bits(actual, expected):
    np.testing.assert_array_equal(actual, expected, strict=True)
    numbers = expected == expected
    assert actual[numbers].tobytes() == expected[numbers].tobytes()


def assert_reads_back(array):
    text = printed(array)
    assert_same_bits(parse(text, array.dtype), array)
    strict = json.loads(text, parse_constant=pytest.fail)
    assert_same_bits(np.array(strict, object).astype(array.dtype), array)


@quick
@given(arrays.arrays(st.sampled_from(DTYPES), arrays.array_shapes(min_dims=0, max_dims=4)))
def test_text_reads_back_to_the_same_bits(array):
    assert_reads_back(array)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_random_bits_read_back(dtype):
    assert_reads_back(np.frombuffer(np.random.default_rng(0).bytes(1 << 20), dtype))


def test_the_float_that_rounds_twice_reads_back():
    assert_reads_back(np.array([0x15AE43FD, 0x95AE43FD], np.uint32).view(np.float32))


def test_decimals_beside_the_middle_of_two_floats_round_to_the_nearer():
    rng = np.random.default_rng(0)
    lows = (10 ** rng.uniform(-4, 19, 20_000)).astype(np.float32)
    highs = np.nextafter(lows, np.float32(np.inf))
    texts, expected = [], []
    for low, high, digits in zip(lows, highs, rng.integers(11, 22, len(lows)).tolist(), strict=True):
        middle = Decimal((float(low) + float(high)) / 2)
        near = Decimal(f"{middle:.{digits}g}")
        even = high if low.view(np.uint32) % 2 else low
        nearer = low if near < middle else high if near > middle else even
        texts += [f"{near:f}", f"-{near:f}"]
        expected += [nearer, -nearer]
    assert_same_bits(parse(f"[{','.join(texts)}]", "float32"), np.array(expected))


def test_float16_rounds_as_numpy_does():
    halves = np.arange(0x7C00, dtype=np.uint16).view(np.float16).astype(float)
    ties = (halves[1:] + halves[:-1]) / 2
    values = np.concatenate([ties, np.nextafter(ties, 0), -np.nextafter(ties, np.inf)])
    assert_same_bits(parse(json.dumps(values.tolist()), "float16"), values.astype(np.float16))


def test_spelling():
    array = np.array([[19, 0.1, -0.0, 1e5], [1e20, np.nan, np.inf, -np.inf]], np.float32)
    assert printed(array) == '[[19.0,0.1,-0.0,100000.0],[1e+20,"NaN","Infinity","-Infinity"]]'
    assert_same_bits(parse(json.dumps(array.tolist(), indent=1)), array)


@pytest.mark.parametrize("shape", [(0,), (0, 3), (2, 0), (2, 3, 0, 4)])
def test_empty_tensors_print_as_tolist_does(shape):
    assert json.loads(printed(np.zeros(shape))) == np.zeros(shape).tolist()


def test_countless_empty_lists_are_refused():
    with pytest.raises(LimitError):
        write(np.zeros((1 << 40, 0)), "json")


@pytest.mark.parametrize(
    ("text", "dtype", "expected"),
    [
        (" 5 ", None, np.float32(5)),
        ("[true, false]", None, np.array([True, False])),
        ("[true, false]", "float32", np.float32([1, 0])),
        ("[[], []]", None, np.zeros((2, 0), np.float32)),
        ("[1e-999, -1e-60]", None, np.float32([0, -0.0])),
        ("[16777217, 0.5]", None, np.float32([16777216, 0.5])),
        ("[4294967296]", None, np.float32([2**32])),
        ("[2.0, 1e3, 9007199254740993]", "int64", np.int64([2, 1000, 2**53 + 1])),
        ('{"shape": [2, 1], "dtype": "int8", "data": [1, 2]}', "float32", np.int8([[1], [2]])),
        ('{"shape": [0, 3.0], "data": []}', None, np.zeros((0, 3), np.float32)),
    ],
)
def test_values(text, dtype, expected):
    assert_same_bits(parse(text, dtype), np.asarray(expected))


def test_kinds_are_known_before_parsing():
    found = [tensor(text) for text in ("[[1, -2]]", "[1, 2.0]", "[true]", "[]")]
    assert [each.shape for each in found] == [(1, 2), (2,), (1,), (0,)]
    assert [each.all_integers for each in found] == [True, False, False, False]
    assert [each.all_booleans for each in found] == [False, False, True, False]


@pytest.mark.parametrize(
    ("number", "dtype"),
    [
        ("16777217", "float32"),
        ("2049", "float16"),
        ("9007199254740993", "float64"),
        ("1e39", "float32"),
        ("65520.0", "float16"),
        ("-1e999", "float64"),
        ("128", "int8"),
        ("9223372036854775808", "int64"),
        ("1.5", "int32"),
        ("NaN", "int32"),
        ("2", "bool"),
    ],
)
def test_a_number_that_does_not_fit_names_input_dtype(number, dtype):
    with pytest.raises(DTypeError, match=rf"\[1\]\[0\]: {number} .*{dtype}.*input_dtype"):
        parse(f"[[0], [{number}]]", dtype)


def test_input_dtype_wins_and_may_round():
    assert_same_bits(parse("[16777217]", "int8", input_dtype="float32"), np.float32([16777216]))


def test_the_array_is_limited():
    with pytest.raises(LimitError):
        tensor("[1, 2, 3]").to_array(max_bytes=11)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[[1, 2], [3]]", "a[1] is a list of 1, where the first has 2"),
        ("[[], [3]]", "a[1] is a list of 1"),
        ("[[1], 2]", "a[1] is a number"),
        ("[1, [2]]", "a[1] is a list"),
        ("[[1, 2], [3, null]]", "a[1][1] is null"),
        ('[1, "2"]', 'a[1] is "2"'),
        ("[{}]", "a[0] is an object"),
        ("[1, true]", "a[1] is true"),
        ("null", "a is null"),
        ("[" * 33 + "]" * 33, "more than 32 axes"),
        ('{"shape": [3], "data": [1, 2]}', "a.data has the shape [2]"),
        ('{"shape": [-1], "data": [1]}', "list of sizes"),
        ('{"shap": [1], "data": [1]}', "did you mean 'shape'"),
        ('{"shape": [1]}', '"data"'),
    ],
)
def test_what_is_no_tensor_names_the_place(text, message):
    with pytest.raises(ContentError, match=re.escape(message)):
        JsonValue.parse(f'{{"a": {text}}}'.encode()).fields()["a"].to_tensor()


@pytest.mark.parametrize(
    "text",
    [
        *(b"", b"[1,]", b"[01]", b"[1.]", b"[1] 2", b"{'a': 1}", b'{"a" 1}', b"[1}", b'["\\x"]', b'"a'),
        *(b'{"a": 1, "\\u0061": 2}', b'{"a": {"b": 1, "b": 2}}', b'{"a": "\\ud800"}', b'{"\xff": 1}'),
        pytest.param(b"[" * 1_000_000, id="deep"),
    ],
)
def test_invalid_json_is_unreadable(text):
    with pytest.raises(FormatError) as caught:
        [field.to_python() for field in JsonValue.parse(text).fields().values()]
    assert caught.type is FormatError


def test_a_request_is_read_field_by_field():
    body = {"axis": [0, 1], "tensors": [[1, 2], {"ref": "docs"}], "x": list(range(100_000))}
    fields = read(json.dumps(body).encode("utf-16"), max_bytes=LIMIT).value.fields()
    first, second = fields["tensors"].items()
    assert fields["axis"].to_python() == [0, 1]
    assert (first.kind, first.path, first.to_tensor().shape) == ("array", "tensors[0]", (2,))
    assert second.to_python() == {"ref": "docs"}
    assert fields["x"].to_tensor().shape == (100_000,)
    for one_by_one in (fields["x"].to_python, fields["x"].items):
        with pytest.raises(LimitError):
            one_by_one()


def rebuild(value):
    if value.kind == "object":
        return {name: rebuild(field) for name, field in value.fields().items()}
    return [rebuild(item) for item in value.items()] if value.kind == "array" else value.to_python()


@quick
@given(
    st.recursive(
        st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
        lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
        max_leaves=10,
    ),
    st.booleans(),
)
def test_documents_agree_with_the_json_module(document, spaced):
    text = f" {json.dumps(document, indent=2)}\n" if spaced else json.dumps(document, ensure_ascii=False)
    assert rebuild(JsonValue.parse(text.encode())) == document


@pytest.mark.parametrize("text", [b"```json\n[[1, 2]]\n```", b'// one\r\n/* two */\n {"data": [1, 2]}'])
def test_json_under_a_comment_is_not_taken_for_bad_csv(text):
    with pytest.raises(FormatError, match="comment or a Markdown fence"):
        read(text, max_bytes=1000)
