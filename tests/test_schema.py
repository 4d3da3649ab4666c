"""What a column is gets decided once, by the flags, the file's types and the source training rows."""

import json

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import prepared, refusal, succeed, trained, weights, write_table

import domainbed_fair
from domainbed_fair import UserError
from domainbed_fair.data.encoding import TableEncoding
from domainbed_fair.data.samples import Column
from domainbed_fair.lib.job_args import DataArgs
from domainbed_fair.metrics import NEED_NO_LABEL
from domainbed_fair.readers.tables import read_user_table

LOANS = {"label": "approved=yes", "sensitive": "sex", "domain": "region"}
LOAN_FLAGS = ["--label", "approved=yes", "--sensitive", "sex", "--domain", "region"]


def loans(rows=900, seed=0):
    """The first domain, east, is the one that jobs hold out."""
    rng = np.random.default_rng(seed)
    income, owner = rng.integers(20, 99, rows) * 1000, rng.random(rows) < 0.5
    return pd.DataFrame(
        {
            "income": income,
            "rate": rng.uniform(1, 9, rows).round(1),
            "age": rng.integers(18, 80, rows),
            "owner": owner,
            "job": rng.choice(["clerk", "nurse", "Ölbauer"], rows),
            "sex": rng.choice(["female", "male"], rows),
            "region": np.resize(["east", "north", "south"], rows),
            "approved": np.where(income / 2e4 + 2 * owner + rng.normal(0, 0.3, rows) > 4, "yes", "no"),
        }
    )


def read(frame, folder, **flags):
    return read_user_table(DataArgs.of({"dataset": write_table(frame, folder)} | LOANS | flags))


def job(frame, folder, algorithm="ERM", steps=3, **flags):
    return trained(write_table(frame, folder), algorithm, steps, flags=LOANS | flags)


def model_of(data, folder, steps=40, **flags):
    if isinstance(data, pd.DataFrame):
        data, flags = write_table(data, folder), LOANS | flags
    domainbed_fair.train(data, "ERM", output_dir=folder / "job", steps=steps, hparams={"lr": 0.01}, **flags)
    return domainbed_fair.load_model(folder / "job" / "model.safetensors")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return model_of(loans(), tmp_path_factory.mktemp("model"))


def in_east(frame, column, change):
    frame = frame.astype({column: object})
    east = frame["region"] == "east"
    frame.loc[east, column] = frame.loc[east, column].map(change)
    return frame


# The held-out domain has no say


def held_out_changes(rng):
    def sometimes(value):
        return lambda cell: value if rng.random() < 0.012 else cell

    return [
        (
            "income",
            lambda cell: rng.choice(["refused", "later", "see file", "tbd"]) if rng.random() < 0.02 else cell,
        ),
        ("income", lambda cell: int(rng.integers(10**7))),
        ("income", lambda cell: f"${cell:,}"),
        ("rate", lambda cell: str(cell).replace(".", ",")),
        ("rate", sometimes(np.inf)),
        ("age", lambda cell: None),
        ("age", lambda cell: f"0{cell}"),
        ("job", str.upper),
        ("job", sometimes("aaa new")),
        ("owner", int),
        ("sex", str.upper),
        ("sex", sometimes("aaa other")),
        ("approved", lambda cell: rng.choice(["Y", "N"])),
        ("approved", lambda cell: rng.choice(["YES", "NO"])),
    ]


@pytest.mark.parametrize("seed", range(12))
def test_no_change_to_held_out_rows_changes_a_weight_or_the_schema(tmp_path, seed):
    rng, frame = np.random.default_rng(seed), loans(seed=seed)
    before, changes = job(frame, tmp_path, "FEDORA_NoT"), held_out_changes(rng)
    for column, change in dict(changes[index] for index in rng.permutation(len(changes))[:5]).items():
        frame = in_east(frame, column, change)
    more_rows = frame[frame["region"] == "east"].sample(seed * 60, replace=True, random_state=seed)
    after = job(pd.concat([frame, more_rows]), tmp_path, "FEDORA_NoT")
    assert after.rows.samples.schema == before.rows.samples.schema
    assert after.data.encoding == before.data.encoding
    assert torch.equal(weights(after.algorithm), weights(before.algorithm))


