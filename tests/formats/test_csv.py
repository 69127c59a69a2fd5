import io
import re
from contextlib import suppress

import numpy as np
import pandas as pd
import pytest

from shunter._errors import ArgumentError, ContentError, DTypeError, FormatError
from shunter._formats import CsvOptions, read

LIMIT = 1 << 26
MATRIX = np.array([[1.5, -2, 3], [0.25, 5, 6000]])
CLEAN = "1.5,-2,3\n0.25,5,6000\n"
FRAME = pd.DataFrame(MATRIX)
NAMED = pd.DataFrame(MATRIX, columns=["größe", 'b, "or"\nc', "d"])


def document(text, **options):
    data = text.encode() if isinstance(text, str) else text
    return read(data, max_bytes=LIMIT, csv=CsvOptions.parse(**options))


def parse(text, **options):
    return document(text, **options).value.to_array(max_bytes=LIMIT)


def savetxt(**options):
    file = io.StringIO()
    np.savetxt(file, MATRIX, **options)
    return file.getvalue()


SPELLINGS = {
    "clean": CLEAN,
    "no last newline": CLEAN.strip(),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "blank lines": "\n" + CLEAN.replace("\n", "\n  \n"),
    "padded": CLEAN.replace(",", " ,\t"),
    "quoted": FRAME.to_csv(header=False, index=False, quoting=1),
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", "|"),
    "semicolons": CLEAN.replace(",", ";"),
    "decimal commas": FRAME.to_csv(header=False, index=False, sep=";", decimal=","),
    "decimal commas and tabs": FRAME.to_csv(header=False, index=False, sep="\t", decimal=","),
    "decimal commas and spaces": FRAME.to_csv(header=False, index=False, sep=" ", decimal=","),
    "quoted decimal commas": FRAME.to_csv(header=False, index=False, decimal=","),
    "savetxt": savetxt(),
    "aligned": savetxt(fmt="%12.4f"),
    "fortran": "  1.5D+00 -2.0d0  +3.\n  .25  5.0E+00  6.0D+03\n",
    "minus sign": CLEAN.replace("-", "\N{MINUS SIGN}"),
    **{name: CLEAN.encode(name) for name in ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")},
}
DECORATED = {
    "header": ("a,b,c\n" + CLEAN, "header in row 1"),
    "title": ("Run 3, March 2024\n\n" + CLEAN, "title in row 1"),
    "padded title": ("Results,,\na,b,c\n" + CLEAN, "title in row 1"),
    "title over spaces": ("Results of run 3\n" + savetxt(), "title in row 1"),
    "pandas": (FRAME.to_csv(), "index in column 1"),
    "pandas with names": (NAMED.to_csv(), "index in column 1"),
    "pandas shuffled": (FRAME.set_axis([7, 3]).to_csv(sep="\t"), "index in column 1"),
    "pandas dates": (NAMED.set_axis(pd.date_range("2024", periods=2, name="day")).to_csv(), "index"),
    "pandas saved twice": (pd.read_csv(io.StringIO(FRAME.to_csv())).to_csv(index=False), "index"),
    "labels": (FRAME.set_axis(["New York", "Oslo"]).to_csv(header=False), "index"),
    "write.csv": ('"","V1","V2","V3"\n"1",1.5,-2,3\n"2",0.25,5,6000\n', "index"),
    "write.table": ('"V1" "V2" "V3"\n"1" 1.5 -2 3\n"2" 0.25 5 6000\n', "index"),
    "savetxt header": (savetxt(header="a b c\n1 2 3", footer="end"), "3 comment lines"),
    "octave": ("# name: a\n# rows: 2\n 1.5 -2 3\n 0.25 5 6000\n\n\n", "2 comment lines"),
    "matlab": ('% a 5" disk\n' + CLEAN, "1 comment line"),
    "excel": ("sep=;\r\n1,5;-2;3\r\n0,25;5;6000\r\n", "sep="),
    "commented rows": ("########\n#7,8,9\n" + CLEAN + "# 7,8,9\n#END\n#seed,1,2\n", "5 comment lines"),
    "commented labels": ("#city,2022,2023,2024\nOslo,1.5,-2,3\n# Bern,7,8,9\nRome,0.25,5,6000\n", "2 comment lines"),
    "units": ("a,b,c\nm,m,kg\n" + CLEAN, "header in row 2"),
    "empty rows": (",,\n" + CLEAN + ",,\n", "2 empty rows"),
    "empty last column": (CLEAN.replace("\n", ",\n"), "after column 3"),
    "empty first column": (",1.5,-2,3\n,0.25,5,6000\n", "before column 2"),
    **{
        name: ((title + ",b,c\n" + CLEAN).encode(name), "header")
        for name, title in {
            "cp1252": "größe €",
            "cp1251": "рост",
            "shift_jis": "高さ",
            "utf-16": "高さ",
        }.items()
    },
}


@pytest.mark.parametrize("case", SPELLINGS)
def test_spellings_give_the_same_matrix(case):
    np.testing.assert_array_equal(parse(SPELLINGS[case]), MATRIX, strict=True)
    assert document(SPELLINGS[case]).notes == ()


@pytest.mark.parametrize("case", DECORATED)
def test_what_is_skipped_is_reported(case):
    text, note = DECORATED[case]
    np.testing.assert_array_equal(parse(text), MATRIX, strict=True)
    assert note in "\n".join(document(text).notes)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("7", [[7.0]]),
        ("1\n2\n", [[1.0], [2]]),
        ("1,5\n2,5\n", [[1.0, 5], [2, 5]]),
        ("a,b,\n0,5,6\n1,7,8\n", [[0.0, 5, 6], [1, 7, 8]]),
        ("0\n2\n1\n", [[0.0], [2], [1]]),
        ("# a,b,c\n0,1,2\n3,4,5\n", [[0.0, 1, 2], [3, 4, 5]]),
        ("a,b\r\r\n0,1\r\r\n2,3\r\r\n", [[0.0, 1], [2, 3]]),
        ("a, b\n0, 1\n2, 3\n", [[0.0, 1], [2, 3]]),
        ("a,b\n,kg\n1,2\n", [[1.0, 2]]),
        ("a,b,c\nkg,-,-\n1,2,3\n", [[1.0, 2, 3]]),
        ("year,NA\n1990,2\n", [[1990.0, 2]]),
        ("2 1\n3 4\n5 6\n", [[2.0, 1], [3, 4], [5, 6]]),
        ("sales,100,200\ncost,50,60\n", [[100.0, 200], [50, 60]]),
        ("id,x\n0,5\n1,6\n", [[0.0, 5], [1, 6]]),
        ("My data\n0 5 5\n1 6 6\n", [[0.0, 5, 5], [1, 6, 6]]),
        ("Run 3, March\n1,5,5\n2,6,6\n", [[1.0, 5, 5], [2, 6, 6]]),
        ("Results of run 3\nerror\n1\n", [[1.0]]),
        ("Run 2024\n1,2\n3,4\n", [[1.0, 2], [3, 4]]),
        ("100 200\n300 400\n", [[100.0, 200], [300, 400]]),
        ("nan,-Inf,Infinity\n", [[np.nan, -np.inf, np.inf]]),
        ("True,FALSE\n", [[True, False]]),
    ],
)
def test_data_is_never_taken_for_decoration(text, expected):
    np.testing.assert_array_equal(parse(text), np.array(expected), strict=True)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1,2,x3\n4,5,6\n", "row 1, column 3: 'x3'"),
        ("x1,2,3\n4,5,6\n", "row 1, column 1: 'x1'"),
        ("1,2,3\nx4,5,6\n", "row 2, column 1: 'x4'"),
        ("NA,NA\n1.5e-3,2\n2.5e-3,4", "row 1, column 1: 'NA'"),
        ("1O\n2\n", "row 1, column 1: '1O'"),
        ("NA,NA\n1,2\n", "row 1, column 1: 'NA'"),
        ("5%,1\n6%,2\n", "row 1, column 1: '5%'"),
        ("1,2\n#N/A,4\n", "row 2, column 1: '#N/A'"),
        *((f"1;2\n{cell};4\n5;6\n", f"row 2, column 1: '{cell}'") for cell in ("#NV", "#WERT!", "#N/D", "########")),
        ("1\n#¡VALOR!\n2\n", "row 2, column 1: '#¡VALOR!'"),
        ("x\nI.5\n1\n", "row 2, column 1: 'I.5'"),
        ("x\nabout 1.5\n2\n", "row 2, column 1: 'about 1.5'"),
        ("x\n\uff11\uff0e\uff15\n2\n", "row 2, column 1"),
        ("x\nerror\n1\n2\n", "row 2, column 1: 'error'"),
        ("a,b\nn.a.,n.a.\n1,2\n", "row 2, column 1: 'n.a.'"),
        ("a,b\r\n\r\n1,2\r\n3,\r\n", "row 4, column 2: the cell is empty"),
        (",2,3\n4,5,6\n", "row 1, column 1: the cell is empty"),
        ("1\t\t3\n4\t5\t\n", "row 1, column 2: the cell is empty"),
        ('1\n""\n2\n', "row 2, column 1: the cell is empty"),
        ("1,2\n3,4,5\n6,7,8\n", "row 1, column 3: the row ends"),
        ("1,2\n3,4\n5,6,7\n", "row 3, column 3: '7'"),
        ("1,5;2\n3;x\n", "row 2, column 2: 'x'"),
        pytest.param("1,2\n" * 500 + "3,four\n", "row 501, column 2: 'four'", id="late"),
        ("% done;a\n;\n1.5;2\n3.5;4", "row 2, column 1: the cell is empty"),
        (",400,410\n#,1.5,2\ncost,,\nOslo,3,4\nRome,5,6", "row 3, column 2: the cell is empty"),
        ("day,a\nAll,NA\n2024-01-01,1\n2024-01-02,2", "row 2, column 2: 'NA'"),
        ("z\t\\N\na\t1\nb\t2", "row 1, column 2"),
        *((f"a;b\n{price};1\n{price};2", "row 2, column 1") for price in ("R$ 1,50", "CHF 1.50", "1,50 kr.")),
        ("k,a\nControl,\nRun 10,1\nRun 11,2", "row 2, column 2: the cell is empty"),
        ("a,b\n", "no rows of numbers"),
        ("date,a,b\n2024-01-01,,\n2024-01-02,1.0,0.5\n2024-01-03,1.0,2.0", "row 2, column 2: the cell is empty"),
        ("a,b\n1.5,\n2.0,", "row 2, column 2: the cell is empty"),
        ("a,b\n,1.5\n,2.0", "row 2, column 1: the cell is empty"),
        ("a b\n1.5 \n2.0 ", "row 2, column 2"),
        (NAMED.assign(e=np.nan).to_csv(), "row 3, column 5: the cell is empty"),
        ("a,b\n1.5,1.0\n,\n3.5,3.0", "row 3, column 1: the cell is empty"),
        ("a,b\n,\n3.5,3.0", "row 2, column 1: the cell is empty"),
        pytest.param("1;2\n" * 500 + ";\n3;4", "row 501, column 1: the cell is empty", id="late empty row"),
        pytest.param("a,1\n" * 500 + "% b,NA\n", "row 501, column 2: 'NA'", id="late marked row"),
        ('the,1,2\n"we,3,4\nit",7,8', "row 2, column 1: '\"we,3,4' could be a row"),
        ('"""",,\nand,1,2\nof,3,4', "row 1, column 2: the cell is empty"),
        ('Results\n,c0\n"""""",\nUS,\ntrue,', "the cell is empty"),
        ("k,a\nUS,1\n#N/A\nDE,2", "row 3, column 2: the row ends"),
        ('",",,\nand,1,2\nof,3,4', "row 1, column 2: the cell is empty"),
        ("k\ta\nand\t1\nof\t2\n% growth\t#N/A", "row 4, column 2: '#N/A'"),
        ("k\ta\nand\t1\nRun 7\t\nof\t2", "row 3, column 2: the cell is empty"),
        ("k,a\n5\nUS,1\nDE,2", "row 2, column 2: the row ends"),
        (",1,2\n3.5,4.5,5.5\n6.5,7.5,8.5", "row 1, column 1: the cell is empty"),
        ("2 2\n1 2 3 4\n5 6 7 8", "row 1, column 3: the row ends"),
        ("# a,b\n,1.5\n,2.0", "row 2, column 1: the cell is empty"),
        (",v,v\n,min,max\n2024-01,,\n2024-02,1,2\n2024-03,2,4", "row 3, column 2: the cell is empty"),
        ("Month,v\n2024Q1,trace\n2024Q2,1.5\n2024Q3,3", "row 2, column 2: 'trace'"),
        ("Date,a\n2024-01-01\n2024-01-02,1\n2024-01-03,3", "row 2, column 2: the row ends"),
        ("date,0.05,0.5\n2024-01-01,100.6,101\n2024-01-02,99,98", "could be a header or data"),
        ("k a b\nOslo  7\nRome 1 2\nBern 3 4", "row 2, column 3: the row ends"),
        ("age,a,b\nUnder 18,NA,NA\n18-24,1,2\n25-34,3,4", "row 2, column 2: 'NA'"),
        ("age,a,b\nUnder 18,,\n18-24,1,2\n25-34,3,4", "row 2, column 2: the cell is empty"),
        ("name;a;b\nOslo;36.01;\n1990;-46.3;-9.65", "row 2"),
        ("Name;Stadt;Preis\nAnna;Bern;12,50\nBen;Rom;7,25\nEva;Oslo;3,99", "set index to 2"),
        (",v,v\nyear,2021,2022\n0,1.5,2.5\n1,3.5,4.5\n2,1.5,2.5", "could be a header or data"),
        (",score,score\nAnn,1.0,2.0\nBob,,\nEve,3.0,4.0\nTom,5.0,6.0", "row 3, column 2: the cell is empty"),
        ("####,5\n2024-01-02,1\n2024-01-03,3", "could be a header or data"),
        ("3 2\nthe 1 2\nof 3 4", "counts 3 rows, but the file has 2"),
        ("%%MatrixMarket matrix coordinate real general\n3 2 2\n1 1 1.5\n3 2 5", "MatrixMarket"),
        *(
            (f"loss,n\n{cell},1\n{cell},2", f"row 2, column 1: '{cell}'")
            for cell in ("tensor(0.9)", "np.float64(1.5)", "1.2E-3 A", "1.5±0.1", "(1+2j)")
        ),
        ("Price,n\n$1.50,4\n$2.50,5\nfree,6", "row 2, column 1: '$1.50'"),
        ("Share,n\n1.5%,4\n2.5%,5\nlow,6", "row 2, column 1: '1.5%'"),
        pytest.param("".join(f"Gain {n}x,1\n" for n in range(150)) + "400.1,2\n" * 500, "settings", id="settings"),
    ],
)
def test_a_bad_cell_names_its_place(text, message):
    with pytest.raises(ContentError, match=re.escape(message)):
        parse(text)


