import gzip
import multiprocessing

import numpy as np
import pytest
from numpy.testing import assert_array_equal, assert_equal

import fitkit as fk
from fitkit.data.readers.text import table


@pytest.fixture(params=[0, 200], ids=["by block", "by cell"])
def read_text_table(tmp_path, monkeypatch, request):
    monkeypatch.setattr(table, "_MIN_BLOCK_PARSER_LINES", request.param)

    def read_text_table(text, /, **options):
        path = tmp_path / "table.csv"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        data = fk.Dataset.read(path, **options)
        return {name: data[name].tolist() for name in data}

    return read_text_table


EXPECTED_COLUMNS = {"x": [1.5, -3.0], "y": [2.0, 4000.25]}


@pytest.mark.parametrize(
    "text",
    [
        "x,y\n1.5,2\n-3,4000.25\n",
        "x,y\r\n1.5,2\r\n-3,4000.25",
        "x,y\r1.5,2\r-3,4000.25\r",
        "\ufeffx,y\n1.5,2\n-3,4000.25\n",
        " x , y \n 1.5 , 2 \n-3, 4000.25\n",
        "x;y\n1,5;2\n-3;4000,25\n",
        "x;y\n1,5;2\n−3;4.000,25\n",
        "sep=;\nx;y\n1,5;2\n-3;4 000,25\n",
        "x\ty\n1,5\t2\n-3\t4000,25\n",
        '"x","y"\n"1,5","2"\n"-3","4000,25"\n',
        'x,y\n1.5,2\n-3,"4,000.25"\n',
        "x,y,\n1.5,2,\n-3,4000.25,\n",
        "Muon run, May\n\nx,y\n1.5,2\n\n,\n-3,4000.25\n\n",
        "Calibration of the scale,\nx,y\n1.5,2\n-3,4000.25\n",
        "# made by a script\nx,y\n1.5,2 # noisy\n# 7,8\n-3,4000.25\n# end",
        "x,y\n[m],[s]\n1.5,2\n-3,4000.25\n",
        "x,y\n-,-\n1.5,2\n-3,4000.25\n",
        "x,y\n1.5,2\nx,y\n-3,4000.25\n",
        "# x y\n1.5e0 2\n-3.0D+00\t4000.25\n",
        "# x y\n# [m] [s]\n1.5 2\n-3 4000.25\n",
        "   x    y\n---- ----\n 1.5    2\n  -3 4000.25\n",
        "| x | y |\n|---|---|\n| 1.5 | 2 |\n| -3 | 4000.25 |\n",
    ],
)
def test_reader_parses_format_variants(read_text_table, text):
    assert read_text_table(text) == EXPECTED_COLUMNS


@pytest.mark.parametrize(
    ("text", "message", "options"),
    [
        ("x,y\n1.5,2\n-3,4000.25\nsum,4002.25\n", "line 4.*'sum'.*footer=", {"footer": 1}),
        ("% x y\n1.5 2\n-3 4000.25\n", "line 1.*comment='%'", {"comment": "%"}),
        ("Muon data\nx y\n1.5 2\n-3 4000.25\n", "lines 1 and 2.*header=2", {"header": 2}),
        ("x,y\nm,s\n1.5,2\n-3,4000.25\n", "skip=2 and names", {"skip": 2, "names": ["x", "y"]}),
        ("x y z\n1.5 2\n-3 4000.25\n", "line 1 has 3 cells", {"header": 1, "names": ["x", "y"]}),
        ("x\ty\n1,500\t2\n-3\t4000\n", "line 2.*'1,500'.*decimal=','", None),
        ("x,y\n1.5,2\n-3,4000.25\n".encode("utf-16"), "encoding='utf-16'", {"encoding": "utf-16"}),
        ("# µ\nx,y\n1.5,2\n-3,4000.25\n".encode("cp1252"), "encoding=", {"encoding": "cp1252"}),
        ("x,y\n1,2\n3", "line 3 has 1 cells", None),
        ("x,y\n1,2\n3\n4\n", "line 2.*complete the other lines", None),
        ("x,y\n1,2\n3,4,5\n6,7\n", "line 3 has 3 cells", None),
        ("x,y\n1,2\n3,4o\n5,6\n", "line 3.*'4o' in column 'y'", None),
        ("x,y\n1,2\n3,#DIV/0!\n", "line 3.*#DIV/0!", None),
        ("x;y\n1,5;2\n2.5;3\n", "line 3.*decimal mark", None),
        ('x,t\n1,"a\n2,b\n', "line 2.*never closed", None),
        ("x, y\n1, 2\n3,3, 4\n5, 6\n", "line 3 has 3 cells", None),
        ("1,5;2,5\n3,5;4;4,5\n5,5;6,5\n", "line 2 has 3 cells", None),
        ("x,x\n1,2\n", "2 columns are called 'x'", None),
        ("\n# nothing\n", "no table", None),
    ],
)
def test_ambiguity_error_names_file_line_and_option(read_text_table, text, message, options):
    with pytest.raises(fk.InputError, match=rf"table\.csv: .*{message}"):
        read_text_table(text)
    if options:
        assert read_text_table(text, **options) == EXPECTED_COLUMNS