def test_stray_words_in_the_held_out_domain_count_as_missing_and_are_reported(tmp_path):
    frame = loans().astype({"income": object})
    frame.loc[[0, 3, 6, 9], "income"] = ["refused", "later", "see file", "tbd"]
    record = job(frame, tmp_path).records[-1]
    assert "income" in record["inputs"]
    assert "4 cells of 'income' are no numbers, and count as missing" in record["caveats"]


def test_a_column_that_is_an_id_in_the_held_out_domain_alone_stays(tmp_path):
    frame = pd.concat([loans(), loans(3000).assign(region="east")], ignore_index=True)
    frame["job"] = frame["job"].mask(frame["region"] == "east", frame.index.map("case {}".format))
    with pytest.raises(UserError, match="rows of domain 'east' hold values of 'job'.*--categorical"):
        job(frame, tmp_path)
    assert "job" in job(frame, tmp_path, categorical="job").data.encoding.names


def test_categories_that_belong_to_their_domains_are_expected_to_be_new(tmp_path):
    frame = loans().assign(town=lambda frame: frame["region"] + frame["job"])
    assert "town" in job(frame, tmp_path).data.encoding.names


# A row scores the same alone, in its file, and in any format


@pytest.mark.parametrize("seed", range(4))
def test_a_row_scores_the_same_alone_in_its_file_and_in_any_format(tmp_path, seed):
    rng, frame = np.random.default_rng(seed), loans(seed=seed)
    frame["rate"] = rng.uniform(1, 9, len(frame)).round(3)
    frame["code"] = rng.choice(["0731", "12", "980000000001"], len(frame))
    frame = frame.mask(rng.random(frame.shape) < [0.05, 0.05, 0.05, 0, 0.05, 0, 0, 0, 0.05])
    path = tmp_path / "trained.csv"
    frame.to_csv(path, index=False, sep=";" if seed % 2 else ",", decimal="," if seed % 2 else ".")
    model = model_of(path, tmp_path, **LOANS, categorical="code")
    rows = frame[:30].drop(columns=["approved"])
    expected = model.predict(path)["probability_yes"][:30].to_numpy()
    assert expected.std() > 0.1

    def forms(part):
        typed = part.assign(code=pd.to_numeric(part["code"]), owner=part["owner"].astype(int))
        yield from (part, typed, typed.convert_dtypes(), part.astype({"job": "category", "age": "category"}))
        part.to_csv(
            tmp_path / "a.csv", index=False, sep=";" if seed % 2 else ",", decimal="," if seed % 2 else "."
        )
        typed.to_parquet(tmp_path / "a.parquet")
        typed.to_excel(tmp_path / "a.xlsx", index=False)
        yield from tmp_path.glob("a.*")

    for chosen in [range(30), *([row] for row in rng.integers(30, size=4))]:
        for form in forms(rows.iloc[list(chosen)]):
            assert model.predict(form)["probability_yes"].tolist() == pytest.approx(
                expected[chosen], abs=1e-5
            )


def test_thousands_are_read_as_in_training(tmp_path):
    frame = loans().drop(columns="rate")
    written = frame.assign(income=frame["income"].map("{:,}".format).str.replace(",", "."))
    written.to_csv(tmp_path / "all.csv", index=False, sep=";")
    written[:1].to_csv(tmp_path / "one.csv", index=False, sep=";")
    model = model_of(tmp_path / "all.csv", tmp_path, **LOANS, decimal=",")
    expected = model.predict(frame[:1])["probability_yes"][0]
    for rows in tmp_path / "all.csv", tmp_path / "one.csv", written:
        assert model.predict(rows)["probability_yes"][0] == pytest.approx(expected, abs=1e-5)
    with pytest.raises(UserError, match="--decimal"):
        model.predict(write_table(written[:1], tmp_path))


def test_units_are_never_mixed(tmp_path):
    frame = loans()
    written = frame.assign(rate=frame["rate"].map("{}%".format), income=frame["income"].map("${}".format))
    model = model_of(written, tmp_path)
    assert model.predict(written.assign(income=frame["income"])).equals(model.predict(written))
    for rows in frame, frame[:1], written.assign(income=written["income"].str.replace("$", "¥")):
        with pytest.raises(UserError, match="must hold numbers, written as in its training rows"):
            model.predict(rows)
    with pytest.raises(UserError, match="'income'.*¥"):
        read(in_east(written, "income", lambda cell: cell.replace("$", "¥")), tmp_path)