@pytest.mark.parametrize(
    ("text", "option", "readings"),
    [
        ("0,1\n0.5,1.0\n", "header", {True: [[0.5, 1]], False: [[0, 1], [0.5, 1]]}),
        ("city,2023\nOslo,5\nRome,6\n", "header", {"true": [[5], [6]], "false": [[2023], [5], [6]]}),
        (" 0 1\n0 5 6\n1 7 8\n", "header", {True: [[5, 6], [7, 8]]}),
        (" c0 c1\n0 1.5 2\n1 3 4\n", "header", {True: [[1.5, 2], [3, 4]]}),
        ("V1 V2\n1 1.5 2\n2 3 4\n", "header", {True: [[1.5, 2], [3, 4]]}),
        ("a,b\n7,1.5,2\n3,3.0,4\n", "header", {True: [[1.5, 2], [3, 4]]}),
        ("1 234,5;6\n", "decimal", {",": [[1234.5, 6]]}),
        ("a,2\n3,4\n", "header", {True: [[3, 4]]}),
        ("1,234\t5\n", "decimal", {",": [[1.234, 5]], ".": [[1234, 5]]}),
        ("1.234;5\n", "decimal", {",": [[1234, 5]], ".": [[1.234, 5]]}),
        ("1.234,5;6\n", "decimal", {",": [[1234.5, 6]]}),
        ('"1,234.5",6\n', "decimal", {".": [[1234.5, 6]]}),
        ("1\N{NO-BREAK SPACE}234,5;6\n", "decimal", {",": [[1234.5, 6]]}),
        ("Oslo|1,5\nRome|2,5", "delimiter", {"|": [[1.5], [2.5]], ",": [[5], [5]]}),
        (",v,v\nk,p,q\n7,1.5,2\n9,3.5,4", "index", {True: [[1.5, 2], [3.5, 4]]}),
        ("Source:,Eurostat\nRegion,2020,2021\na,1.5,2\nb,3.5,4", "header", {True: [[1.5, 2], [3.5, 4]]}),
        (",x,x,y,y\nyear,2020,2021,2020,2021\na,1,2,3,4\nb,5,6,7,8", "header", {True: [[1, 2, 3, 4], [5, 6, 7, 8]]}),
        ("g,1,2,3\na,122,83,270\nb,94,76,144", "header", {True: [[122, 83, 270], [94, 76, 144]]}),
        ("g,1,2,3,4\na,3,1,4,2\nb,2,2,5,1", "header", {True: [[3, 1, 4, 2], [2, 2, 5, 1]]}),
        (",Dose,,\nGene,9,1,1\na,1.5,2.5,3\nb,4.5,5.5,6", "header", {True: [[1.5, 2.5, 3], [4.5, 5.5, 6]]}),
        ("k,p,q\ncity,x,y\nmonth,,\n1,1.5,2\n2,3.5,4", "index", {True: [[1.5, 2], [3.5, 4]]}),
        ("g,False,True\na,4,5\nb,6,7", "header", {True: [[4, 5], [6, 7]]}),
        ("Wert\n1,50E-03\n2,25E-03", "decimal", {",": [[0.0015], [0.00225]]}),
        ("x\n1,5\n2,5\n", "decimal", {",": [[1.5], [2.5]]}),
        ("1,05\n2,50\n", "delimiter", {",": [[1, 5], [2, 50]]}),
        ("1,5\n2\n3,5\n", "decimal", {",": [[1.5], [2], [3.5]]}),
        ("Weight (kg)\n1,5\n2,75", "decimal", {",": [[1.5], [2.75]]}),
        ("Body weight\n1,5\n2,75", "delimiter", {",": [[1, 5], [2, 75]]}),
        pytest.param("1,5\n" * 500 + "2,05", "decimal", {",": [[1.5]] * 500 + [[2.05]]}, id="late leading zero"),
        ("0,1,2\n7,4,9\n3,8,5", "header", {True: [[7, 4, 9], [3, 8, 5]], False: [[0, 1, 2], [7, 4, 9], [3, 8, 5]]}),
        ("sample,400,410\ns1,0.11,0.12\ns2,0.21,0.22", "header", {True: [[0.11, 0.12], [0.21, 0.22]]}),
        ("nm;400,5;410,5\ns1;11;12\ns2;21;22", "header", {True: [[11, 12], [21, 22]]}),
        ('"400","410"\n1,2\n', "header", {True: [[1, 2]]}),
        ("#tag,1,2\nfoo,3,4\nbar,5,6", "header", {True: [[3, 4], [5, 6]], False: [[1, 2], [3, 4], [5, 6]]}),
        ("% up, 3\nsales, 1\ncost, 7", "header", {False: [[3], [1], [7]]}),
        ("a b\n3 0.5 1\n7 0.7 2", "index", {True: [[0.5, 1], [0.7, 2]], False: [[3, 0.5, 1], [7, 0.7, 2]]}),
        ('"1" 0.5\n"2" 0.7', "index", {"true": [[0.5], [0.7]], "false": [[1, 0.5], [2, 0.7]]}),
        ("x\n1 0.5\n2 0.7", "header", {True: [[0.5], [0.7]]}),
        ("m,a\nsales,1\n# of units,3\ncost,7", "index", {True: [[1], [3], [7]]}),
        ("k,l,v\na,x,1\n#b,y,2", "index", {2: [[1], [2]], "2": [[1], [2]]}),
        (",,a,b\nx,1,81,93\nx,2,25,31", "index", {2: [[81, 93], [25, 31]]}),
        (" 0 1\n#ff0000 32 96\n#00ff00 42 51", "header", {True: [[32, 96], [42, 51]]}),
        (",,v\n0,0,1.5\n0,1,2.5", "index", {2: [[1.5], [2.5]]}),
        ("id,a\n5%,1\n1,2\n#3,4\n,5\nNA,6", "index", {True: [[1], [2], [4], [5], [6]]}),
        pytest.param("7,1.5\n" * 500 + "x,2", "index", {1: [[1.5]] * 500 + [[2]]}, id="late label"),
    ],
)
def test_two_readings_name_the_option_that_settles_them(text, option, readings):
    with pytest.raises(ContentError, match=f"set .*{option}"):
        parse(text)
    for value, expected in readings.items():
        assert parse(text, **{option: value}).tolist() == expected


