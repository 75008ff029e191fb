"""However a table is saved, it holds the same trials."""

import bz2
import codecs
import gzip
import io
import lzma
import re
import unicodedata

import numpy as np
import openpyxl
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nstar.data.reading import read_table
from nstar.errors import InputError
from nstar.tables.trials import read_trials
from tests.support.studies import made_up_trials

TRIALS = made_up_trials({"café": 0.5, "dense net": 1}, dims=(8, 16), sizes=(500, 2000), seeds=2)
TRIALS.loc[:2, "test_error"] = [7.5e-05, 888.33, 1.234]
CSV = TRIALS.to_csv(index=False)
HEADER, BODY = CSV.split("\n", 1)
GERMAN = TRIALS.to_csv(index=False, sep=";", decimal=",")


def assert_same_trials(source, **options):
    read = read_trials(source, **options)
    pd.testing.assert_frame_equal(read[TRIALS.columns], TRIALS, check_exact=True, check_dtype=False)


def workbook(*sheets):
    book = openpyxl.Workbook()
    for rows in sheets:
        sheet = book.create_sheet()
        for row in rows:
            sheet.append(row)
    file = io.BytesIO()
    book.save(file)
    return file.getvalue()


ROWS = [list(TRIALS.columns), *TRIALS.to_numpy().tolist()]
TEXTS = {
    "clean": CSV,
    "tabs": TRIALS.to_csv(index=False, sep="\t"),
    "semicolons and decimal commas": GERMAN,
    "quoted decimal commas": TRIALS.to_csv(index=False, decimal=","),
    "thousands points": GERMAN.replace(";2000;", ";2.000;"),
    "thousands commas": CSV.replace(",2000,", ',"2,000",'),
    "thousands spaces": GERMAN.replace(";2000;", ";2\u00a0000;"),
    "counts as floats": TRIALS.astype({"d": float, "n": float, "seed": float}).to_csv(index=False),
    "counts with three decimals": CSV.replace(",8,", ",8.000,").replace(",16,", ",16.000,"),
    "an index column": TRIALS.to_csv(),
    "row numbers with no heading": TRIALS.set_axis(TRIALS.index + 1).to_csv(
        sep=" ", index_label=False
    ),
    "a label typed otherwise": CSV.replace("dense net", "Dense Net.", 1),
    "times as text": TRIALS.assign(seconds="0:01:23").to_csv(index=False),
    "a parent row for a cell": f"{HEADER}\ncafé,8,500,,\n{BODY}",
    "reversed columns": TRIALS.iloc[:, ::-1].to_csv(index=False),
    "words for names": "Arm,D,N,Seed, Test Error \n" + BODY,
    "synonyms": "model,input_dim,n_train,repeat,testMSE\n" + BODY,
    "a title": "Model, n and test error by seed\n\n" + CSV,
    "comments": "# n: samples\n# a,b,c,d,e,f,g\n" + CSV + "# the end\n",
    "a separator line": "sep=;\n" + GERMAN,
    "group names above": f"Setting,,,,Result\n{CSV}",
    "units below": f"{HEADER}\n,dims,samples,,MSE\n{BODY}",
    "totals": CSV + "Total,192,20000,8,3.5\n",
    "empty rows": CSV.replace("\n", "\n\n,,,,\n   \n"),
    "trailing separators": f"{HEADER}\n" + BODY.replace("\n", ",\n"),
    "spaces and quotes": re.sub(r",([^,\n]+)", r', "\1"', CSV),
    "Windows line ends": CSV.replace("\n", "\r\n"),
    "old Mac line ends": CSV.replace("\n", "\r"),
    "two files joined": "\ufeff" + CSV.replace("dense net", f"\ufeff{HEADER}\ndense net", 1),
    "decomposed accents": unicodedata.normalize("NFD", CSV),
    "full-width digits": CSV.replace("888.33", "８８８．３３"),
    "percentages": CSV.replace("888.33", "88833%"),
    "a code fence": f"```csv\n{CSV}```\n",
    "Markdown": re.sub(
        r"(.+)", r"| \1 |", f"{HEADER}\n--,--:,--,--,--\n{BODY}".replace(",", " | ")
    ),
    "aligned with spaces": "# " + CSV.replace("dense net", '"dense net"').replace(",", "   "),
}
FILES = {name: text.encode() for name, text in TEXTS.items()} | {
    "UTF-8 with a mark": codecs.BOM_UTF8 + CSV.encode(),
    "UTF-16": CSV.encode("utf-16"),
    "UTF-16 with no mark": CSV.encode("utf-16-be"),
    "UTF-32": CSV.encode("utf-32"),
    "Windows-1252": GERMAN.encode("cp1252"),
    "gzip": gzip.compress(CSV.encode()),
    "bzip2": bz2.compress(CSV.encode()),
    "xz": lzma.compress(CSV.encode()),
    "Parquet": TRIALS.to_parquet(),
    "Parquet with an index": TRIALS.set_index(["arm", "d"]).to_parquet(),
    "Parquet with lists": TRIALS.assign(widths=[[1, 2]] * len(TRIALS)).to_parquet(),
}