def test_truth_values_may_be_numbers_and_the_reverse(model, tmp_path):
    frame = loans()
    as_numbers = frame.astype({"owner": int})
    assert model.predict(as_numbers).equals(model.predict(frame))
    model = model_of(as_numbers, tmp_path)
    assert model.predict(frame).equals(model.predict(as_numbers))


def test_many_unknown_categories_are_refused_and_a_few_are_not(model):
    frame = loans(100)
    assert len(model.predict(frame.assign(job=["pilot"] * 4 + ["clerk"] * 96))) == 100
    with pytest.raises(UserError, match="'job'.*'pilot'.*--categorical"):
        model.predict(frame.assign(job="pilot"))
    assert len(model.predict(frame.assign(job="pilot"), categorical="job")) == 100


# Labels and groups


def test_a_category_that_turns_blank_is_refused(model, tmp_path):
    with pytest.raises(UserError, match=r"'job'.*\(missing\)"):
        model.predict(loans().assign(job=None))
    with pytest.raises(UserError, match=r"domain 'east'.*'job'"):
        job(in_east(loans(), "job", lambda cell: None), tmp_path)


def test_a_duration_is_no_number(model):
    with pytest.raises(UserError, match="'age' holds durations"):
        model.predict(loans().assign(age=lambda rows: pd.to_timedelta(rows["age"], "D")))


def test_bad_arguments_in_python_are_named(model):
    with pytest.raises(UserError, match="DataFrame"):
        model.predict(loans().to_numpy())
    with pytest.raises(UserError, match="--top"):
        model.predict(loans(), top="0.1")


def test_y_and_n_are_yes_and_no(model, tmp_path):
    frame = loans()
    letters = frame.assign(approved=frame["approved"].str[0].str.upper())
    assert model.evaluate(letters) == model.evaluate(frame) and model.evaluate(frame)["acc"] > 0.85
    mixed = read(in_east(frame, "approved", lambda cell: cell[0].upper()), tmp_path)
    assert mixed.classes == ("no", "yes") and np.array_equal(mixed.y, frame["approved"] == "yes")


@pytest.mark.parametrize("held_out", ["east", "north"])
@pytest.mark.parametrize(
    ("column", "spelling", "flags"),
    [
        ("approved", {"yes": "ja", "no": "nein"}, {}),
        ("approved", {"yes": "ja", "no": "no"}, {}),
        ("sex", {"female": "W", "male": "M"}, {"sensitive": "sex=female"}),
        ("sex", {"female": "W", "male": "M"}, {}),
    ],
)
def test_a_domain_with_its_own_spelling_is_refused(tmp_path, held_out, column, spelling, flags):
    with pytest.raises(UserError, match=f"'east'.*'{column}'.*'(ja|nein|W|M)'"):
        job(in_east(loans(), column, spelling.get), tmp_path, test_envs=[held_out], **flags)


def test_one_unknown_label_is_refused_at_prediction(model):
    frame = loans()
    frame.loc[5, "approved"] = "yse"
    with pytest.raises(UserError, match="'approved'.*'yse'.*--na_values"):
        model.evaluate(frame)
    unlabelled = frame.assign(approved=frame["approved"].mask(frame.index == 5))
    assert model.evaluate(frame, na_values="approved=yse") == model.evaluate(unlabelled)
    found, without = model.evaluate(unlabelled), model.evaluate(frame.drop(5))
    assert {name for name in found if found[name] != without[name]} <= set(NEED_NO_LABEL)


def test_the_positive_class_is_asked_for_unless_it_is_plain(tmp_path):
    frame = loans()
    approved = frame["approved"] == "yes"
    for values in ("rejected", "approved"), (2, 1):
        with pytest.raises(UserError, match=f"--label 'approved={values[1]}'"):
            read(frame.assign(approved=np.where(approved, *values[::-1])), tmp_path, label="approved")
    for values in ("no", "yes"), (False, True), (0, 1), (-1, 1), ("N", "Y"):
        samples = read(frame.assign(approved=np.where(approved, *values[::-1])), tmp_path, label="approved")
        assert np.array_equal(samples.y, approved)
    frame["approved"] = pd.Categorical.from_codes(
        approved.astype(int), ["rejected", "approved"], ordered=True
    )
    data = domainbed_fair.from_dataframe(frame, **LOANS | {"label": "approved"})
    assert model_of(data, tmp_path, 1).info["classes"] == ["rejected", "approved"]