def test_reader_infers_column_types(read_text_table):
    text = 't,n,ok,note\n1700000000123456789,,True,"a, b"\n1700000000123456790,NA,false,"c\nd"\n3,2,TRUE,\n'
    expected = {"n": [np.nan, np.nan, 2], "ok": [1, 0, 1], "note": ["a, b", "c\nd", ""]}
    columns = read_text_table(text)
    assert columns.pop("t") == [1700000000123456789, 1700000000123456790, 3]
    assert_equal(columns, expected)
    assert_equal(
        read_text_table("x,y\n007,-999\n8,-999.0\n", text="x", missing=-999),
        {"x": ["007", "8"], "y": [np.nan] * 2},
    )


def test_reader_infers_column_names(read_text_table):
    assert read_text_table("1 2\n3 4\n") == {"column0": [1, 3], "column1": [2, 4]}
    assert read_text_table("0,5;e;e\n1,5;e;K\n")["column0"] == [0.5, 1.5]
    for start in ("", "# "):
        assert list(read_text_table(start + "m [GeV]  t (s)\n1 2\n3 4\n")) == ["m [GeV]", "t (s)"]
    assert read_text_table("x,y\n") == {"x": [], "y": []}


def test_reader_validates_only_selected_columns(read_text_table):
    assert read_text_table("x,y\n1,2\n3,oops\n5,6\n", columns=[fk.Observable("x")]) == {"x": [1, 3, 5]}
    with pytest.raises(fk.InputError, match="Did you mean 'mass'"):
        read_text_table("mass\n1\n", columns="Mass")


@pytest.mark.parametrize("options", [{"sep": ","}, {"delimiter": ",,"}, {"header": 0}, {"skip": -1}])
def test_reader_rejects_invalid_options(read_text_table, options):
    with pytest.raises(fk.InputError, match="option"):
        read_text_table("x\n1\n", **options)


def test_reader_decompresses_gzip_and_reports_missing_file(tmp_path):
    (tmp_path / "a.csv.gz").write_bytes(gzip.compress(b"x,w\n1,2\n"))
    assert_array_equal(fk.Dataset.read(tmp_path / "a.csv.gz", columns="x", weights="w").weights, [2])
    with pytest.raises(FileNotFoundError):
        fk.Dataset.read(tmp_path / "b.csv")


def generate_random_table(rng):
    """Return the lines, data rows, expected columns, BOM and newline of a randomly formatted table."""

    def choose_option(*choices):
        return choices[rng.integers(len(choices))]

    delimiter, decimal = choose_option(
        (",", "."), (";", ","), (";", "."), ("\t", "."), ("\t", ","), (" ", ".")
    )
    length, columns, cells = choose_option(2, 3, 10, 40), {}, []
    for j in range(rng.integers(2, 6)):
        style = choose_option(".2f", ".0f", ".5e", ".17g", "text") if j else ".4f"
        if style == "text":
            values = texts = [choose_option("GG", "µ+", "e", "K0s") for _ in range(length)]
        else:
            texts = [f"{v:{style}}" for v in rng.normal(size=length) * 10.0 ** rng.integers(-2, 6)]
            if j and rng.random() < 0.3:
                texts[rng.integers(length)] = choose_option("nan", "NaN", "" if delimiter != " " else "nan")
            values = [float(text or "nan") for text in texts]
        columns[choose_option("x", "pt_", "E", "Δm") + str(j)] = values
        cells.append([text.replace(".", decimal) for text in texts])
    quote, pad, end = choose_option("", "", '"'), choose_option("", "", " "), choose_option("", "", delimiter)
    header, *rows = (
        (delimiter + pad).join(quote + cell + quote for cell in row) + end
        for row in [columns, *zip(*cells, strict=True)]
    )
    lines = [
        *choose_option([], [], ["# run 7, 1.5 T"], ["Results of the second run with the new target", ""]),
        header,
    ]
    for row in rows:
        lines += [row, *choose_option(*[[]] * 8, [""], ["# paused"], [delimiter * (len(columns) - 1)])]
    return lines, rows, columns, choose_option("", "\ufeff"), choose_option("\n", "\r\n")


