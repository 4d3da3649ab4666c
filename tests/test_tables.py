"""A table as people really save it gives what the clean one gives, or an error that names the cause."""

import csv
import gzip
import zipfile

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet
import pyreadstat
import pytest
from helpers import ROLES, prepared, refusal, succeed, write_table

from domainbed_fair.lib.errors import UserError
from domainbed_fair.lib.job_args import DataArgs
from domainbed_fair.readers import synthetic
from domainbed_fair.readers.cells import Cells
from domainbed_fair.readers.deciding import Evidence
from domainbed_fair.readers.numbers import NumberFormat, decimal_mark, read_numbers
from domainbed_fair.readers.table_files import read_table
from domainbed_fair.readers.tables import read_user_table


@pytest.fixture
def frame():
    frame = synthetic.biased_frame(120).astype({"kind0": str, "kind1": str})
    frame["site"] = frame["site"].replace({"s0": "Zürich", "s1": "São Paulo, SP"})
    frame["pay"] = (frame["x3"] * 900 + 4000).round(2)
    frame.loc[[3, 8], "x0"], frame.loc[5, "kind0"] = np.nan, np.nan
    return frame


def read(path, **flags):
    return read_user_table(DataArgs.of({"dataset": path} | synthetic.TABLE_FLAGS | flags))


def scrambled(frame):
    frame = frame.copy()
    frame.loc[::7, "site"] = frame["site"].str.upper()
    frame.loc[::5, "group"] = "  " + frame["group"] + "\xa0"
    return frame.rename(columns=lambda name: f" {name.upper()} ")


