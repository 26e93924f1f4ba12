"""A table's file gives its rows, all of them and no others, or an error that names the cause."""

import csv
import gzip
import io

import openpyxl
import pytest

from fl_chain import InputError, Schema, load_data
from fl_chain.learning.data.options import ReadOptions
from fl_chain.learning.data.source import read_source, read_unlabelled

HEADER = "ward,age,outcome\n"
BODY = "Genève,30.5,well\nZürich,41,ill\nZürich,52,well\nGenève,1.125,ill\n"
ROWS = [
    ("Genève", 30.5, "well"),
    ("Zürich", 41, "ill"),
    ("Zürich", 52, "well"),
    ("Genève", 1.125, "ill"),
]


def saved(folder, content, name="a.csv"):
    (path := folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def read(path, **options):
    notes = []
    table = read_source(path, "outcome", [], ReadOptions(**options), notes)[0].inputs
    wards, outcomes = (
        [t.values[c] for c in t.codes] for t in map(table.texts, ["ward", "outcome"])
    )
    return list(zip(wards, table.numbers("age").tolist(), outcomes, strict=True)), " ".join(notes)


@pytest.mark.parametrize("encoding", ["windows-1252", "utf-16", "utf-16-le"])
def test_another_encoding_is_read_once_it_is_named(tmp_path, encoding):
    path = saved(tmp_path, (HEADER + BODY).encode(encoding))
    with pytest.raises(InputError, match=r"set data\.encoding"):
        read(path)
    assert read(path, encoding=encoding) == (ROWS, "")
    schema = Schema(label="y", features=[{"name": "ward", "values": ["Zürich"]}])
    with pytest.warns(UserWarning, match="'Genève' in the column 'ward', which the schema lacks"):
        assert schema.inputs(path, encoding=encoding).tolist() == [[0], [1], [1], [0]]


def test_a_wrong_encoding_is_refused(tmp_path):
    path = saved(tmp_path, (HEADER + BODY).encode("utf-16"))
    with pytest.raises(InputError, match="NUL characters"):
        read(path, encoding="windows-1252")
    with pytest.raises(InputError, match=r"data\.encoding cannot be 'zip'"):
        load_data(path, encoding="zip")


def test_a_packed_table(tmp_path):
    packed = gzip.compress((HEADER + BODY).encode())
    assert read(saved(tmp_path, packed, "a.CSV.gz")) == (ROWS, "")
    with pytest.raises(InputError, match=r"cannot read .* ended"):
        read(saved(tmp_path, packed[:-9], "a.csv.gz"))


def test_a_workbook(tmp_path):
    book, path = openpyxl.Workbook(), tmp_path / "a.xlsx"
    for row in [["Patients"], [], ["ward", "age", "outcome"], *ROWS]:
        book.active.append([None, *row])
    book.create_sheet("Empty")
    book.save(path)
    assert read(path)[0] == read(path, decimal=",")[0] == ROWS

    book.create_sheet("Codebook").append(["age", "in years"])
    book.active["C5"] = "#DIV/0!"
    book.save(path)
    with pytest.raises(InputError, match=r"set data\.sheet .*: Sheet, Empty, Codebook"):
        read(path)
    with pytest.raises(InputError, match=r"row 5 of .* has '#DIV/0!' in the column 'age'"):
        read(path, sheet="sheet")
    with pytest.raises(InputError, match="is no workbook"):
        read(saved(tmp_path, HEADER, "b.xlsx"))


def test_a_table_without_a_header(tmp_path):
    assert read(saved(tmp_path, BODY), columns=("ward", "age", "outcome")) == (ROWS, "")
    for label in ("outcome", "1", None):
        with pytest.raises(InputError, match=r"no header.* data\.columns"):
            load_data(saved(tmp_path, "40,1,?,0\n41,1,7,1\n" * 9), label=label)
    data = load_data(saved(tmp_path, "0,1\n" + "40,1\n41,0\n" * 9), label=1, clients=3)
    assert data.schema.columns == ["0"]


@pytest.mark.parametrize(
    ("text", "count", "note"),
    [
        (f"\ufeff{HEADER}{BODY}\ufeff{HEADER}{BODY}", 2, ""),
        (f'{HEADER}{BODY}"WARD", Age ,Outcome\n{BODY}', 2, ""),
        (f"{HEADER}{BODY}Total,124.625,ill\n", 1, "1 rows of totals, first row 6"),
        (f"{HEADER}{BODY}Summe,124.625,ill\n", 1, "1 rows of totals, first row 6"),
        (f"{HEADER}{BODY}Mean,31.2,ill\n", 1, "1 rows of totals"),
        (HEADER + f"{BODY}Subtotal,124.625,x\n" * 2 + "Total,249.25,x", 2, "3 rows of totals"),
        (f"Title\n{HEADER}{BODY}", 1, "1 rows above the header"),
        (f"{HEADER}{BODY}The end\n", 1, "1 rows of one cell, first row 6"),
        (f"{HEADER}{BODY},,The end\n", 1, "1 rows of one cell, first row 6"),
        (HEADER + BODY.replace("well", "well,,"), 1, ""),
        (HEADER.replace("\n", ",\n") + BODY, 1, ""),
        (HEADER + BODY.replace("well", ' "well"'), 1, ""),
    ],
)
def test_only_examples_become_rows(tmp_path, text, count, note):
    rows, notes = read(saved(tmp_path, text))
    assert (rows, bool(notes)) == (ROWS * count, bool(note))
    assert note in notes


def test_total_may_be_a_category(tmp_path):
    rows, notes = read(saved(tmp_path, HEADER + BODY.replace("Genève", "total")))
    assert ([row[0] for row in rows], notes) == (["total", "Zürich", "Zürich", "total"], "")
    text = HEADER + "good,2020,ill\npoor,2020,ill\n" + "average,2020,well\n" * 3
    assert len(read(saved(tmp_path, text))[0]) == 5


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        ('"a,1,ill\nb,2,ill\n"c,3,ill\n', "row 6 .* stray quote"),
        ('",1,ill\n",2,ill\n', "row 6 .* stray quote"),
        ('a,1,"ill\n\nb,2,ill"\n', "row 6 .* stray quote"),
        ('a,1,"ill\nb,2,ill\n', "row 6 .* stray quote"),
        ('a,"1,ill\nb,2,ill\n', "row 6 .* stray quote"),
        ('"a\nb",1,ill\nc,2\n', "row 8 .* has 2 cells, but its header has 3"),
        ("age,ward,outcome\n1,a,ill\n", "row 6 .* header with the columns in another order"),
    ],
)
def test_rows_that_would_be_lost_or_misread_are_named(tmp_path, rows, cause):
    with pytest.raises(InputError, match=cause):
        read(saved(tmp_path, HEADER + BODY + rows))