@pytest.mark.parametrize(
    ("spec", "expected"),
    [
        ("age>=25", lambda frame: frame["age"] >= 25),
        ("age < 25", lambda frame: frame["age"] < 25),
        ("age<=25", lambda frame: frame["age"] <= 25),
        ("job=clerk, NURSE", lambda frame: frame["job"] != "Ölbauer"),
        ("ratio>2", lambda frame: frame["ratio"] > 2),
        ("a>b=x,y", lambda frame: frame["a>b"] == "x,y"),
    ],
)
def test_forms_of_a_label(tmp_path, spec, expected):
    frame = loans().assign(ratio=np.resize([1, 3, np.inf, -np.inf], 900))
    frame["a>b"] = np.resize(["x,y", "x", "y", "z"], 900)
    assert np.array_equal(read(frame, tmp_path, label=spec).y, expected(frame))


def test_a_domain_of_several_columns(tmp_path):
    samples = read(loans(), tmp_path, domain=["region", "age>=50"])
    assert samples.domains[:3] == ("east & <50", "east & >=50", "north & <50") and len(samples.domains) == 6


def test_a_region_called_na(tmp_path):
    frame = in_east(loans(), "region", lambda cell: "NA")
    with pytest.raises(UserError, match="--categorical 'region'.*--na_values 'region=NA'"):
        read(frame, tmp_path)
    assert read(frame, tmp_path, categorical="region").domains == ("NA", "north", "south")
    assert read(frame, tmp_path, na_values="region=NA").caveats == ("dropped 300 rows with no domain",)


def test_missing_value_codes_hold_in_training_and_in_prediction(tmp_path):
    frame = loans().astype({"age": float})
    frame.loc[:49, "age"], frame.loc[50:99, "rate"] = 999, -1
    codes = ["age=999", "-1"]
    samples = read(frame, tmp_path, sensitive="age>60", na_values=codes)
    assert np.array_equal(samples.z, frame["age"][50:] > 60) and np.isnan(samples.x).sum() == 50
    model = model_of(frame, tmp_path, na_values=codes)
    assert model.predict(frame).equals(model.predict(frame.replace([999, -1], np.nan)))


# Kinds of columns


def test_padded_codes_are_their_own(tmp_path):
    frame = loans().assign(code=np.resize(["0731", "731", "12", "13"], 900))
    frame["region"] = frame["region"].map({"east": "0731", "north": "731", "south": "9"})
    samples = read(frame, tmp_path)
    assert samples.domains == ("9", "0731", "731")
    assert samples.columns[1] == Column("code", ("12", "13", "0731", "731", "(missing)"))


def test_a_declared_type_is_believed(tmp_path):
    frame = loans(3000).assign(code=np.resize(np.arange(100, 120), 3000))
    frame.astype({"code": "category"}).to_parquet(tmp_path / "typed.parquet")
    for index, (data, flags) in enumerate(
        [
            (domainbed_fair.from_dataframe(frame.astype({"code": "category"}), **LOANS), {}),
            (domainbed_fair.from_dataframe(frame, **LOANS, categorical="code"), {}),
            (tmp_path / "typed.parquet", LOANS),
            (frame, {"categorical": ["code"]}),
        ]
    ):
        (tmp_path / str(index)).mkdir()
        assert model_of(data, tmp_path / str(index), 1, **flags).model.encoding.block_sizes == [20, 3, 2]


def test_diagnosis_codes_name_their_flag(tmp_path):
    frame = loans().assign(diagnosis=np.resize([*map(str, range(400, 440)), "250.83", "V57"], 900))
    with pytest.raises(UserError, match="'V57'.*--categorical 'diagnosis'"):
        read(frame, tmp_path)
    assert "V57" in read(frame, tmp_path, categorical="diagnosis").columns[1].categories


def test_a_job_names_a_column_that_its_own_rows_leave_out(tmp_path):
    frame = loans().assign(branch=np.resize([f"b{number}" for number in range(400)], 900))
    assert "branch" in [column.name for column in read(frame, tmp_path).columns]
    rows = job(frame, tmp_path).rows
    assert "branch" not in rows.account["inputs"] and "jobs leave out 'branch'" in " ".join(rows.caveats)


def test_a_flag_keeps_what_looks_like_an_id(tmp_path):
    frame = loans().assign(wealth_index=np.random.default_rng(0).permutation(900))
    assert (
        "Left out 'wealth_index': it looks like an id; --numeric keeps it" in read(frame, tmp_path).understood
    )
    assert "wealth_index" in job(frame, tmp_path, numeric="wealth_index").data.encoding.names


