"""`audit`, and the intervals that it shares with the report."""

import subprocess
import sys

import fairlearn.metrics as fair
import numpy as np
import pandas as pd
import pytest
import sklearn.metrics as sk
from helpers import refusal, run, succeed, write_table

import domainbed_fair
from domainbed_fair import metrics
from domainbed_fair.correction.notions import People
from domainbed_fair.intervals import Sample
from domainbed_fair.lib import outputs

FLAGS = {"score": "risk", "label": "repaid=yes", "sensitive": ["sex", "age>=50"], "domain": "region"}
ARGUMENTS = ["--score", "risk", "--label", "repaid=yes", "--sensitive", "sex", "--domain", "region"]


def scored(rows=6000, seed=0):
    """The north is fair, the south is not, and the east is at the level."""
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "sex": rng.choice(["f", "m"], rows),
            "age": rng.integers(20, 80, rows),
            "region": np.resize(["north", "south", "east"], rows),
            "w": rng.uniform(1, 4, rows).round(2),
        }
    )
    lag = frame["region"].map({"north": 0, "south": 1, "east": 0.27}) * (frame["sex"] == "f")
    merit = rng.normal(size=rows) - lag
    repaid = np.where(merit + rng.normal(size=rows) > 0, "yes", "no")
    return frame.assign(risk=(1 / (1 + np.exp(-merit))).round(3), repaid=repaid)


def figures(found, attribute="sex", domain="south"):
    return found.query("attribute == @attribute and domain == @domain").set_index("metric")


@pytest.mark.parametrize("weight", [None, "w"])
@pytest.mark.parametrize(("attribute", "domain"), [("sex", "south"), ("age>=50", "(all)")])
def test_equal_to_fairlearn(weight, attribute, domain):
    rows = scored()
    found = figures(domainbed_fair.audit(rows, **FLAGS, weight=weight), attribute, domain)["value"]
    rows = rows if domain == "(all)" else rows.query("region == @domain")
    y, said, weights = rows["repaid"] == "yes", rows["risk"] > 0.5, rows[weight] if weight else None
    groups = rows["sex"] if attribute == "sex" else np.where(rows["age"] >= 50, ">=50", "<50")
    given = {"y_true": y, "y_pred": said, "sensitive_features": groups, "sample_weight": weights}
    expected = {
        "dp": fair.demographic_parity_ratio(**given),
        "dp_diff": fair.demographic_parity_difference(**given),
        "eopp_ratio": fair.equal_opportunity_ratio(**given),
        "eopp_diff": fair.equal_opportunity_difference(**given),
        "eo_ratio": fair.equalized_odds_ratio(**given),
        "eo_diff": fair.equalized_odds_difference(**given, agg="mean"),
        "acc": sk.accuracy_score(y, said, sample_weight=weights),
        "precision": sk.precision_score(y, said, sample_weight=weights),
        "auroc": sk.roc_auc_score(y, rows["risk"], sample_weight=weights),
    }
    rates = {
        "selection_rate": fair.selection_rate,
        "tpr": fair.true_positive_rate,
        "fpr": fair.false_positive_rate,
    }
    by_group = fair.MetricFrame(
        metrics=rates,
        y_true=y,
        y_pred=said,
        sensitive_features=groups,
        sample_params=dict.fromkeys(rates, {"sample_weight": weights}),
    ).by_group
    expected |= {f"{name}[{group}]": value for (group, name), value in by_group.stack().items()}
    assert found[list(expected)].to_dict() == pytest.approx(expected)


def coverage(rows, groups, gap, weighted=False, repeats=1500):
    """For each metric, the share of its intervals that hold the true value."""
    rng = np.random.default_rng(rows + groups)

    def measured(domains, size):
        domain, z = np.arange(domains).repeat(groups * size), np.arange(domains * groups * size) % groups
        merit = rng.normal(size=len(z)) + gap * z / (groups - 1) - 0.3
        y, weight = (
            (merit + rng.normal(size=len(z)) > 0).astype(int),
            rng.uniform(1, 1 + 5 * weighted, len(z)),
        )
        splits = metrics.Splits(y, z, groups, np.full(domains, groups * size), weight)
        values = splits.measure(np.c_[-merit, merit], (merit > 0).astype(int), 0)
        people = People(y, z, domain, 2, groups, weight)
        sample = Sample(values["totals"], people.squares, np.ones((domains, groups), bool))
        return values, sample.bounds() | sample.score_bounds(values)

    truth, (values, bounds) = measured(1, 400_000)[0], measured(repeats, rows)
    return {
        name: ((low <= truth[name]) & (truth[name] <= high))[~np.isnan(values[name])].mean()
        for name, (low, high) in bounds.items()
    }