def test_whatever_a_csv_writer_saves_is_read_back_with_its_lines(tmp_path, rng):
    cells = ["", "a", 'b"c', "d, e", "f;g", "h\ni", "j\n\nk", 'l, "m"', "n\to"]
    for separator in ",;\t|" * 10:
        rows = [[f"r{n}", *map(str, rng.choice(cells, 2)), "x"] for n in range(8)]
        text, lines = io.StringIO(), []
        quoting = int(rng.choice([csv.QUOTE_ALL, csv.QUOTE_MINIMAL]))
        for row in [list("abcd"), *rows]:
            lines.append(str(text.getvalue().count("\n") + 1))
            csv.writer(text, delimiter=separator, quoting=quoting).writerow(row)
        source = read_unlabelled(saved(tmp_path, text.getvalue()), list("abcd"), ReadOptions(), [])
        columns = [c.fill_null("").to_pylist() for c in source.inputs.sheet.cells.values()]
        assert list(map(list, zip(*columns, strict=True))) == rows
        assert source.ids() == ("row", lines[1:])


def test_a_row_to_predict_for_needs_only_one_cell(tmp_path):
    path = saved(tmp_path, HEADER + ",30,\neast,,\n,,\nNA,NA,NA\n")
    assert read_unlabelled(path, ["age"], ReadOptions(), []).ids() == ("row", ["2", "3", "5"])
    path = saved(tmp_path, HEADER + ",-,\n" + BODY)
    with pytest.warns(UserWarning, match="skipped 1 rows with no value, first row 2"):
        assert len(Schema(label="y", features=[{"name": "age"}]).inputs(path)) == 4


def test_a_folder_of_tables_names_what_is_not_read(tmp_path):
    for name in ("a.csv", "b.csv", "c.tsv", "d.txt", "codebook.xlsx", "~$codebook.xlsx"):
        saved(tmp_path, HEADER + BODY, name)
    data = load_data(tmp_path, label="outcome")
    assert (len(data.clients), data.notes) == (3, [f"{tmp_path}: left out codebook.xlsx, d.txt"])
