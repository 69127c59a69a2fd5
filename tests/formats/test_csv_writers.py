"""Whatever the common tools write is read right or refused, but for the forms in docs/reference/formats.md."""

import re

import numpy as np
import pytest

from shunter._errors import ContentError
from tests.formats import writers
from tests.formats.test_csv import parse

TABLE_WRITERS = [writers.by_pandas, writers.by_r, writers.by_excel, writers.by_numpy]


def is_an_ordinary_matrix(sample):
    """Whether the same bytes are also a plain way to write another matrix."""
    labels, names, missing = sample.labels, sample.names, np.isnan(sample.matrix)
    columns, delimiter = missing.shape[1], sample.settled["delimiter"]
    first_line = sample.text.removeprefix(sample.title).partition("\n")[0]
    numbers_as_names = names is not None and isinstance(names[0], int)
    is_nameless = names is None or numbers_as_names
    has_corner = re.match(f'("")?{re.escape(delimiter)}', first_line) and delimiter != " "
    numbers_as_labels = labels and all(re.fullmatch(r"[\d., ]*|nan|true|[#%].*", str(label)) for label in labels)
    if numbers_as_labels and (is_nameless or "name" in first_line):
        return True
    if numbers_as_labels and not has_corner and (columns == 1 or isinstance(labels[0], str)):
        return True  # The header is a title.
    if numbers_as_names and (columns == 1 or len(missing) == 1 or (labels is None and names[0] != 0)):
        return True
    if labels and names is None and columns == 1 and delimiter == " " and sample.title.startswith("Table 1"):
        return True  # The title is a label and a number.
    if labels and "" in labels and delimiter == " ":
        return True  # An empty label leaves no trace.
    if labels and is_nameless and labels[0] == "":
        return True  # An empty label before numbers is how a header begins.
    if (
        names is not None
        and re.match(r"\s*[#%]", first_line)
        and (labels is not None or delimiter == " " or columns == 1)
    ):
        return True  # The header is a comment.
    if sample.settled["decimal"] == "," and columns == 1 and (delimiter == " " or labels is None):
        return True  # 1,5
    empty_columns = missing.all(axis=0)
    if empty_columns.any() and (is_nameless or delimiter == " " or (labels is not None and not has_corner)):
        return True
    empty_rows = missing.all(axis=1)
    return labels is None and (empty_rows[-1] or (is_nameless and empty_rows[0]) or (columns == 1 and missing.any()))


@pytest.mark.parametrize("states_header", [False, True])
@pytest.mark.parametrize("writer", TABLE_WRITERS)
def test_a_table_is_read_right_or_refused(writer, states_header):
    chance = np.random.default_rng(0)
    complete = read = 0
    for _ in range(1000):
        sample = writers.with_title_and_footer(chance, writer(chance))
        if is_an_ordinary_matrix(sample):
            continue
        complete += not np.isnan(sample.matrix).any()
        try:
            found = parse(sample.text, header=(states_header and sample.names is not None) or None)
        except ContentError:
            continue
        np.testing.assert_array_equal(found, sample.matrix.astype(float), err_msg=sample.text, strict=True)
        read += 1
    assert read > 0.65 * complete > 300


@pytest.mark.parametrize("writer", TABLE_WRITERS)
def test_the_options_settle_any_table(writer):
    chance = np.random.default_rng(1)
    for _ in range(300):
        sample = writer(chance)
        # R escapes a quote with a backslash, which CSV does not know.
        if np.isnan(sample.matrix).any() or '\\"' in sample.text:
            continue
        if sample.settled["delimiter"] == " " and "" in (sample.labels or ()):
            continue  # It leaves no trace.
        if sample.labels and len(sample.names or ()) == 1 and re.match(r"[ #%]|[^,;|\t\"]* .*\n", sample.text):
            continue  # A lone name of several words is a title.
        found = parse(sample.text, header=sample.names is not None, **sample.settled)
        np.testing.assert_array_equal(found, sample.matrix.astype(float), err_msg=sample.text, strict=True)


def test_word_vectors_need_no_option():
    chance = np.random.default_rng(0)
    for _ in range(200):
        sample = writers.by_embedding_tools(chance)
        np.testing.assert_array_equal(parse(sample.text), sample.matrix, err_msg=sample.text, strict=True)
