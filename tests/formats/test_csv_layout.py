"""Which lines of a CSV file are titles or names, and which columns are labels."""

import numpy as np
import pandas as pd
import pytest

from shunter._errors import ContentError
from tests.formats.test_csv import document, parse


@pytest.mark.parametrize("delimiter", ",;\t")
def test_labels_that_look_like_comments_keep_their_rows(delimiter):
    labels = ["#", "the", "%", "##ing", "####", "#1", "of", "%d"]
    array = np.random.default_rng(0).standard_normal((len(labels), 3))
    np.testing.assert_array_equal(parse(pd.DataFrame(array, labels).to_csv(sep=delimiter) + "# the end\n"), array)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('the 1 2\n"we 3 4\nof 5 6\n"it 7 8\nand 9 10', [[1, 2], [3, 4], [5, 6], [7, 8], [9, 10]]),
        ('the\t1\n"\t3\nof\t5\n"\t7', [[1], [3], [5], [7]]),
        ("the 1 2\n, 3 4\n. 5 6", [[1, 2], [3, 4], [5, 6]]),
        ("# 1 2\n. . . 3 4\n1990 5 6\nthe 7 8\nof 9 10", [[1, 2], [3, 4], [5, 6], [7, 8], [9, 10]]),
        ("2 2\nthe 1 2\nof 3 4", [[1, 2], [3, 4]]),
        ("2 2\n17 1 2 \n</s> 3 4 \n", [[1, 2], [3, 4]]),
        ("2 2\nthe 1 2\n. . . 3 4", [[1, 2], [3, 4]]),
        ("2 1\nthe 1\nof 3", [[1], [3]]),
        ("country,a\nUS,1\nNA,3\nDE,5", [[1], [3], [5]]),
        ("file,a\n001.jpg,1\n002.jpg,3", [[1], [3]]),
        ("day,a\n19-Sep-03,1\n20-Sep-03,3", [[1], [3]]),
        ("metric,a\nsales,1\n% growth,3\ncost,7", [[1], [3], [7]]),
        ("tag,a\n#love,1\n#art,3", [[1], [3]]),
        ("tag;a\n#love;1\n#art;3", [[1], [3]]),
        (",a\n#ff0000,1", [[1]]),
        (",a\nthe,26\n;,87", [[26], [87]]),
        ('"a" "b"\n"3" 0.5 1\n"7" 0.7 2', [[0.5, 1], [0.7, 2]]),
        ('"";"x"\n"a";1,5\n"b";2,5', [[1.5], [2.5]]),
        ("k,1st,2nd\nUS,81,93\nDE,25,31", [[81, 93], [25, 31]]),
        (",0.25,0.5\nUS,32,96\nDE,42,51", [[32, 96], [42, 51]]),
        (",a,1,2\nUS,3,4,5\nDE,6,7,8", [[3, 4, 5], [6, 7, 8]]),
        ("#ff0000 32 96\n#00ff00 42 51", [[32, 96], [42, 51]]),
        ("Run 1\t5\nRun 2\t6", [[5], [6]]),
    ],
)
def test_labels_of_any_text_keep_their_rows(text, expected):
    assert parse(text).tolist() == expected


@pytest.mark.parametrize("text", ["# a,b\n1,2\n3,4", "# a b\n1 2\n3 4", "# a b\n1,2\n3,4", "# note\n0,1\n1,2\n3,4"])
def test_a_comment_may_be_the_header(text):
    assert parse(text, header=True).tolist() == [[1, 2], [3, 4]]


@pytest.mark.parametrize(
    "text",
    [
        'Results\n"Sales, 2024";;\nname;400;410\na;1;2\nb;3;4',
        '"Sales, 2024";;\n;400;410\n7;1;2\n9;3;4',
        "Results of run 3\n\t400\t410\n1\t1\t2\n2\t3\t4",
        "# made by a script\n400,410\n1,2\n3,4",
    ],
)
def test_a_title_is_not_taken_for_a_header_of_numbers(text):
    assert parse(text, header=True).tolist() == [[1, 2], [3, 4]]


@pytest.mark.parametrize(
    "text", ["# made by a script\n0\n6\n24", "Results of run 3\nname;400\nUS;30\nDE;85", "Run 7\n0 1\n1.5 2\n3 4"]
)
def test_a_title_and_the_numbers_below_it_could_each_be_the_header(text):
    with pytest.raises(ContentError, match=r"row 2 .* delete the line above it"):
        parse(text, header=True)
    assert len(parse(text.partition("\n")[2], header=True)) == 2


