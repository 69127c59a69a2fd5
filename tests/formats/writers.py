"""Random matrices as text, written as pandas, NumPy, R, Excel and the embedding tools write them."""

import csv
import io
from dataclasses import dataclass, field

import numpy as np
import pandas as pd

WORDS = ["Oslo", "the", "of", "and", "sales", "cost", "größe", "高さ", "s1", "US", "001.jpg", "19-Sep-03", "2024-01-01"]
TOKENS = [
    *",.\"#%;|'-",
    '"we',
    'it"',
    '""',
    "##ing",
    "#1",
    "%d",
    "</s>",
    "NA",
    "nan",
    "null",
    "true",
    "1990",
    "3.5",
    "1,000",
]
TOKENS += ["#N/A", "####", "5%", "\N{NO-BREAK SPACE}", "a\N{IDEOGRAPHIC SPACE}b"]
PHRASES = [
    "",
    "New York",
    "% growth",
    "# of units",
    "Run 7",
    "Smith, J",
    "a;b",
    '5" disk',
    "two\nlines",
    ". . .",
    "1 2",
]
NAMES = ["a", "b", "Weight (kg)", "Body weight", "x1", "V2", "größe", "cost, net", "% done", "#", "error"]
TITLES = ["Results\n", "Results of run 3\n", "Run 3, March 2024\n\n", "# made by a script, 2024\n", "Table 1\n\n"]
FOOTERS = ["# end\n", "Source: a survey\n", "\n\n"]


@dataclass
class Sample:
    """`settled` holds the options that say how the file was written. `labels` is None if the rows have none."""

    text: str
    matrix: np.ndarray
    labels: list | None = None
    names: list | None = None
    settled: dict = field(default_factory=dict)
    title: str = ""


def pick(chance, choices):
    return choices[chance.integers(len(choices))]


def some(chance, choices, count):
    return [choices[n] for n in chance.choice(len(choices), count, replace=count > len(choices))]


def random_matrix(chance, missing=True):
    shape = pick(chance, [1, 2, 3, 4, 6, 6, 130]), pick(chance, [1, 2, 2, 3, 5, 30])
    matrix = pick(chance, [chance.integers(0, 90, shape), (chance.standard_normal(shape) * 50).round(2)])
    if missing and chance.random() < 0.25:
        matrix = matrix.astype(float)
        row, column = map(chance.integers, shape)
        matrix[pick(chance, [(row, column), row, (slice(None), column)])] = np.nan
    return matrix


def random_labels(chance, count):
    numbers = [list(range(count)), list(range(1, count + 1)), chance.permutation(count * 3)[:count].tolist()]
    return pick(
        chance, [*numbers, some(chance, WORDS, count), *[some(chance, WORDS * 4 + TOKENS + PHRASES, count)] * 3]
    )


def random_names(chance, count):
    numbers = [list(range(count)), list(range(400, 400 + 10 * count, 10))]
    return pick(chance, [*numbers, *[some(chance, NAMES, count)] * 2, *[[f"c{n}" for n in range(count)]] * 2])


def random_table(chance):
    matrix = random_matrix(chance)
    labels = pick(chance, [None, *[random_labels(chance, len(matrix))] * 2])
    names = pick(chance, [None, *[random_names(chance, matrix.shape[1])] * 3])
    delimiter = pick(chance, ",,,;\t| ")
    decimal = pick(chance, ".," if delimiter == ";" else "...,")
    settled = {"index": labels is not None, "delimiter": delimiter, "decimal": decimal}
    return Sample("", matrix, labels, names, settled)


def by_pandas(chance):
    sample = random_table(chance)
    sample.text = pd.DataFrame(sample.matrix, sample.labels, sample.names).to_csv(
        sep=sample.settled["delimiter"],
        decimal=sample.settled["decimal"],
        header=sample.names is not None,
        index=sample.labels is not None,
        index_label=pick(chance, [None, None, "name", False]),
        na_rep=pick(chance, ["", "", "NA"]),
    )
    return sample