@pytest.mark.parametrize("form", FILES)
def test_a_file_gives_the_clean_trials(form):
    assert_same_trials(FILES[form])


@pytest.mark.parametrize(
    "sheets",
    [
        [ROWS],
        [[["Notes"], ["n", "the sample size"]], [["Results"], [], *([None, *row] for row in ROWS)]],
        [[[str(cell) for cell in row] for row in ROWS]],
        [ROWS, ROWS, ROWS[:1]],
    ],
    ids=["plain", "offset, after a sheet of notes", "numbers as text", "a copy and a template"],
)
def test_a_workbook_gives_the_clean_trials(sheets):
    read = read_trials(workbook(*sheets))
    # openpyxl writes 16 digits
    pd.testing.assert_frame_equal(
        read[TRIALS.columns], TRIALS, rtol=1e-15, atol=0, check_dtype=False
    )


@pytest.mark.parametrize(
    "frame",
    [
        TRIALS,
        TRIALS.astype(str),
        TRIALS.astype(object),
        TRIALS.convert_dtypes(),
        TRIALS.astype({"arm": "category", "d": "category"}),
        TRIALS.set_index(["arm", "seed"]),
        TRIALS.assign(config=[{"lr": 1}, [1, 2]] * 8, when=pd.Timestamp("2026-01-01")),
        TRIALS.reindex([*TRIALS.index, 99]),
    ],
    ids=[
        "plain",
        "text",
        "objects",
        "nullable",
        "categories",
        "indexed",
        "odd columns",
        "empty row",
    ],
)
def test_a_dataframe_gives_the_clean_trials_and_is_left_alone(frame):
    before = frame.copy()
    assert_same_trials(frame)
    pd.testing.assert_frame_equal(frame, before)


def test_the_content_decides_the_format_whatever_the_name(tmp_path):
    path = tmp_path / "結果 (copy).xlsx"
    path.write_bytes(CSV.encode())
    assert_same_trials(path)
    assert_same_trials(str(path))


@pytest.mark.parametrize(
    ("label", "encoding"),
    [("합성곱 신경망", "cp949"), ("畳み込みモデル", "cp932"), ("卷积神经网络", "gbk")],
)
def test_labels_survive_other_legacy_encodings(label, encoding):
    assert read_trials(CSV.replace("café", label).encode(encoding))["arm"][0] == label


@pytest.mark.parametrize(
    ("label", "code_page"),
    [
        ("sieć", "cp1250"),
        ("сеть", "cp1251"),
        ("a–b", "cp1252"),
        ("価格", "cp932"),
        ("价格", "gbk"),
        ("똠양", "cp949"),
        ("網路", "cp950"),
    ],
)
def test_a_code_page_can_be_named_and_unicode_still_reads(label, code_page, monkeypatch):
    monkeypatch.setenv("NSTAR_CODE_PAGE", code_page)
    for encoding in (code_page, "utf-8", "utf-16"):
        assert read_trials(CSV.replace("café", label).encode(encoding))["arm"][0] == label


def test_an_export_of_mlflow_goes_straight_in():
    """The columns of ``mlflow.search_runs()``, with a parent run and a run that was redone."""
    runs = pd.DataFrame(
        {
            "run_id": [f"{i:032x}" for i in TRIALS.index],
            "status": "FINISHED",
            "start_time": pd.Timestamp("2026-01-01", tz="UTC"),
            "metrics.test_error": TRIALS["test_error"],
            "metrics.test_loss": 5.0,
            **{f"params.{name}": TRIALS[name].astype(str) for name in ("arm", "d", "n", "seed")},
            "params.noise": "gaussian",
            "tags.mlflow.runName": "able-ant-1",
        }
    )
    parent = pd.DataFrame({"run_id": ["f" * 32], "status": ["FINISHED"]})
    killed = runs[:1].assign(status="KILLED", **{"metrics.test_error": 0.9})
    export = pd.concat([parent, killed, runs], ignore_index=True)
    assert_same_trials(export)
    assert_same_trials(export.to_csv().encode())


def test_an_export_of_ray_tune_goes_straight_in():
    """The columns of ``ResultGrid.get_dataframe()``, with a nested config."""
    names = {"arm": "config/model", "d": "config/data/d", "n": "config/n", "seed": "config/seed"}
    export = TRIALS.rename(columns=names).assign(done=False, checkpoint_dir_name=None, pid=7)
    assert_same_trials(export)
    assert_same_trials(export.to_csv().encode())