@pytest.mark.parametrize(
    ("rows", "groups", "gap", "weighted"), [(20, 2, 0.5, False), (20, 4, 0, True), (200, 2, 1, True)]
)
def test_intervals_cover(rows, groups, gap, weighted):
    found = coverage(rows, groups, gap, weighted)
    assert found.keys() == metrics.METRICS.keys() and min(found.values()) >= 0.93, found
    assert found["dp"] < 0.995 or rows == 20


def test_verdicts_and_the_rows_that_would_settle_one():
    found = domainbed_fair.audit(scored(), **FLAGS).query("attribute == 'sex'")
    verdicts = found.dropna(subset="verdict").set_index("domain")
    assert set(verdicts["metric"]) == {"dp"}
    assert verdicts["verdict"][["north", "south", "east"]].tolist() == ["pass", "fail", "unclear"]
    needed, east = figures(found, domain="east")["value"]["rows_needed"], scored().query("region == 'east'")
    for share, verdicts in (0.4, {"unclear"}), (1.2, {"pass", "fail"}):
        copies = pd.concat([east] * max(round(share * needed / len(east)), 1))
        assert (
            set(domainbed_fair.audit(copies, score="risk", sensitive="sex")["verdict"].dropna()) <= verdicts
        )


def test_copies_of_a_unit_narrow_no_interval():
    rows = scored(900).assign(person=lambda frame: frame.index)
    once, thrice = (domainbed_fair.audit(pd.concat([rows] * n), **FLAGS, unit="person") for n in (1, 3))
    assert figures(thrice).loc["dp", ["low", "high"]].tolist() == pytest.approx(
        figures(once).loc["dp", ["low", "high"]].tolist()
    )


def test_predictions_in_any_spelling_equal_their_scores():
    rows = scored()
    expected = figures(domainbed_fair.audit(rows, **FLAGS))["value"].drop(list(metrics.SCORE_METRICS))
    positive, flags = rows["risk"] > 0.5, FLAGS | {"score": None}
    for said, spec in [
        (positive, "p"),
        (positive.astype(int), "p"),
        (np.where(positive, "Yes", "No"), "p"),
        (np.where(positive, "lend", "refuse"), "p=lend"),
        (rows["risk"], "p>0.5"),
    ]:
        assert figures(domainbed_fair.audit(rows.assign(p=said), **flags, prediction=spec))["value"].equals(
            expected
        )


def test_a_model_that_approves_nobody_passes_nowhere():
    found = domainbed_fair.audit(scored().assign(p=0), prediction="p", sensitive="sex", label="repaid")
    assert found["verdict"].dropna().tolist() == ["unclear"]
    assert figures(found, domain="(all)")["value"][["selection_rate", "recall"]].tolist() == [0, 0]


def test_rules_intersections_and_missing_labels():
    rows = scored().assign(
        points=lambda frame: (frame["risk"] * 1000).round(),
        repaid=lambda frame: frame["repaid"].mask(frame["risk"] < 0.3),
    )
    flags = FLAGS | {"score": "points"}
    quota = domainbed_fair.audit(rows, **flags, top=0.1, intersect=True)
    assert quota.query("metric == 'selection_rate'")["value"].tolist() == pytest.approx([0.1] * 12)
    assert "selection_rate[f & >=50]" in figures(quota, "sex & age>=50").index
    cut, south = (
        figures(domainbed_fair.audit(rows, **flags, threshold=700))["value"],
        rows.query("region == 'south'"),
    )
    assert cut["selection_rate"] == pytest.approx((south["points"] >= 700).mean())  # of all, labelled or not
    assert cut["acc"] == pytest.approx(south.dropna().eval("(points >= 700) == (repaid == 'yes')").mean())


def test_three_classes_and_a_tiny_group():
    rows = scored().assign(grade=lambda frame: pd.cut(frame["risk"], 3, labels=list("abc")).astype(str))
    rows.loc[:4, "sex"] = "x"
    found = figures(
        domainbed_fair.audit(rows, prediction="grade", label="grade", sensitive="sex"), domain="(all)"
    )
    rates = pd.crosstab(rows["sex"], rows["grade"], normalize="index").drop("x")
    assert (
        found["value"]["dp"] == pytest.approx((rates.min() / rates.max()).min())
        and found["value"]["acc"] == 1
    )
    assert not [name for name in found.index if "[x]" in name]


