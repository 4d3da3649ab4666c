"""Weights, units and an order in time."""

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import prepared, trained, weights, write_table

from domainbed_fair import UserError
from domainbed_fair.data.samples import Samples
from domainbed_fair.data.splits import split_for_job
from domainbed_fair.lib.job_args import JobArgs
from domainbed_fair.readers import synthetic
from domainbed_fair.readers.roles import are_in_order_of_time


def visits(rows=1200, people=700, seed=0):
    rng = np.random.default_rng(seed)
    frame = synthetic.biased_frame(rows, seed=seed)
    return frame.assign(person=rng.integers(people, size=rows), w=rng.uniform(0.5, 3, rows).round(2))


def rows_of(frame, folder, **flags):
    return prepared(write_table(frame, folder), "ERM", flags=flags).rows


@pytest.mark.parametrize("seed", range(20))
def test_no_unit_crosses_a_split(seed):
    rng = np.random.default_rng(seed)
    y, z, domain, unit = (rng.integers(high, size=3000) for high in (2, 2, 6, rng.integers(500, 9000)))
    samples = Samples(np.empty(0), y, z, domain, ("a", "b"), ("f", "m"), tuple("012345"), unit=unit)
    forward = seed % 2 == 1
    test_envs = (int(rng.integers(1, 6)),) if forward else tuple(rng.permutation(6)[:2].tolist())
    args = JobArgs(test_envs=test_envs, forward=forward, trial_seed=seed, uda_holdout_fraction=0.3)
    splits = split_for_job(samples, args)
    sources = [split for env, split in enumerate(splits) if env not in test_envs]
    sides = [
        set(unit[np.concatenate([split[part] for split in chosen])])
        for chosen in (sources, [splits[env] for env in test_envs])
        for part in range(3)
    ]
    assert sum(map(len, sides)) == len(set.union(*sides)) and all(sides[:2] + sides[3:])
    assert len(sides[1]) / (len(sides[0]) + len(sides[1])) == pytest.approx(0.2, abs=0.08)


def test_test_rows_of_people_in_the_sources_go_and_change_no_weight(tmp_path):
    frame = visits()
    held_out = frame["site"] == "s0"
    seen = frame["person"][held_out].isin(frame["person"][~held_out]).sum()
    before = trained(write_table(frame, tmp_path), "ERM", 3, flags={"unit": "person"})
    record = before.records[-1]
    assert np.sum([record["env0_in_counts"], record["env0_out_counts"]]) == 300 - seen
    assert f"{seen} of the 300 rows of 's0' are not tested on" in record["caveats"][0]
    assert "person" not in record["inputs"] and record["unit"] == "person"
    frame.loc[held_out, "person"] = np.arange(300) - 100
    after = trained(write_table(frame, tmp_path), "ERM", 3, flags={"unit": "person"})
    assert torch.equal(weights(before.algorithm), weights(after.algorithm))


def test_a_value_of_one_person_with_many_rows_is_rare(tmp_path):
    frame = visits().assign(town="Leeds")
    frame.loc[:199, ["town", "x0"]] = ["Tinyville", 77.0]
    frame.loc[:199, "person"] = np.resize([-1, -2, -3], 200)
    encoding = rows_of(frame, tmp_path, unit="person").data.encoding
    assert "Tinyville" not in str(encoding) and "77.0" not in str(encoding)


def test_weights_reach_the_rows_and_are_no_input(tmp_path):
    frame = visits()
    frame["w"] = np.where(frame["group"] == "f", 3, 1) * (frame.index >= 8)
    rows = rows_of(frame, tmp_path, weight="w")
    assert "w" not in rows.data.encoding.names and rows.caveats == ["dropped 8 rows of weight 0"]
    given = 3.0 - 2 * rows.train.z.double()
    assert torch.allclose(rows.train.weight, given / given.mean())
    by_group = rows.data.cell_counts.sum((0, 1))
    assert by_group.sum() == pytest.approx(len(rows.train)) and by_group[0] > 2.5 * by_group[1]


@pytest.mark.parametrize(
    ("column", "value", "flags", "cause"),
    [
        ("w", -2, {"weight": "w"}, "the weight 'w' is negative in 1 rows, such as '-2'"),
        ("w", None, {"weight": "w"}, "the weight 'w' is missing or no number in 1 rows"),
        ("w", "heavy", {"weight": "w"}, "no number in 1 rows, such as 'heavy'"),
        ("w", np.inf, {"weight": "w"}, "infinite"),
        ("person", None, {"unit": "person"}, "the unit 'person' is missing in 1 rows"),
        ("w", 1, {"unit": "site"}, "must name different columns"),
        ("w", 1, {"unit": "kind0"}, "every unit of 's0' is in a source too"),
        ("w", 1, {"forward": True}, "nothing earlier to train on"),
        ("w", 1, {"domain_order": ["s1", "s0", "s3"]}, "lacks the domain 's2'"),
    ],
)
def test_refusals(tmp_path, column, value, flags, cause):
    frame = visits().astype({column: object})
    frame.loc[7, column] = value
    with pytest.raises(UserError, match=cause):
        rows_of(frame, tmp_path, **flags)


@pytest.mark.parametrize(
    ("names", "plain"),
    [
        (["9", "10", "2020"], True),
        (["2013B", "2013J", "2014B"], True),
        (["2019-11-30", "2020-01-01"], True),
        (["2019 Q4", "2020 Q1"], True),
        (["wave 1", "wave 2"], True),
        (["wave 1", "wave 10", "wave 2"], False),
        (["Q1 2020", "Q4 2019"], False),
        (["01/02/2021", "02/01/2020"], False),
        (["2019F", "2019S"], False),
        (["2019 Fall", "2019 Spring"], False),
        (["April", "May"], False),
    ],
)
def test_which_names_give_an_order_in_time(names, plain):
    assert are_in_order_of_time(names) == plain


def test_an_order_in_time_is_asked_for_and_followed(tmp_path):
    months = ["Jan", "Feb", "Mar", "Apr"]
    frame = visits().assign(site=np.resize(months, 1200))
    forward = {"forward": True, "test_envs": ["Mar"]}
    with pytest.raises(UserError, match="--domain_order"):
        rows_of(frame, tmp_path, **forward)
    frame.astype({"site": pd.CategoricalDtype(months, ordered=True)}).to_parquet(tmp_path / "a.parquet")
    for rows in (
        rows_of(frame, tmp_path, **forward, domain_order=months),
        prepared(tmp_path / "a.parquet", "ERM", flags=forward).rows,
    ):
        assert rows.samples.domains == tuple(months) and rows.sources == [0, 1]
        assert [sum(map(len, split)) for split in rows.splits] == [300, 300, 300, 0]