@pytest.mark.parametrize("delimiter", ",;\t ")
@pytest.mark.parametrize("above", ["", "Results of the runs in March 2024\n", "Run 7\n\n", "# a, b; c\n"])
def test_random_matrices_survive_any_layout(delimiter, above):
    chance = np.random.default_rng(0)
    for _ in range(60):
        array = chance.integers(1, 10 ** chance.integers(1, 5), chance.integers(3, 6, 2)) * chance.choice([1, -1 / 7])
        frame = pd.DataFrame(array).add_prefix("c")
        header = chance.random() < 0.5
        text = frame.to_csv(sep=delimiter, header=header, index=header and delimiter != " ")
        np.testing.assert_array_equal(parse(above + text), array, err_msg=text)


def test_any_jumble_of_cells_is_read_or_refused():
    chance = np.random.default_rng(0)
    pieces = [*'01a#%,,,;\t  \n\n\n"-', "1.5", "1,5", "Run x", "# ", "NA", "#N/A", "2 2\n", "2024-01", "\r\n"]
    choices = [{}, {}, {"header": True}, {"header": False}, {"index": 1}, {"index": 2}, {"delimiter": "space"}]
    read = 0
    for _ in range(5000):
        text = "".join(chance.choice(pieces, chance.integers(1, 14)))
        with suppress(FormatError):
            read += parse(text, **choices[chance.integers(len(choices))]).ndim == 2
    assert read > 100