def test_the_command(tmp_path):
    arguments = ["audit", "--input", write_table(scored(), tmp_path), *ARGUMENTS]
    for _ in range(2):
        text = succeed(*arguments, "--csv", tmp_path / "a.csv", "--html", tmp_path / "a.html")
    assert "1 fail (south), 1 unclear (east), 1 pass" in text and len(text.splitlines()) < 30
    assert (tmp_path / "a.csv").read_text().startswith("attribute,domain,metric,value,low,high,verdict\n")
    codes = [
        run(*arguments, "--exit_on", worst, "--fairness_level", level).code
        for worst, level in [("fail", 0.8), ("fail", 0.3), ("unclear", 0.3), ("unclear", 0.1)]
    ]
    assert codes == [1, 0, 1, 0]
    assert "an input" in refusal(*arguments, "--csv", tmp_path / "people.csv")
    code = (
        "import sys; from domainbed_fair.__main__ import main; main(sys.argv[1:]); assert 'torch' not in "
        "sys.modules"
    )
    subprocess.run([sys.executable, "-c", code, *map(str, arguments)], check=True, capture_output=True)


@pytest.mark.parametrize(
    ("change", "flags", "cause"),
    [
        ({"risk": lambda frame: frame["risk"] * 100}, [], "no probability"),
        ({"risk": "high"}, [], "is no number"),
        ({"risk": None}, [], "no row is left"),
        ({"sex": "f"}, [], "1 groups"),
        ({"w": -1}, ["--weight", "w"], "negative"),
        ({}, ["--prediction", "repaid"], "either"),
        ({}, ["--label", "region"], "two classes"),
        ({}, ["--label", "sex"], "the positive one"),
        ({}, ["--fairness_level", 80], "between 0 and 1"),
    ],
)
def test_refusals(tmp_path, change, flags, cause):
    assert cause in refusal(
        "audit", "--input", write_table(scored(300).assign(**change), tmp_path), *ARGUMENTS, *flags
    )


def audited(frame, folder, *flags):
    path = write_table(frame, folder)
    outcome = run(
        "audit", "--input", path, "--prediction", "said", "--sensitive", "sex", "--domain", "region", *flags
    )
    return outcome.code, " ".join((outcome.out + outcome.err).split())


def by_rates(*cells):
    """Each cell is a region, a sex, its rows, and the share of them that are positive."""
    return pd.concat(
        pd.DataFrame(
            {"region": region, "sex": sex, "said": np.where(np.arange(rows) < share * rows, "yes", "no")}
        )
        for region, sex, rows, share in cells
    )


def test_a_failure_of_all_rows_together_is_told_and_guarded(tmp_path):
    frame = by_rates(
        ("a", "f", 9000, 0.3), ("a", "m", 1500, 0.3), ("b", "f", 1500, 0.8), ("b", "m", 9000, 0.8)
    )
    code, text = audited(frame, tmp_path, "--exit_on", "fail")
    assert code == 1 and "by domain: 2 pass. All rows together: fail" in text
    assert "The group 'f' is decided positive least often" in text
    assert "rename it" in audited(frame.replace("a", "(all)"), tmp_path)[1]


def test_missing_decisions_cannot_make_a_pass(tmp_path):
    frame = by_rates(("a", "f", 2000, 0.5), ("a", "m", 2000, 0.5))
    assert audited(frame, tmp_path, "--exit_on", "unclear")[0] == 0
    gaps = by_rates(("a", "f", 1000, 0)).assign(said=None)
    code, text = audited(pd.concat([frame, gaps]), tmp_path, "--exit_on", "unclear")
    assert code == 1 and "33% of 'f', 0% of 'm' have none" in text
    code, text = audited(
        pd.concat([frame, frame.assign(region="b", said=None)]), tmp_path, "--exit_on", "unclear"
    )
    assert code == 1 and "1 unclear (b), 1 pass" in text


def test_the_top_of_the_page_names_groups_that_were_not_measured(tmp_path):
    frame = by_rates(("a", "f", 2000, 0.5), ("a", "m", 2000, 0.5), ("a", "x", 19, 0))
    audited(frame, tmp_path, "--html", tmp_path / "page.html")
    assert "Too small to measure" in (tmp_path / "page.html").read_text().partition("</dl>")[0]
    assert not outputs.may_replace(tmp_path / "page.html", outputs.REPORT)