def spell(number, decimal, missing):
    return missing if np.isnan(number) else f"{number:.15g}".replace(".", decimal)


def by_r(chance):
    """write.table; write.csv and write.csv2 also give the row names an empty name, and double their quotes."""
    sample = random_table(chance)
    delimiter, decimal = sample.settled["delimiter"], sample.settled["decimal"]
    sample.settled["decimal"] = decimal = "." if delimiter == "," else decimal
    is_csv = delimiter in ",;" and chance.random() < 0.7

    def quote(cell):
        return '"' + str(cell).replace('"', '""' if is_csv else '\\"') + '"'

    rows = [[spell(number, decimal, "NA") for number in row] for row in sample.matrix]
    if sample.labels is not None:
        rows = [[quote(label), *row] for label, row in zip(sample.labels, rows, strict=True)]
    if sample.names is not None:
        rows.insert(0, map(quote, [""] * (is_csv and sample.labels is not None) + sample.names))
    sample.text = "".join(delimiter.join(row) + "\n" for row in rows)
    return sample


def by_excel(chance):
    sample = random_table(chance)
    delimiter, decimal = pick(chance, [",.", ";,", "\t.", "\t,"])
    sample.settled |= {"delimiter": delimiter, "decimal": decimal}
    missing = pick(chance, ["", "#N/A", "#DIV/0!"])
    rows = [[spell(number, decimal, missing) for number in row] for row in sample.matrix]
    if sample.labels is not None:
        rows = [[label, *row] for label, row in zip(sample.labels, rows, strict=True)]
    if sample.names is not None:
        rows.insert(0, [pick(chance, ["", "name"])] * (sample.labels is not None) + sample.names)
        if chance.random() < 0.3:
            sample.title = '"Sales, 2024"' + delimiter * (len(rows[0]) - 1) + "\r\n"
    csv.writer(file := io.StringIO(), delimiter=delimiter).writerows(rows)
    sample.text = file.getvalue()
    return sample


def by_numpy(chance):
    matrix, delimiter = random_matrix(chance), pick(chance, ",;\t ")
    names = pick(chance, [None, [f"c{n}" for n in range(matrix.shape[1])]])
    header, marker = delimiter.join(names or []), pick(chance, ["# ", "% ", ""])
    np.savetxt(
        file := io.StringIO(), matrix, pick(chance, ["%.18e", "%g", "%9.2f"]), delimiter, header=header, comments=marker
    )
    return Sample(file.getvalue(), matrix, None, names, {"index": False, "delimiter": delimiter, "decimal": "."})


def by_embedding_tools(chance):
    """GloVe; word2vec and fastText also count the rows and columns, and may end each line with a space."""
    matrix = (chance.standard_normal((pick(chance, [4, 9, 150]), pick(chance, [2, 3, 50]))) / 2).round(5)
    counted = chance.random() < 0.5
    tokens = [f"word{n}" if n % 3 < 2 else pick(chance, TOKENS + [". . ."] * (not counted)) for n in range(len(matrix))]
    tokens = some(chance, pick(chance, [tokens, TOKENS, range(500)]) if counted else tokens, len(matrix))
    end = pick(chance, ["\n", " \n"])
    lines = [
        " ".join([str(token), *(f"{x:.5f}" for x in row)]) + end for token, row in zip(tokens, matrix, strict=True)
    ]
    text = f"{len(matrix)} {matrix.shape[1]}\n" * counted + "".join(lines)
    return Sample(text, matrix, tokens, None, {"index": True})


def with_title_and_footer(chance, sample):
    if chance.random() < 0.25:
        sample.title = pick(chance, TITLES) + sample.title
    sample.text = sample.title + sample.text + (pick(chance, FOOTERS) if chance.random() < 0.15 else "")
    return sample
