import gzip

import pytest

from reflectgym import InputError
from reflectgym.io.tables import read_table

ROWS = [{"id": "007", "price": "1.10", "note": "NA"}, {"id": "8", "price": "2", "note": "a, b; c"}]


def read(tmp_path, text, required=()):
    (tmp_path / "table.csv.gz").write_bytes(gzip.compress(text.encode()))
    return read_table(tmp_path / "table.csv.gz", required)


@pytest.mark.parametrize("required", [(), ("id", "note")])
@pytest.mark.parametrize(
    "text",
    [
        'id,price,note\n007,1.10,NA\n8,2,"a, b; c"',
        '\ufeffsep=;\r\nid;price;note\r\n007;1.10;NA\r\n8;2;"a, b; c"\r\n',
        "Prices\n\nid\tprice\tnote\n007\t1.10\tNA\n\t\t\n8\t2\ta, b; c\n",
        'Prices,,,\n,,,\nid,price,note,\n007,1.10,NA,\n8,2,"a, b; c",\n',
        'id, price, note\n007, 1.10, NA\n8, 2, "a, b; c"\n',
        'id,price,note\n007,1.10,NA\nid,price,note\n8,2,"a, b; c"\n',
    ],
)
def test_however_it_was_saved_cells_stay_the_same_text(tmp_path, text, required):
    assert read(tmp_path, text, required) == ROWS


def test_required_columns_are_keyed_as_asked(tmp_path):
    assert read(tmp_path, "QUESTION ;Other\nWhy?;x", ["question"]) == [{"question": "Why?", "Other": "x"}]


def test_a_cell_keeps_its_spaces_and_lines(tmp_path):
    long = "x" * 200_000
    assert read(tmp_path, f'a,b,c\n one ,"two\n\nthree",{long}') == [
        {"a": " one ", "b": "two\n\nthree", "c": long}
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no rows"),
        ("a,c\n1,2", "no column named b"),
        ("a,b,B\n1,2,3", "two columns named b"),
        ("a,b\n1,2\n1,2,3", "Line 3 .* 3 cells"),
        ("a,b\n1,2\nTotal", "Line 3 .* 1 cells"),
        ('a,b\n1,"open\n3,4', "Line 2 .* quote"),
    ],
)
def test_a_faulty_table_is_refused(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, text, ["a", "b"])


@pytest.mark.parametrize("text", ["a,b\n1,2,3\n4,5,6", "a;b;c\n1,5;2,5\n3,5;4,5", "a,b\n1,2\n3,4,5"])
def test_ragged_rows_are_never_read_under_another_header(tmp_path, text):
    with pytest.raises(InputError, match="cells"):
        read(tmp_path, text)