def test_pairs_of_integers_have_a_note():
    assert parse("1,5\n2,75").shape == (2, 2)
    assert "decimal" in document("1,5\n2,75").notes[-1]


def test_a_code_page_keeps_its_thousands():
    assert parse("1\N{NO-BREAK SPACE}234,5;6".encode("cp1252"), decimal=",").tolist() == [[1234.5, 6]]


def test_an_index_must_leave_numbers():
    with pytest.raises(ContentError, match="index leaves none of the 2 columns"):
        parse("1,2\n3,4", index=2)


def test_a_tsv_name_makes_commas_decimal():
    assert read(b"1,5\n2,5\n", max_bytes=LIMIT, hint="a.tsv").value.shape == (2, 1)


def test_rounded_integers_name_their_place():
    with pytest.raises(DTypeError, match=r"row 2, column 2: 9007199254740993 .*input_dtype.* such as int64$"):
        parse("a,b\n1,9007199254740993\n")


def test_a_number_past_float64_is_not_sent_to_float64():
    with pytest.raises(DTypeError, match="1e400 does not fit float64; no input_dtype holds it"):
        parse("1e400,2\n")


@pytest.mark.parametrize(
    "options",
    [{"header": 0}, {"header": "maybe"}, {"delimiter": "ab"}, {"delimiter": "1"}, {"decimal": []}]
    + [{"index": index} for index in (-1, 1.5, "name", [0], 10**30)],
)
def test_bad_options(options):
    with pytest.raises(ArgumentError, match=next(iter(options))):
        CsvOptions.parse(**options)