def test_an_infinite_input_is_the_largest(model):
    scores = model.predict(
        loans(3).assign(income=[np.inf, 1e9, np.nan], owner=False, age=40, rate=2, job="clerk")
    )
    infinite, huge, missing = scores["probability_yes"]
    assert infinite == pytest.approx(huge) and infinite > missing + 0.1


# Row i out is row i in


def test_rows_with_next_to_nothing_keep_their_places(model, tmp_path):
    frame = loans(4).drop(columns=["approved", "sex", "region"])
    frame.insert(0, "id", [1, 4, 5, 7])
    header, *lines = frame.to_csv(index=False).splitlines()
    text = "\n".join([header, lines[0], ",,,,,", "3", "  ", "", lines[1], lines[2], "6,", lines[3], "8", ""])
    (tmp_path / "a.csv").write_text(text)
    scores = model.predict(tmp_path / "a.csv", keep="id")
    assert scores["id"].tolist() == ["1", None, "3", "4", "5", "6", "7", "8"]
    expected = model.predict(frame)["probability_yes"].tolist()
    assert scores["probability_yes"][[0, 3, 4, 6]].tolist() == pytest.approx(expected, abs=1e-5)


def test_kept_columns_are_copied_exactly(model, tmp_path):
    frame = loans(3).assign(id=pd.array([42, None, 2**62 + 1], "Int64"))
    assert model.predict(frame, keep="id")["id"].equals(frame["id"])
    frame.to_parquet(tmp_path / "a.parquet")
    model.save(tmp_path / "model")
    flags = ["--input", tmp_path / "a.parquet", "--output", tmp_path / "out.csv", "--keep", "id"]
    succeed("predict", "--model", tmp_path / "model", *flags)
    written = pd.read_csv(tmp_path / "out.csv", dtype=str, keep_default_na=False)
    assert written["id"].tolist() == ["42", "", str(2**62 + 1)] and set(written["prediction"]) <= {
        "yes",
        "no",
    }


@pytest.mark.parametrize("values", [(0, 1), (False, True), (0.0, 1.0), ("0", "1"), (" no", " yes")])
def test_predictions_have_the_labels_own_values(tmp_path, values):
    frame = loans()
    frame["approved"] = np.where(frame["approved"] == "yes", values[1], values[0])
    frame.columns = range(len(frame.columns))
    data = domainbed_fair.from_dataframe(frame, label=7, sensitive=5, domain=6)
    predictions = model_of(data, tmp_path).predict(frame)["prediction"]
    assert (predictions == frame[7]).mean() > 0.85 and predictions.dtype.kind == frame[7].dtype.kind


def test_predict_measures_each_domain(model, tmp_path):
    frame = loans()
    by_domain = model.evaluate_by_domain(frame)
    assert by_domain == {name: model.evaluate(rows) for name, rows in frame.groupby("region")}
    model.save(tmp_path / "model")
    flags = ["--input", write_table(frame, tmp_path), "--output", tmp_path / "out.csv"]
    assert f"{by_domain['north']['dp']:.4f}" in succeed("predict", "--model", tmp_path / "model", *flags)


def test_rows_with_no_label_count_in_parity_as_they_do_in_an_audit(model):
    frame = loans()
    decided = frame.assign(decision=model.predict(frame)["prediction"])
    # As with loans, the outcome is known for the accepted, and for hardly anyone else.
    known = (decided["decision"] == "yes") | (frame.index % 10 == 0)
    partly = decided.assign(approved=frame["approved"].where(known))
    found, audited = (
        model.evaluate(partly),
        domainbed_fair.audit(partly, prediction="decision", sensitive="sex"),
    )
    assert found["dp"] == model.evaluate(frame)["dp"] != model.evaluate(frame[known])["dp"]
    assert found["dp"] == pytest.approx(audited.set_index("metric").loc["dp", "value"])
    assert found["acc"] == model.evaluate(frame[known])["acc"]


def test_a_domain_with_no_labels_has_parity_and_no_accuracy(model):
    east = model.evaluate_by_domain(in_east(loans(), "approved", lambda cell: None))["east"]
    assert east["acc"] is None and east["dp"] == model.evaluate_by_domain(loans())["east"]["dp"]


# Names of domains


