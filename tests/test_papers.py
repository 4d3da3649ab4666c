"""What the two papers' experiments stand on: the schedule, self-training, and the made-up datasets."""

import json

import numpy as np
import pytest
import torch
from helpers import first_batch, launch, prepared, refusal, succeed, trained, write_table

import domainbed_fair
from domainbed_fair import networks
from domainbed_fair.data.data_info import with_data
from domainbed_fair.optim.optimization import cycle_rates, optimizers_of
from domainbed_fair.readers import factors, shapes, synthetic

ADAPTING = {"task": "domain_adaptation"}


def test_every_optimiser_follows_the_cycles_from_its_own_rate(table):
    model = prepared(table, "DANN", lr=0.01, lr_d=0.002).algorithm
    for cycles_done, share in (0, 0.04), (0.25, 1), (0.625, 0.5), (1.25, 1):
        cycle_rates(model, cycles_done)
        rates = sorted(optimizer.param_groups[0]["lr"] for optimizer in optimizers_of(model))
        assert rates == pytest.approx([0.002 * share, 0.01 * share])
    assert trained(table, "ERM", 40, lr=0.01, lr_cycles=2).algorithm.optimizer.param_groups[0]["lr"] < 0.001


@pytest.mark.parametrize("frozen", [True, False])
def test_batch_normalisation_learns_only_if_asked(frozen):
    hparams = {"backbone": "resnet18", "backbone_weights": "random", "freeze_bn": frozen}
    network = networks.Featurizer((3, 32, 32), with_data(hparams, (3, 32, 32))).train()
    network(torch.rand(4, 3, 32, 32))
    means = [module.running_mean for module in network.modules() if hasattr(module, "running_mean")]
    assert all(mean.any() != frozen for mean in means)


def test_self_training_starts_after_the_warm_up_and_records_its_cells(table):
    training = trained(table, "FCR", 101, flags=ADAPTING | {"checkpoint_freq": 25}, confidence=0.6)
    assert [record["transfer_loss"] > 0 for record in training.records] == [False] * 3 + [True] * 2
    last = training.records[-1]
    assert all(last[f"target_consistency_z{z}_y{y}"] > 0 for z in (0, 1) for y in (0, 1))
    counts = sum(np.array(last[f"env{env}_out_counts"]) for env in training.sources)
    assert last["teacher_error_z0_y1"] == pytest.approx(counts[0, 1, 0] / counts[0, 1].sum())


def test_a_warm_up_is_never_selected_and_a_weak_teacher_is_named(tmp_path):
    frame = synthetic.biased_frame(4000)
    table = write_table(frame.assign(label=(frame["x0"] > 0).astype(int)), tmp_path)
    # Self-training at this weight is ruin, so the warm-up's checkpoints are the best.
    hparams = {"source_weight": 1000, "confidence": 0.5, "warm_up": 0.9}
    succeed(
        *launch(
            table,
            tmp_path,
            "--algorithms",
            "FCR",
            "--steps",
            101,
            "--checkpoint_freq",
            45,
            "--test_envs",
            "s0",
            "--hparams",
            hparams,
        )
    )
    assert [path.name for path in tmp_path.glob("*/model_step*")] == ["model_step100.safetensors"]
    assert "began with a teacher" not in succeed("collect_results", "--input_dir", tmp_path)
    succeed(*launch(table, tmp_path / "cold", "--algorithms", "FCR", "--hparams", {"warm_up": 0}))
    text = " ".join(succeed("collect_results", "--input_dir", tmp_path / "cold").split())
    assert "FCR (4 of 4 runs): self-training began with a teacher that was wrong on a third" in text


def test_eiil_keeps_its_optimiser_where_the_penalty_does_not_change(table):
    for weight, steps_remembered in (1, 20), (10, 10):
        model = trained(
            table, "EIIL", 20, irm_lambda=weight, irm_penalty_anneal_iters=10, pretrain_steps=20
        ).algorithm
        assert {int(state["step"]) for state in model.optimizer.state.values()} == {steps_remembered}


def test_the_control_sees_the_weak_view(image_table):
    training, seen = prepared(image_table, "ERM_WeakView"), []
    training.algorithm.featurizer.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    training.algorithm.update(batch := first_batch(training))
    assert seen[0].shape == batch.x.shape and not torch.allclose(seen[0], batch.x, atol=0.1)


@pytest.mark.parametrize(
    ("shift", "cells_swap", "growth"),
    [("Sshift1", False, 1.2), ("Sshift2", True, 1), ("Dshift", False, 1.7), ("Hshift", True, 1.7)],
)
def test_the_shapes_shift_as_the_paper_says(shift, cells_swap, growth):
    samples = shapes.make_shapes(shift, 16)
    source, target = (counts.ravel() / counts.sum() for counts in samples.cell_counts())
    assert source == pytest.approx([0.1, 0.4, 0.4, 0.1], abs=0.03)
    assert target == pytest.approx([0.4, 0.1, 0.1, 0.4] if cells_swap else source, abs=0.03)
    middle = samples.x[:, 8, 8].astype(int)
    assert np.array_equal(middle[:, 1] > 0, samples.z == 1) and not middle[:, 2].any()
    # Where the room is all blue, a pixel with no blue is the object's.
    in_blue = (samples.x[:, 0, 0, 2] > 0) & (samples.x[:, -1, 0, 2] > 0)
    areas = (samples.x[..., 2] == 0).sum((1, 2))
    before, after = (areas[in_blue & (samples.domain == env)].mean() for env in (0, 1))
    assert after / before == pytest.approx(1, abs=0.05) if growth == 1 else after / before > growth