VARIANTS = {
    "semicolons": lambda f: f.to_csv(index=False, sep=";", decimal=",").encode(),
    "tabs": lambda f: f.to_csv(index=False, sep="\t").encode(),
    "crlf and mark": lambda f: f.to_csv(index=False, lineterminator="\r\n").encode("utf-8-sig"),
    "cr": lambda f: f.to_csv(index=False, lineterminator="\r").encode(),
    "cp1252": lambda f: f.to_csv(index=False).encode("cp1252"),
    "utf-16": lambda f: f.to_csv(index=False, sep="\t").encode("utf-16"),
    "title": lambda f: ("Survey, 2024\n\n" + f.to_csv(index=False) + "\nSource: us\n").encode(),
    "blank rows": lambda f: f.to_csv(index=False).replace("\n", "\n\n" + "," * 9 + "\n  \n", 9).encode(),
    "case and spaces": lambda f: scrambled(f).to_csv(index=False).encode(),
    "NA": lambda f: f.to_csv(index=False, na_rep="NA").encode(),
    "question marks": lambda f: f.to_csv(index=False, na_rep=" ?").encode(),
    "index column": lambda f: f.to_csv().encode(),
    "column twice": lambda f: pd.concat([f, f[["label"]]], axis=1).to_csv(index=False).encode(),
    "header twice": lambda f: (f[:60].to_csv(index=False) + f[60:].to_csv(index=False)).encode(),
    "other order": lambda f: f.iloc[:, ::-1].to_csv(index=False).encode(),
    "money": lambda f: f.assign(pay=f["pay"].map("${:,.2f}".format)).to_csv(index=False).encode(),
    "spaces before quotes": lambda f: f.to_csv(index=False).replace(",m,", ', "m",').encode(),
    "final stops": lambda f: f.assign(group=f["group"].mask(f.index < 9, f["group"] + ".")).to_csv().encode(),
    "full width": lambda f: f.to_csv(index=False).replace("1", "１", 40).replace(",m,", ",ｍ,", 5).encode(),
    "spreadsheet errors": lambda f: f.to_csv(index=False, na_rep="#DIV/0!").encode(),
    "floats for labels": lambda f: f.astype({"label": float}).to_csv(index=False).encode(),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_variants_equal_the_clean_file(frame, tmp_path, variant):
    (tmp_path / "variant.csv").write_bytes(VARIANTS[variant](frame))
    clean, found = read(write_table(frame, tmp_path)), read(tmp_path / "variant.csv")
    assert (found.fingerprint, found.domains, found.classes) == (clean.fingerprint, clean.domains, ("0", "1"))


def test_other_formats_equal_the_csv(frame, tmp_path):
    clean = write_table(frame, tmp_path)
    frame.astype({"kind1": "category"}).set_axis(np.arange(120) ** 2).to_parquet(tmp_path / "a.parquet")
    frame.to_excel(tmp_path / "a.xlsx", index=False, startrow=2)
    (tmp_path / "a.csv.gz").write_bytes(gzip.compress(clean.read_bytes()))
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.write(clean, "a.csv")
    assert {read(path).fingerprint for path in tmp_path.glob("a.*")} == {read(clean).fingerprint}


def test_an_accent_far_into_a_windows_file(tmp_path):
    frame = synthetic.biased_frame(40_000)
    frame.loc[39_970:, "site"] = "Genève"
    frame.to_csv(tmp_path / "late.csv", index=False, encoding="cp1252")
    assert read(tmp_path / "late.csv").domains[0] == "Genève"


@pytest.mark.parametrize("seed", range(20))
def test_numbers_survive_any_convention(seed):
    rng = np.random.default_rng(seed)
    values = (rng.normal(size=30) * 10.0 ** rng.integers(7, size=30)).round(2)
    decimal, thousands = [(".", ","), (",", "."), (",", " "), (".", "'"), (".", ""), (",", "")][seed % 6]
    texts = [
        f"{value:,.2f}".translate({44: thousands, 46: decimal}) + " €" * (seed % 4 == 0) for value in values
    ]
    column = Cells(pa.chunked_array([texts]))
    form = NumberFormat(decimal_mark({"c": column}, ","))
    assert read_numbers(column, "c", form).values == pytest.approx(values)


def test_an_ambiguous_number_is_asked_about(tmp_path):
    path = tmp_path / "a.csv"
    path.write_text("n;label;group;site\n1.234;0;f;a\n950;1;m;b\n")
    with pytest.raises(UserError, match=r"'1.234' in column 'n'.*--decimal"):
        read(path)
    assert read(path, decimal=",").x[:, 0].tolist() == [1234, 950]


@pytest.mark.parametrize(("rows", "value"), [(600, "≤50"), (4, "°C"), (300, "é")])
def test_utf_8_is_never_taken_for_something_else(tmp_path, rows, value):
    assert (
        value
        in read(
            write_table(synthetic.biased_frame(rows * 4).assign(group=[value, "b"] * rows * 2), tmp_path)
        ).groups
    )


def test_one_column_of_lists_does_not_set_the_decimal_mark(frame, tmp_path):
    with pytest.raises(UserError, match="'74,474' in column 'pay'"):
        read(write_table(frame[["label", "group", "site"]].assign(pay="74,474", answers="1,2"), tmp_path))


@pytest.mark.parametrize("texts", [["5'9", "6'2", "5'11"], ["0", "1", "2", "3+"], ["0731", "731", "12"]])
def test_what_only_looks_like_numbers_is_not(texts):
    rows = np.arange(len(texts))
    assert not Evidence({"c": Cells(pa.chunked_array([texts]))}, rows, 0 * rows).holds_numbers("c")


def test_two_sheets_with_the_columns_are_refused(frame, tmp_path):
    with pd.ExcelWriter(tmp_path / "a.xlsx") as workbook:
        for year in "2023", "2024":
            frame.to_excel(workbook, sheet_name=year)
    with pytest.raises(UserError, match="2023, 2024"):
        read(tmp_path / "a.xlsx", label="label=1")


def test_it_says_what_it_understood(frame, tmp_path):
    frame = frame.assign(
        customer_id=np.arange(120) * 977,
        remark=[f"called on day {day}" for day in range(120)],
        seen="2024-03-01",
        outcome=frame["label"].map({0: "no", 1: "yes"}),
    )
    frame.loc[:1, "label"], frame.loc[2, "group"] = np.nan, "?"
    printed = succeed(
        "describe", "--dataset", write_table(frame, tmp_path), *ROLES, "--drop", "pay", "--no_shifts"
    )
    for line in [
        "117 rows",
        "the positive class is '1'",
        "Numeric inputs: x0, x1, x2, x3\n",
        "Dropped 2 rows with no label",
        "Dropped 1 rows with no group",
        "Left out 'pay': --drop",
        "Left out 'customer_id': it looks like an id",
        "Left out 'remark': it looks like an id or free text",
        "Left out 'seen': it holds dates",
        "'x0' lacks a number in 2 rows",
        "'outcome' alone gives the label away",
    ]:
        assert line in printed
    assert printed.count("gives the label away") == 1


def test_roles(frame, tmp_path):
    samples = read(write_table(frame, tmp_path), label="PAY>4000", sensitive=["group", "kind1=A"])
    assert samples.classes == ("<=4000", ">4000") and np.array_equal(samples.y, frame["pay"] > 4000)
    assert samples.groups == ("f & not a", "f & a", "m & not a", "m & a")
    assert [column.name for column in samples.columns] == ["kind0", "label", "x0", "x1", "x2", "x3"]


def test_the_group_is_an_input_only_if_asked(table):
    widths = [prepared(table, "ERM", sensitive_input=asked).data.input_shape[0] for asked in (False, True)]
    assert widths == [14, 16]


@pytest.mark.parametrize(
    ("change", "flags", "cause"),
    [
        (lambda f: f, ["--domain", "x1"], "domains of under 20 rows"),
        (lambda f: f, ["--label", "lable"], "unknown column 'lable'; the nearest is 'label'"),
        (lambda f: f, ["--label", "kind1=aa"], "the nearest is 'a'"),
        (lambda f: f, ["--label", "kind1>3"], "must hold numbers"),
        (lambda f: f, ["--label", "site"], "must name different columns"),
        (lambda f: f.assign(label=1), [], "gives 1 classes"),
        (lambda f: f[:0], [], "has no rows"),
        (lambda f: f.rename(columns={"x0": "label"}), [], "several different columns are called 'label'"),
        (lambda f: f.assign(x1=["12 kg", *f["x1"][1:]]), [], "such as '12 kg'"),
        (lambda f: f.assign(site=["lonely", *["all"] * 119]), [], "'lonely' has 1 rows"),
        (lambda f: f, ["--numeric", "x0", "--categorical", "X0"], "both --numeric and --categorical"),
        (lambda f: f, ["--na_values", "pai=0"], "the nearest is 'pay'"),
        (lambda f: f, ["--columns", "a", "b"], "--columns has 2 names, but the file has 10 columns"),
    ],
)
def test_refusals(frame, tmp_path, change, flags, cause):
    path = write_table(change(frame), tmp_path)
    assert cause in refusal("train", "--dataset", path, *ROLES, *flags, "--output_dir", tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.csv", b"", "empty"),
        ("a.csv", b"x,label,group,site\n1,0,f,a\n1,2,0,f,a\n", "line 3 has 5 cells"),
        ("a.xlsx", b"not a workbook", "cannot be read"),
        ("a.parquet", b"not parquet", "cannot be read"),
        ("a.dta", b"not Stata", "cannot be read"),
        ("a.arff", b"not ARFF", "cannot be read"),
        ("a.csv", b"38,0,f,a\n41,1,m,b\n", "--columns"),
        ("a.csv.gz", gzip.compress(b"x,label,group,site\n" * 999, mtime=0)[:-9], "cannot be read"),
    ],
)
def test_broken_files(tmp_path, name, content, cause):
    (tmp_path / name).write_bytes(content)
    assert cause in refusal("describe", "--dataset", tmp_path / name, *ROLES)