def test_domains_named_like_flags_and_like_indices(tmp_path):
    path = write_table(in_east(loans(), "region", lambda cell: "-east"), tmp_path)
    flags = ["--dataset", path, *LOAN_FLAGS, "--steps", 1, "--output_dir", tmp_path / "a"]
    assert "test (-east)" in succeed("train", *flags, "--test_env", "-east")
    assert "unknown flag '--test_evn'" in refusal("train", *flags, "--test_evn", "north")
    numbered = domainbed_fair.from_dataframe(loans().assign(region=np.resize([1, 2, 3], 900)), **LOANS)
    assert model_of(numbered, tmp_path, 1, test_envs=1).info["held_out"] == ["1"]


# What is too small


def test_a_handful_of_odd_rows_change_no_weight(tmp_path):
    frame = loans(3000)
    expected = weights(job(frame, tmp_path, "FEDORA_NoT").algorithm)
    for rows in 12, 40:
        with_west = job(pd.concat([frame, loans(rows, 1).assign(region="west")]), tmp_path, "FEDORA_NoT")
        assert "'west'" in with_west.records[-1]["caveats"][0]
        assert torch.equal(weights(with_west.algorithm), expected)


def test_tiny_groups_set_no_penalty(tmp_path):
    frame = loans()
    frame.loc[[1, 2, 4], "sex"] = "X"
    training = job(frame, tmp_path, "FTCS")
    assert training.rows.group_names == ["female", "male"] == training.rows.public_groups
    assert training.records[-1]["caveats"] == ["the group 'X' is too small to train on"]
    frame.loc[:47, "sex"] = np.repeat(list("WXYZ"), 12)
    assert job(frame, tmp_path).rows.group_names == ["female", "male", "W, X, Y, Z"]


def test_under_adaptation_a_group_of_the_target_alone_is_its_own(tmp_path):
    frame = in_east(loans(), "sex", lambda cell: "diverse" if cell == "male" else cell)
    flags = LOANS | {"task": "domain_adaptation"}
    rows = prepared(write_table(frame, tmp_path), "FCR", flags=flags).rows
    assert {rows.group_names[group] for group in rows.unlabeled.z.tolist()} == {"diverse", "female"}


def test_a_column_that_nearly_gives_the_label_away_reaches_the_records(tmp_path):
    frame = loans()
    frame["paid"] = (frame["approved"] == "yes") ^ (frame.index % 33 == 0)
    frame.loc[:9, "sex"] = None
    record = job(frame, tmp_path).records[-1]
    assert record["caveats"][0] == "dropped 10 rows with no group"
    assert record["caveats"][1].startswith("'paid' alone gives the label away in 97%")
    assert (record["label"], record["sensitive"], record["domain"]) == ("approved=yes", ["sex"], ["region"])


# What is stored names nobody


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("bins", [0, 16, 255])
def test_no_stored_number_is_one_that_few_rows_have(seed, bins):
    rng = np.random.default_rng(seed)
    rows = rng.integers(30, 3000)
    values = np.where(rng.random(rows) < rng.random(), 0, rng.lognormal(10, 2, rows)).astype(np.float32)
    (numeric,) = TableEncoding.fit(values[:, None], np.arange(rows), (Column("income"),), bins).numeric
    distinct, counts = np.unique(values.astype(float), return_counts=True)
    assert not {numeric.fill, *numeric.edges} & set(distinct[counts < 20])


def test_a_model_file_holds_no_rare_value_and_no_dropped_column(tmp_path):
    frame = loans().assign(ssn=[f"078-05-{row:04}" for row in range(900)])
    frame["given"] = np.where(frame.index % 2, "Maria", frame.index.map(lambda row: f"Zebedee{row % 200}"))
    frame.loc[frame.index % 100 == 1, ["sex", "income"]] = ["Zebedee", 987_654]
    data = domainbed_fair.from_dataframe(frame, **LOANS, drop="ssn", na_values="ssn=0")
    model = model_of(data, tmp_path, 1)
    stored = json.dumps(model.info)
    assert "Maria" in stored and "Zebedee" not in stored and "987654" not in stored
    assert list(pd.read_parquet(next(tmp_path.glob("job/*.parquet")))) == [*loans(), "given"]
    assert not [path for path in tmp_path.glob("job/*") if b"ssn" in path.read_bytes()]


def test_a_domain_with_no_labels_is_named(tmp_path):
    frame = loans()
    frame["approved"] = frame["approved"].where(frame["region"] != "east")
    assert read(frame, tmp_path).caveats[1].startswith("no row of 'east' is left")