def test_the_factor_table_has_the_factors_and_the_shifts_that_it_says():
    samples = factors.make_factor_table(covariate_shift=1.0, dependence_shift=0.8)
    found, target = factors.factors_of(samples.x), samples.domain == 3
    assert factors.rendered(found) == pytest.approx(samples.x, abs=1e-5)
    assert np.mean((found.sensitive > 0) == samples.z) > 0.999
    assert found.style[target].mean() == pytest.approx(1, abs=0.02)
    for rows, dependence in (target, -0.3), (~target, 0.5):
        y, z = samples.y[rows], samples.z[rows]
        assert y[z == 1].mean() - y[z == 0].mean() == pytest.approx(dependence, abs=0.04)
        assert np.mean((found.semantic[rows, 0] > 0) == y) == pytest.approx(0.84, abs=0.02)
    assert np.array_equal(factors.make_factor_table(0, 0).x[~target], samples.x[~target])


def test_experiments_are_named_by_the_dial_that_sets_them_apart(tmp_path):
    for shift in 0, 1:
        flags = ["--algorithms", "ERM", "--n_hparams", 1, "--n_trials", 1, "--steps", 5, "--source_envs", "A"]
        succeed(
            "sweep",
            "launch",
            "--datasets",
            "FactorTable",
            *flags,
            "--output_dir",
            tmp_path,
            "--hparams",
            {"covariate_shift": shift},
        )
    assert "FactorTable [covariate_shift=1.0]" in succeed("collect_results", "--input_dir", tmp_path)


def test_one_source_is_tested_on_all_the_others(table, tmp_path):
    succeed(*launch(table, tmp_path, "--source_envs", "s1"))
    (job,) = tmp_path.glob("*/results.jsonl")
    assert json.loads(job.read_text().splitlines()[0])["args"]["test_envs"] == [0, 2, 3]
    assert {"s0", "s2", "s3"} <= set(domainbed_fair.results(tmp_path)["test_env"])
    assert "trained on s1 alone" in " ".join(succeed("collect_results", "--input_dir", tmp_path).split())
    assert "drop --test_envs" in refusal(*launch(table, tmp_path, "--source_envs", "s1", "--folds", 2))
    assert "leaves none" in refusal(*launch(table, tmp_path, "--source_envs", "s0", "s1", "s2", "s3"))


@pytest.mark.parametrize(("hparams", "marks"), [({"t_anchor": 0}, ""), ({}, "@"), ({"style_reach": 2}, "@&")])
def test_fedora_is_the_papers_or_is_marked(table, tmp_path, hparams, marks):
    flags = ["--algorithms", "FEDORA", "--test_envs", "s0", "--hparams", hparams | {"pretrain_steps": 5}]
    succeed(*launch(table, tmp_path, *flags))
    lines = succeed("collect_results", "--input_dir", tmp_path).splitlines()
    assert "".join(line[0] for line in lines if line.startswith(("@ ", "& "))) == marks


def test_the_adaptation_task_has_a_quick_start(tmp_path):
    flags = ["--task", "domain_adaptation", "--steps", 4, "--output_dir", tmp_path]
    assert "--datasets Shapes3D" in succeed("sweep", "launch", *flags)
    assert {"ERM", "LAFTR", "FCR"} <= set(domainbed_fair.results(tmp_path)["algorithm"])


def test_munit_keeps_what_tells_the_label_on_a_table(table):
    training = prepared(table, "MBDG", pretrain_steps=200)
    training.algorithm.prepare(training.train)
    x = training.train.map(torch.clone)
    column = training.data.encoding.names.index("x0")
    assert np.corrcoef(x[:, column], training.algorithm.generator(x)[:, column])[0, 1] > 0.8


@pytest.mark.parametrize(
    ("hparams", "cause"), [({"confidence": 95}, "below 1"), ({"views": "zoom"}, "need images")]
)
def test_self_training_refuses_what_could_not_work(hparams, cause, table, tmp_path):
    assert cause in refusal(*launch(table, tmp_path, "--algorithms", "FCR", "--hparams", hparams))


def test_adapted_figures_say_so(table, tmp_path):
    succeed(*launch(table, tmp_path, "--task", "domain_adaptation", "--test_envs", "s0"))
    assert "On domains that it adapted to" in " ".join(
        succeed("collect_results", "--input_dir", tmp_path).split()
    )
    succeed(
        "export",
        "--input_dir",
        tmp_path,
        "--algorithm",
        "ERM",
        "--all_domains",
        "--output",
        tmp_path / "m.safetensors",
    )
    (card,) = (path.read_text() for path in tmp_path.glob("*.md"))
    assert "never saw" not in card and "adapted to none" in card