@pytest.mark.parametrize("seed", range(4))
def test_reader_is_invariant_to_random_formatting(read_text_table, monkeypatch, seed):
    monkeypatch.setattr(table, "_BLOCK_LINES", 7)
    rng = np.random.default_rng(seed)
    for _ in range(100):
        lines, _, columns, mark, newline = generate_random_table(rng)
        text = mark + newline.join(lines)
        assert_equal(read_text_table(text), columns, err_msg=text)


@pytest.mark.parametrize(("delimiter", "decimal"), [(",", "."), ("  ", "."), (";", ",")])
def test_large_file_with_irregular_lines_is_read_exactly(read_text_table, delimiter, decimal):
    expected = np.random.default_rng(1).normal(size=(8000, 2))
    lines = [delimiter.join(map(repr, row)).replace(".", decimal) for row in expected.tolist()]
    lines[3000], expected[3000] = f"NA{delimiter}3", (np.nan, 3)
    lines[5000] += f"\n# comment\n{delimiter}\nx{delimiter}y"
    text = "\n".join([f"x{delimiter}y", *lines])
    assert_array_equal(list(read_text_table(text, table="all").values()), expected.T)
    assert_array_equal(read_text_table(text, table="all", footer=2, columns=["y"])["y"], expected[:-2, 1])
    with pytest.raises(fk.InputError, match="line 8005: cannot read '2x'"):
        read_text_table(f"{text}\n1{delimiter}2x", table="all")


@pytest.mark.parametrize("seed", range(4))
def test_typo_is_rejected_or_affects_only_its_row(read_text_table, seed):
    rng = np.random.default_rng(seed)
    for _ in range(100):
        lines, rows, columns, _, _ = generate_random_table(rng)
        if len(rows) < 10:
            continue
        row = rng.integers(len(rows))
        k, offset = lines.index(rows[row]), rng.integers(1, len(rows[row]))
        lines[k] = lines[k][:offset] + rng.choice([*',;."\t x-', ""]) + lines[k][offset + rng.integers(2) :]
        text = "\n".join(lines)
        try:
            actual = read_text_table(text)
        except fk.InputError as error:
            assert "line" in str(error)
            continue
        for name, values in columns.items():
            assert_equal(np.delete(actual[name], row), np.delete(values, row), err_msg=text)


def test_random_text_parses_or_raises_input_error(read_text_table):
    rng, outcomes = np.random.default_rng(0), set()
    tokens = [*'\n\n\n,,;;\t  "#|.-x', "1", "2.5", "3,5", "nan", "[m]", "True", "1e99"]
    for _ in range(1000):
        try:
            outcomes.add(type(read_text_table("".join(rng.choice(tokens, rng.integers(1, 25))))))
        except fk.InputError:
            outcomes.add(None)
    assert outcomes == {dict, None}


@pytest.mark.parametrize("preamble", ["", "# mass\n"])
def test_reader_rejects_ambiguous_decimal_comma_column(read_text_table, preamble):
    text = preamble + "5,28\n-5,03\n"
    with pytest.raises(fk.InputError, match=r"table.csv: line \d: '5,28'.*decimal=',' or delimiter=','"):
        read_text_table(text)
    with pytest.raises(fk.InputError, match="decimal=','"):
        read_text_table(text, names=["mass"])
    assert list(read_text_table(text, decimal=",").values()) == [[5.28, -5.03]]
    assert list(read_text_table(text, delimiter=",").values()) == [[5, -5], [28, 3]]
    assert read_text_table(text, names=["a", "b"]) == {"a": [5, -5], "b": [28, 3]}


@pytest.mark.parametrize("text", ["a,b\n5,28\n6,3\n", "5, 28\n6, 3\n", "5,28\n6,+3\n", "5,28\n6.0,3\n"])
def test_reader_splits_unambiguous_integer_pairs(read_text_table, text):
    assert list(read_text_table(text).values()) == [[5, 6], [28, 3]]


@pytest.mark.parametrize("elements", [[0.5, 1.5], [0.04, 0.01, 0.01, 0.09]])
def test_reader_rejects_ambiguous_leading_size(read_text_table, elements):
    text = "\n".join(map(str, [2, *elements]))
    with pytest.raises(fk.InputError, match=r"line 1, '2', may be.*skip=1.*header=False"):
        read_text_table(text)
    assert read_text_table(text, skip=1) == {"column0": elements}
    assert read_text_table(text, header=False) == {"column0": [2, *elements]}


@pytest.mark.parametrize("values", [[2, 7, 1], [2, 0.5, 1.5, 2.5], [2.0, 0.5, 1.5]])
def test_reader_keeps_leading_integer_that_is_not_size(read_text_table, values):
    assert read_text_table("\n".join(map(str, values))) == {"column0": values}