@pytest.mark.parametrize(
    "mapping", [{"test_error": "Val RMSE", "n": "m"}, {"val_rmse": "test_error", "m": "n"}]
)
def test_other_names_can_be_mapped_in_either_direction(mapping):
    renamed = TRIALS.rename(columns={"test_error": "val_rmse", "n": "m"}).assign(test_error=9.0)
    assert_same_trials(renamed.to_csv().encode(), columns=mapping)


def test_columns_labelled_by_numbers_can_be_named():
    assert_same_trials(TRIALS.rename(columns={"n": 2}), columns={"n": 2})
    assert set(read_trials(TRIALS.rename(columns={"d": 1}), axis=1)["x"]) == {8, 16}


def test_an_empty_d_is_as_good_as_none_on_another_axis():
    widths = TRIALS.rename(columns={"d": "width"})
    pd.testing.assert_frame_equal(
        read_trials(widths.assign(d=np.nan).to_csv().encode(), axis="width"),
        read_trials(widths, axis="width"),
    )


def test_several_columns_can_make_the_arm():
    both = pd.concat([TRIALS.assign(lr=0.1), TRIALS.assign(lr=0.01)])
    arms = read_trials(both, columns={"arm": "arm+lr"})["arm"]
    assert set(arms) == {f"{arm}, lr={lr}" for arm in set(TRIALS["arm"]) for lr in (0.1, 0.01)}


def test_one_arm_and_one_seed_need_no_columns():
    single = TRIALS.query("arm == 'café' and seed == 0")[["d", "n", "test_error"]]
    assert read_trials(single)[["arm", "seed"]].drop_duplicates().values.tolist() == [["model", 0]]


def test_infinite_errors_are_diverged_and_missing_ones_are_lost():
    cells = ["inf", "Infinity", "", "NaN", "n/a", "0", "", "0.5"]
    states = ["", "", "", "", "", "", "Diverged", "crashed"]
    rows = [f"{8 + i},1,{i},{cell},{states[i]}" for i, cell in enumerate(cells)]
    read = read_trials("\n".join(["d,n,seed,test_error,state", *rows]).encode())
    inf, nan = np.inf, np.nan
    np.testing.assert_array_equal(read["test_error"], [inf, inf, nan, nan, nan, 0, inf, nan])
    assert "".join(state[:2] for state in read["state"]) == "didifafafadodifa"


def test_a_finished_run_with_no_error_diverged_unless_it_was_run_again():
    runs = pd.DataFrame(
        {
            "status": ["FINISHED", "FINISHED", "FAILED", "FINISHED"],
            "params.d": [8, 8, 16, 32],
            "params.n": 100,
            "metrics.test_error": [np.nan, 0.5, np.nan, np.nan],
        }
    )
    for source in (runs, runs.to_csv().encode(), runs.to_csv(na_rep="nan").encode()):
        read = read_trials(source)
        assert read["state"].tolist() == ["done", "failed", "diverged"]
        np.testing.assert_array_equal(read["test_error"], [0.5, np.nan, np.inf])


def test_trials_spread_over_sheets_are_not_cut_to_the_first():
    with pytest.raises(InputError, match="'Sheet1' and 'Sheet2' have the same columns"):
        read_trials(workbook(ROWS[:9], ROWS[:1] + ROWS[9:]))


def test_a_column_of_someone_elses_priors_is_no_disclosure():
    assert "priors" not in read_trials(TRIALS.assign(priors="flat"))


def test_arms_that_ran_the_same_trials_stay_apart_however_alike_their_labels():
    read = read_trials(CSV.replace("café", "Dense Net").encode())
    assert set(read["arm"]) == {"Dense Net", "dense net"}


def test_an_arm_called_mean_is_not_taken_for_totals():
    assert len(read_trials(CSV.replace("dense net", "mean").encode())) == len(TRIALS)


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(st.lists(st.sampled_from(["a,1\n", '"b,""c",2\r\n', "d,3\r", "\n", ",", '"', " ", "é"])))
def test_the_fast_parser_agrees_with_the_forgiving_one(pieces):
    def outcome(ending):
        data = ("title\r\n\nx,y\n" + "".join(pieces) + ending).encode()
        try:
            table = read_table(data, recognises={"x", "y"}.__contains__, max_bytes=10**6)
        except InputError as error:
            return str(error)
        return table.rows.tolist(), [[c.strip() for c in cs.to_pylist()] for cs in table.columns]

    assert outcome("") == outcome("\n,,,")  # a ragged row rules out the fast one
