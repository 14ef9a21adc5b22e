import pytest

from berth_core.errors import InputError
from berth_core.syntax.csv_tables import read_table


def read(content):
    rows = read_table(content, "t.csv", ("name", "cpu_milli"), required=["name"], aliases={"sn": "name"})
    return [(row.text("name"), row.integer("cpu_milli")) for row in rows]


@pytest.mark.parametrize(
    "content",
    [
        pytest.param(b"name,cpu_milli\na,1\nb,2", id="plain"),
        pytest.param("name\tcpu_milli\r\na\t1\r\nb\t2\r\n".encode("utf-16"), id="unicode text from a spreadsheet"),
        pytest.param(b"\xef\xbb\xbfsep=;\nSN ; CPU Milli\na;1,0\n;\n\nb;2\n", id="european spreadsheet"),
        pytest.param(b'Our fleet, in May\n\nname,cpu_milli,\n"a", "1",\n# spare\nb,2.0,\n', id="title and comment"),
        pytest.param(b"name,cpu_milli\na,1.00E+00\nb,2.00E+00\n", id="exact scientific numbers"),
        pytest.param(b",name,cpu_milli\n0,a,1\n1,b,2\n", id="numbered rows"),
        pytest.param(b"name,cpu_milli\na,1\nname,cpu_milli\nb,2\n", id="joined files"),
    ],
)
def test_a_table_reads_the_same_however_it_was_saved(content):
    assert read(content) == [("a", 1), ("b", 2)]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "no header row"),
        (b"name,cpu_mili\n", 'line 1: unknown column "cpu_mili"; did you mean "cpu_milli"'),
        (b"name,sn\n", 'the column "sn" repeats "name"'),
        (b"cpu_milli\n", 'the column "name" is missing'),
        (b"name,cpu_milli\n\na,4.000\n", 'line 3: cpu_milli is "4.000"; write a whole number'),
        (b"name,cpu_milli\na,2.6214E+05\n", "in plain digits"),
        (b"name,cpu_milli\na,-1\n", 'cpu_milli is "-1"'),
        (b"name,cpu_milli\na\n", "cpu_milli is empty"),
        (b"name,cpu_milli\na,4,000\n", 'line 2: "000" has no column heading'),
        (b'name,cpu_milli\n"a,1\nb,2\n', "line 2: .* every quote is closed"),
    ],
)
def test_errors_name_the_place_and_the_remedy(content, message):
    with pytest.raises(InputError, match=f"^t.csv.*{message}"):
        read(content)


def test_a_column_of_notes_is_skipped():
    (row,) = read_table(b'name,Remarks,gpu\na,"new, in rack 4",2\n', "f.csv", ("name", "gpu"))
    assert (row.text("name"), row.integer("gpu")) == ("a", 2)