def test_reader_selects_commented_header_or_rejects_ambiguity(read_text_table):
    rows = "1.5,2\n-3,4000.25\n"
    for preamble in (
        "# x,y\n# taken in May, second run\n",
        "# May, second run\n# x,y\n",
        "# a,b\n#\n# x,y\n",
    ):
        assert read_text_table(preamble + rows) == EXPECTED_COLUMNS
    swapped = "# x,y\n# y,x\n" + rows
    with pytest.raises(fk.InputError, match=r"lines 1 and 2 could both be the header.*header=1"):
        read_text_table(swapped)
    assert (
        read_text_table(swapped, header=1) == read_text_table(swapped, names=["x", "y"]) == EXPECTED_COLUMNS
    )


@pytest.mark.parametrize("delimiter, mark", [(",", "."), (";", ","), ("\t", ",")])
def test_number_normalisation_preserves_text_columns(read_text_table, delimiter, mark):
    rows = [["a", "b", "c", "tag"], ["", "", "", '"u,,v;;w"'], ["1.5", "", "2.25", ""], ["3", "4.5", "", "z"]]
    actual = read_text_table("\n".join(delimiter.join(row).replace(".", mark) for row in rows))
    gap = np.nan
    assert_equal(
        actual, {"a": [gap, 1.5, 3], "b": [gap, gap, 4.5], "c": [gap, 2.25, gap], "tag": ["u,,v;;w", "", "z"]}
    )


def test_reader_rejects_reordered_repeated_header(read_text_table):
    assert read_text_table("# x y\n1.5 2\n# x y\n-3 4000.25\n") == EXPECTED_COLUMNS
    with pytest.raises(fk.InputError, match="line 3 names the columns in another order than the header"):
        read_text_table("# x y\n1.5 2\n# y x\n4000.25 -3\n")


@pytest.mark.parametrize("reader", [fk.FileContents, fk.load])
def test_readers_reject_path_list(reader):
    with pytest.raises(fk.InputError, match=r"path of one file.*a\.root"):
        reader(["a.root", "b.root"])


@pytest.mark.parametrize(
    ("text", "message", "option", "rows"),
    [
        ("n,y\na,1\n#7,2\nb,3\n", "line 3 may be a comment or a row", {"comment": ""}, 3),
        ("n,y\na,1\nb,2\nTotal,3\n", "line 4, 'Total'", {"footer": 1}, 2),
        (",0,1\n0,1.5,2.5\n1,3.5,4.5\n", "line 1.*may number the columns", {"header": 1}, 2),
    ],
)
def test_reader_rejects_ambiguous_rows(read_text_table, text, message, option, rows):
    with pytest.raises(fk.InputError, match=message):
        read_text_table(text)
    assert {len(column) for column in read_text_table(text, **option).values()} == {rows}


def test_reader_keeps_quoted_line_breaks_and_rejects_unmatched_quotes(read_text_table, monkeypatch):
    monkeypatch.setattr(table, "_BLOCK_LINES", 2)
    assert read_text_table('x,t\n0.5,z\n1,"a\n\n# b"\n2,d\n') == {
        "x": [0.5, 1, 2],
        "t": ["z", "a\n\n# b", "d"],
    }
    with pytest.raises(fk.InputError, match=r"line 2.*further rows, up to line 4"):
        read_text_table('x,t\n1,"\n2,b\n3,"\n4,c\n')


@pytest.mark.parametrize(("last_cell", "expected"), [("3,5", 3.5), ("a", "a")])
def test_reader_infers_column_type_beyond_sample_rows(read_text_table, last_cell, expected):
    assert read_text_table("x;y\n" + "1;\n" * 300 + f"2;{last_cell}\n")["y"][-1] == expected


@pytest.mark.parametrize("container", [dict, frozendict, lambda **columns: columns.keys()])
def test_reader_accepts_mapping_as_columns(read_text_table, container):
    assert read_text_table("x,y,z\n1,2,3\n", columns=container(x="GeV", z="mm")) == {"x": [1], "z": [3]}


@pytest.mark.parametrize("cell", ["nan", "-NaN", "-nan(ind)", "nan(snan)"])
def test_reader_parses_nan_with_sign_or_payload(read_text_table, cell):
    actual = read_text_table(f"x,y\n{cell},1\n{cell},2\n0.5,3\n")
    assert_equal(actual, {"x": [np.nan, np.nan, 0.5], "y": [1, 2, 3]})


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs os.fork")
@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded:DeprecationWarning")
def test_forked_child_reads_table_after_its_parent(read_text_table):
    def assert_table_is_read():
        assert read_text_table("x,y\n" + "0.5,2\n" * 300) == {"x": [0.5] * 300, "y": [2] * 300}

    assert_table_is_read()
    child = multiprocessing.get_context("fork").Process(target=assert_table_is_read, daemon=True)
    child.start()
    child.join(timeout=60)
    assert child.exitcode == 0