def test_statistical_formats_equal_the_csv(tmp_path):
    frame = synthetic.biased_frame(200)
    clean = read(write_table(frame, tmp_path))
    frame.to_stata(tmp_path / "a.dta", write_index=False)
    plain = frame.astype({"kind0": str, "kind1": str})
    pyreadstat.write_sav(plain, tmp_path / "a.sav")
    pyreadstat.write_xport(plain, tmp_path / "a.xpt")
    kinds = {
        name: "numeric" if name.startswith("x") else f"{{{','.join(map(str, {*frame[name]}))}}}"
        for name in frame
    }
    header = "".join(f"@attribute {name} {kind}\n" for name, kind in kinds.items())
    (tmp_path / "a.arff").write_text(f"@relation a\n{header}@data\n{frame.to_csv(index=False, header=False)}")
    views = pa.Table.from_pandas(plain)
    views = views.cast(
        pa.schema([(f.name, pa.string_view() if "string" in str(f.type) else f.type) for f in views.schema])
    )
    pyarrow.parquet.write_table(views, tmp_path / "a.parquet")
    found = {path.suffix: read(path).fingerprint for path in tmp_path.glob("a.*")}
    assert found == dict.fromkeys([".dta", ".sav", ".xpt", ".arff", ".parquet"], clean.fingerprint)


def test_a_file_with_no_header(frame, tmp_path):
    (tmp_path / "bare.data").write_text("| a title\n" + frame.to_csv(index=False, header=False))
    frame.to_excel(tmp_path / "bare.xlsx", index=False, header=False)
    found = {read(path, columns=list(frame)).fingerprint for path in tmp_path.glob("bare.*")}
    assert found == {read(write_table(frame, tmp_path)).fingerprint}


def test_merged_cells_are_filled(frame, tmp_path):
    frame = frame.dropna().sort_values(["site", "kind1"])
    frame.set_index(["site", "kind1", "x1"]).to_excel(tmp_path / "a.xlsx", startrow=1, startcol=1)
    assert read(tmp_path / "a.xlsx").fingerprint == read(write_table(frame, tmp_path)).fingerprint


def test_a_line_of_seven_thousand_long_cells(tmp_path):
    frame = synthetic.biased_frame(4, numeric=7000, domains=2).assign(label=[0, 0, 1, 1], group=list("fmmf"))
    path = write_table(
        frame.rename(columns=lambda name: name.replace("x", "a_long_name_of_a_gene_")), tmp_path
    )
    assert len(read_table(path, ["label"]).columns) == 7005


@pytest.mark.parametrize("column", ["first", "x3", "last"])
@pytest.mark.parametrize("closed_at", [None, 11, 90])
def test_a_stray_quotation_mark_names_its_line(tmp_path, column, closed_at):
    frame = synthetic.biased_frame(120).astype(str).assign(last="a")
    frame.insert(0, "first", "a")
    frame.loc[10, column] = '"urgent'
    if closed_at:
        frame.loc[closed_at, column] = '12"'
    frame.to_csv(tmp_path / "a.tsv", index=False, sep="\t", quoting=csv.QUOTE_NONE)
    with pytest.raises(UserError, match="quotation mark in line 12 "):
        read(tmp_path / "a.tsv")


def test_a_quoted_cell_may_span_lines(frame, tmp_path):
    assert len(read(write_table(frame.assign(note="one, two\nthree"), tmp_path)).y) == 120