DAYS = "2024-01-01,1.5,2.5\n2024-01-02,3.5,4.5\n"
CITIES = "Oslo,1.5,2.5\nRome,3.5,4.5\n"


@pytest.mark.parametrize(
    ("text", "header"),
    [
        ("# GDP per capita\ncountry,2021,2022\n" + CITIES, True),
        ("# GDP per capita\n,0,1\n" + CITIES, None),
        ("# Source: NOAA\n0,1\n1.5,2.5\n3.5,4.5", True),
        ("# Source: NOAA\n450 550\n1.5 2.5\n3.5 4.5", True),
        ("Prices,,\n" + DAYS, None),
        ("Prices,,\n,,\n" + DAYS, None),
        ("Prices,,\n" + CITIES, True),
        ('"",0,1\n"a",1.5,2.5\n"b",3.5,4.5', None),
        ("#gain,2,1\n#rate,100,1\n" + DAYS, None),
        (",p,p\nyear,2020,2021\n" + CITIES, True),
        ('"Source","WDI"\n\ncountry,2021,2022\n' + CITIES, True),
        (",x,x\n,mean,max\ncity,,\n" + CITIES, None),
        (",a,a\nk,x,y\ncity,,\n" + CITIES, None),
        ("Price,Close,High\nTicker,AAPL,AAPL\nMonth,,\n2024-01,1.5,2.5\n2024-02,3.5,4.5", None),
        ("date,0.05,0.5\n" + DAYS, True),
        (",x,y\n,mean,max\ncity,,\n" + CITIES, None),
        ("Price,Close,High\nTicker,AAPL,AAPL\nDate,,\n" + DAYS, None),
        ("Device,X1\nRate,1000\nday,x,y\n" + DAYS, None),
        (",2020,2021\n,a,b\n" + CITIES, None),
        (",a,b\n,s,1\n" + CITIES, None),
        ("Item,10%,50%\n" + CITIES, None),
        (",Year,\n,2020,2021\n" + CITIES, None),
        (",Sales,\nRegion,2020,2021\n" + CITIES, True),
        (",False,True\n" + CITIES, None),
        ('"","0.5","1.5"\n"1",1.5,2.5\n"2",3.5,4.5', None),
        ("# rows: 2\n# columns: 2\n 1.5 2.5\n 3.5 4.5", None),
        ("Operator: Bob\nx, y\n1.5, 2.5\n3.5, 4.5", None),
        ("Price,Close,High\nTicker,AAPL,AAPL\ncity,,\n" + CITIES, None),
        (",sum,sum\n,v,v\n,x,y\ncity,,\n" + CITIES, None),
        (",sum,sum\n,v,v\n,x,y\nid,,\n7,1.5,2.5\n9,3.5,4.5", None),
        ("day,x,y\nyyyy-mm-dd,,\n" + DAYS, None),
        ("All,1.5,2.5\n2022-23,3.5,4.5", None),
        (",-10,10\n" + CITIES, None),
    ],
)
def test_lines_above_the_names_or_rows_are_skipped(text, header):
    assert parse(text, header=header).tolist() == [[1.5, 2.5], [3.5, 4.5]]


@pytest.mark.parametrize("row", ["2023-12-31,closed,closed\n" + DAYS, "Bern,ND,<LOD\n" + CITIES])
def test_a_row_of_failed_values_is_no_second_header(row):
    with pytest.raises(ContentError, match="row 2, column 2"):
        parse("k,a,b\n" + row)


def test_a_token_in_brackets_is_no_json():
    assert parse("[PAD] 0.1 0.2\nthe 0.3 0.4").tolist() == [[0.1, 0.2], [0.3, 0.4]]


def test_a_missing_value_under_a_commented_header_is_no_corner():
    with pytest.raises(ContentError, match="row 2, column 1: the cell is empty"):
        parse("# a,b\n,37\n26,76", header=True)


@pytest.mark.parametrize(
    "text",
    [
        "name b c\nsales 67.0 \nUS 3.0 54.0",
        " b c\nOslo  6\nUS 3 5",
        "Run 3, March 2024\n\nname 400 410\nof 63 31\nto 1 12",
    ],
)
def test_header_takes_no_line_that_is_too_short_or_too_long(text):
    with pytest.raises(ContentError, match=r"row [12]"):
        parse(text, header=True)


def test_a_decimal_comma_after_words_is_no_delimiter():
    text = "Anna Bern 12,50\nBen Rom 7,25\nEva Oslo 3,99"
    with pytest.raises(ContentError):
        parse(text, decimal=",")
    assert parse(text, decimal=",", index=2).tolist() == [[12.5], [7.25], [3.99]]


@pytest.mark.parametrize(
    "above",
    [
        ",Sensor A,\ntime,x,y\n(s),,",
        "Sample,Steel,batch A\nLength,50,\nWidth,10,\nTime,Force,Strain",
        "Source,CH1,CH2\nProbe,10,\nSecond,Volt,Volt",
    ],
)
def test_an_instruments_preamble_costs_no_column(above):
    assert parse(above + "\n0.5,1,2\n1.5,3,4").tolist() == [[0.5, 1, 2], [1.5, 3, 4]]


@pytest.mark.parametrize("units", [",-,-", "date,1/s,1/s", "Height,2m,10m"])
def test_units_above_dates_are_skipped(units):
    assert parse(f"date,a,b\n{units}\n2024-01-01,1,2\n2024-01-02,3,4").tolist() == [[1, 2], [3, 4]]


@pytest.mark.parametrize("header", ["gene,count", ",count", "gene,Sample 1"])
@pytest.mark.parametrize("label", ["A1BG|1", "chr1|A|100", "k__Bac;p__F0;0"])
def test_a_header_of_commas_keeps_other_marks_in_the_labels(header, label):
    assert parse(f"{header}\n{label},80\nx{label},58\ny{label},86").tolist() == [[80], [58], [86]]


def test_a_comma_in_the_title_does_not_split_decimal_commas():
    text = "Preis,EUR\na;1,5\nb;2,25\nc;3,75"
    with pytest.raises(ContentError, match="set delimiter"):
        parse(text)
    assert parse(text, delimiter=";").tolist() == [[1.5], [2.25], [3.75]]


def test_a_heading_that_is_merged_downwards_names_its_column():
    text = "Time,Position,,Velocity,\n,x,y,x,y\n0.5,2,3,1,1\n1.5,5,6,2,2"
    assert parse(text).tolist() == [[0.5, 2, 3, 1, 1], [1.5, 5, 6, 2, 2]]


def test_rs_lone_name_costs_no_row():
    text = '"cost, net"\n"Bern"\t0\n"Oslo"\t80\n"Rome"\t65\n'
    assert parse(text).tolist() == parse(text, header=True).tolist() == [[0], [80], [65]]


def test_an_octave_file_must_hold_the_rows_of_one_matrix():
    created, matrix = "# Created by Octave 9.2.0\n", "# name: a\n# type: matrix\n# rows: 2\n# columns: 1\n 1\n 2\n\n\n"
    assert parse(created + matrix).tolist() == parse(matrix.replace("\n", "\r\n")).tolist() == [[1], [2]]
    for body in (
        matrix + matrix.replace("name: a", "name: b"),
        matrix.replace("type: matrix", "type: diagonal matrix"),
        "# name: r\n# type: double_range\n# base, limit, increment\n0 10 2\n",
        "# name: s\n# type: sparse matrix\n# nnz: 1\n# rows: 2\n# columns: 2\n1 2 5\n",
        "# name: c\n# type: int32 matrix\n# ndims: 2\n 2 1\n  1\n  2\n",
    ):
        with pytest.raises(ContentError, match="csvwrite"):
            parse(created + body)


def test_a_pivot_tables_index_of_numbers_is_no_data():
    rows = pd.DataFrame({"id": [7, 7, 9, 9], "k": [*"xyxy"], "v": [1.5, 2.5, 3.5, 4.5]})
    text = rows.pivot_table(index="id", columns="k", values=["v"]).to_csv()
    assert parse(text).tolist() == parse(text, header=True).tolist() == [[1.5, 2.5], [3.5, 4.5]]


def test_a_label_beside_numbers_is_not_taken_for_the_header():
    with pytest.raises(ContentError, match="set index to 1"):
        parse('"error"\n"</s>"\t88\n"nan"\t32', header=True)


def test_a_header_costs_no_row_of_decimal_commas():
    with pytest.raises(ContentError, match="decimal"):
        parse("Weight (kg)\n1,5\n2,75", header=True)


def test_a_row_of_totals_is_data_with_a_note():
    assert parse("k,v\na,1\nb,2\nGrand Total,3\n").shape == (3, 1)
    assert "total" in document("k,v\na,1\nb,2\nGrand Total,3\n").notes[-1]
