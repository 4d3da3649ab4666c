"""Record each built-in's version, syntax tree and golden numbers. `make versions` runs this.

It refuses if numbers have changed and their version has not. With `--released COMMIT`, only what that
commit recorded is held to, so that a version which was never released can be recorded again.
"""

import argparse
import collections
import functools
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import torch.nn.functional as F

from domainbed_fair import algorithms, hparams_registry, metrics
from domainbed_fair.correction.chances import Chances
from domainbed_fair.correction.fitting import fit_frontier
from domainbed_fair.correction.notions import People
from domainbed_fair.decisions import Rule
from domainbed_fair.generators import base
from domainbed_fair.lib import devices, released, versions
from domainbed_fair.lib.hashing import digest
from domainbed_fair.lib.job_args import JobArgs
from domainbed_fair.readers import synthetic
from domainbed_fair.training.jobs import Pairing
from domainbed_fair.training.loop import Training

GOLDEN = Path(__file__).with_name("golden.json")
RELATIVE, ABSOLUTE = 1e-3, 1e-4  # how far a number may move
STEPS = 4
SMALL_BUFFER = 30  # values
QUICK = {  # small, and with every phase reached within the steps
    "batch_size": 8,
    "mlp_width": 16,
    "adversary_width": 8,
    "lr": 1e-3,
    "backbone": "small_cnn",
    "image_size": 16,
    "precision": "float32",
    "pretrain_steps": 3,
    "pretrain_batch_size": 8,
    "pretrain_lr": 1e-4,
    "generator_width": 8,
    "irm_penalty_anneal_iters": 2,
    "ftcs_update_every": 2,
    "ftcs_alpha": 0.1,
    "confidence": 0.5,
    "trees": 2,
}
ON_TABLES = {  # so that every term shows in a few steps; on images these would magnify rounding
    "lr": 0.02,
    "weight_decay": 0.1,
    "groupdro_eta": 1.0,
    "mmd_gamma": 100.0,
    "fatdm_alpha": 100.0,
    "farcon_beta": 10.0,
    "fair_dual_lr": 1.0,
}
VARIANTS = {
    "DANN": {"grad_penalty": 1},
    "FATDM": {"fatdm_translator": "cyclegan"},
    "FEDORA": {"t_anchor": 0, "fair_gap": "pooled", "fair_notion": "equalized_odds", "hue_turn": 0.5},
    "FTCS": {"fair_notion": "equalized_odds"},
}
# With its usual epsilon, Adam makes a full step of a gradient that is only rounding, which differs by CPU.
STEADY_ADAM = functools.partialmethod(torch.optim.Adam.__init__, eps=1e-3)
ADAPTING = {"task": "domain_adaptation"}


class _Probe(algorithms.Algorithm):
    """A linear model, whose records depend on the protocol and on no built-in."""

    def __init__(self, input_shape, num_classes, num_domains, hparams):
        super().__init__(input_shape, num_classes, num_domains, hparams)
        self.linear = torch.nn.Linear(int(np.prod(input_shape)), num_classes)
        self.optimizer = torch.optim.SGD(self.parameters(), lr=0.01)

    def update(self, batch, unlabeled=None):
        loss = F.cross_entropy(self.predict(batch.x), batch.y)
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        return {
            "loss": loss,
            "group": batch.z.float().mean(),
            "target": unlabeled.x.mean() if unlabeled else 0,
        }

    def predict(self, x):
        return self.linear(x.flatten(1))


def measure(names=algorithms.BUILT_IN):
    """The version and the numbers of the protocol, of each algorithm, and of each first stage."""
    found = collections.defaultdict(lambda: {"version": None, "numbers": {}})

    run = base.FirstStage._run

    def watched_run(stage, *arguments):
        entry, update = found[type(stage).__name__], stage.update
        entry["version"] = versions.stated_version(type(stage))
        losses = entry["numbers"].setdefault(f"{stage.data.kind} {digest(dict(stage.hparams))[:6]} loss", [])

        def watched_update(train, step):
            losses.append((loss := update(train, step)).item())
            return loss

        stage.update = watched_update
        run(stage, *arguments)

    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.dict(os.environ, DOMAINBED_FAIR_CACHE=f"{folder}/cache"),
        mock.patch.object(base.FirstStage, "_run", watched_run),
        mock.patch.object(torch.optim.Adam, "__init__", STEADY_ADAM),
        devices.cpu_threads(1),
    ):
        data = _write_data(Path(folder))
        found["protocol"] = {"version": versions.PROTOCOL, "numbers": _protocol_numbers(data)}
        for name in names:
            version = versions.stated_version(algorithms.get_algorithm_class(name))
            found[name] = {"version": version, "numbers": _algorithm_numbers(name, data)}
    return dict(found)


def complaints(recorded, measured):
    """A line for each entry whose numbers have changed while its version has not risen."""
    protocols = [entries.get("protocol", {}).get("version", 0) for entries in (recorded, measured)]
    if protocols[1] > protocols[0]:  # which reruns everything
        return []
    lines = []
    for name in sorted(recorded.keys() & measured.keys(), key=lambda name: (name != "protocol", name)):
        old, new = recorded[name], measured[name]
        shared = sorted(old["numbers"].keys() & new["numbers"].keys())
        moved = [case for case in shared if not _close(old["numbers"][case], new["numbers"][case])]
        if new["version"] < old["version"]:
            lines.append(f"{name}: its version has fallen from {old['version']} to {new['version']}")
        elif moved and new["version"] == old["version"]:
            remedy = "PROTOCOL in lib/versions.py" if name == "protocol" else "its VERSION, or a parent's"
            lines.append(f"{name}: its numbers have changed ({moved[0]}); raise {remedy}")
            if name == "protocol":  # which explains all the others
                break
    return lines


def trees():
    return {
        name: versions.tree_of(value)
        for name, value in sorted(vars(algorithms).items())
        if versions.is_built_in(value) and issubclass(value, algorithms.Algorithm)
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--released", metavar="COMMIT", help="the commit or tag of the last release")
    recorded, measured = _recorded(parser.parse_args().released), measure()
    if lines := complaints(recorded, measured):
        sys.exit("\n".join([*lines, "Nothing was recorded."]))
    entries = []
    for name, entry in sorted(measured.items()):
        old = recorded.get(name, {})
        unchanged = (
            old.get("version") == entry["version"] and recorded["protocol"]["version"] == versions.PROTOCOL
        )
        kept = old["numbers"] if unchanged else {}  # or small changes could add up
        rounded = {
            case: kept.get(case, [None if value is None else float(f"{value:.6g}") for value in values])
            for case, values in entry["numbers"].items()
        }
        entries.append(f"{json.dumps(name)}: {json.dumps(entry | {'numbers': kept | rounded})}")
    GOLDEN.write_text("{\n" + ",\n".join(entries) + "\n}\n")
    listing = "".join(f'    "{name}": "{tree}",\n' for name, tree in trees().items())
    Path(released.__file__).write_text(f'"""{released.__doc__}"""\n\nTREES = {{\n{listing}}}\n')
    print(f"Recorded the protocol and {len(measured) - 1} algorithms and first stages.")


def _recorded(commit):
    if not commit:
        return json.loads(GOLDEN.read_text())
    git = ["git", "-C", GOLDEN.parent]
    if not subprocess.check_output([*git, "ls-tree", commit, GOLDEN.name]):
        return {}
    return json.loads(subprocess.check_output([*git, "show", f"{commit}:./{GOLDEN.name}"]))


def _close(old, new):
    old, new = np.array(old, float), np.array(new, float)
    return old.shape == new.shape and np.allclose(new, old, RELATIVE, ABSOLUTE, equal_nan=True)


def _write_data(folder):
    frame = synthetic.biased_frame(1200)
    frame = frame.assign(x3=frame["x3"].mask(frame.index % 9 == 0), kind1=frame["kind1"].astype(str))
    frame.loc[frame.index % 151 == 0, "kind1"] = "rare"
    frame.to_csv(folder / "table.csv", index=False)
    images = synthetic.write_images(synthetic.biased_frame(360, domains=3), folder / "images")
    return {"table": {"dataset": folder / "table.csv"}, "images": {"dataset": images, "image": "image"}}


def _trained(name, flags, hparams):
    """None where the algorithm does not take this data."""
    flags = synthetic.TABLE_FLAGS | {"algorithm": name, "steps": STEPS, "device": "cpu"} | flags
    pairing = Pairing(JobArgs.of(flags))
    known = hparams_registry.search_space(pairing.algorithm, pairing.dataset_class, QUICK)
    wanted = QUICK if "image" in flags else QUICK | ON_TABLES
    quick = {key: value for key, value in wanted.items() if key in known}
    pairing = Pairing(JobArgs.of(flags | {"hparams": quick | hparams}))
    pairing.load_data()
    if pairing.unsupported([0]):
        return None
    training = Training(pairing.job((0,), 0, 0, None))
    if name in algorithms.BUILT_IN:
        training.evaluate = dict  # measuring is the protocol's
    list(training.run())
    return training


def _algorithm_numbers(name, data):
    cases = {kind: (flags, {}) for kind, flags in data.items()}
    if name in VARIANTS:
        cases |= {f"{kind} variant": (flags, VARIANTS[name]) for kind, flags in data.items()}
    if issubclass(algorithms.get_algorithm_class(name), algorithms.LAFTR):
        cases["table adapting"] = data["table"] | ADAPTING, {}
    numbers = {}
    for case, (flags, hparams) in cases.items():
        if training := _trained(name, flags, hparams):
            for term, value in training.records[-1].items():
                if isinstance(value, float) and term not in ("epoch", "step_time"):
                    numbers[f"{case} {term}"] = [
                        record[term] for record in training.records if term in record
                    ]
            if name == "FEDORAPlus":
                # Which correction is chosen turns on single rows, which rounding can tip. So the scorer and
                # the solver are held apart.
                numbers[f"{case} scorer"] = (
                    training.train.map(training.algorithm.scorer, torch.arange(4)).flatten().tolist()
                )
                numbers["prices"] = _prices()
                continue
            if scorer := getattr(training.algorithm, "scorer", None):
                # Which member of a mixture gets a row is a lottery, which rounding can tip.
                numbers[f"{case} shares"] = scorer.shares.tolist()
                scorer.members, scorer.shares = scorer.members[:1], np.ones(1)
            logits = training.train.map(training.algorithm.eval().predict, torch.arange(4))
            numbers[f"{case} scores"] = logits.softmax(1)[:, 1].tolist()
            for buffer, values in training.algorithm.named_buffers():  # such as multipliers
                if case.startswith("table") and 0 < values.numel() <= SMALL_BUFFER:
                    numbers[f"{case} {buffer}"] = [values.flatten().cumsum(0).sum().item()]
    return numbers


def _prices():
    rng = np.random.default_rng(0)
    z, domain, merit = rng.integers(2, size=6000), rng.integers(10, size=6000), rng.normal(size=6000)
    y = (merit + z + rng.logistic(size=6000) > 0.5).astype(int)
    outputs = np.c_[0 * z, merit + z - 0.5, 0 * z, 4 * z - 2 + rng.normal(size=6000), 0 * z]
    people = People(y, z, domain, 2, 2, np.ones(6000))
    frontier = fit_frontier(Chances.of(outputs, 2, 2), people, "demographic_parity", Rule())
    return (np.ravel(frontier.corrections[16].prices) / 100).tolist()  # scaled to the solver's own tolerance


def _protocol_numbers(data):
    numbers = {}
    cases = {
        "table": (data["table"], {}),
        "table adapting": (data["table"] | ADAPTING, {"class_balanced": True, "quantile_bins": 0}),
        "images": (data["images"], {"data_augmentation": True}),
    }
    for case, (flags, hparams) in cases.items():
        training = _trained(f"{__file__}:_Probe", flags, hparams)
        splits = training.rows.measured
        numbers[f"{case} splits"] = [len(rows) for rows in splits.values()]
        numbers[f"{case} encoding"] = (
            training.train.inputs(torch.arange(4)).flatten(1)[:, :20].flatten().tolist()
        )
        for key in "step", "loss", "group", "target":
            numbers[f"{case} {key}"] = [record[key] for record in training.records]
        numbers[f"{case} scores"] = [
            rows.map(training.algorithm.predict).mean().item() for rows in splits.values()
        ]
        if case == "table":
            for metric in metrics.METRICS:
                numbers[f"{case} {metric}"] = [training.records[-1][f"{split}_{metric}"] for split in splits]
    rng = np.random.default_rng(0)
    y, probabilities, z = rng.integers(3, size=600), rng.dirichlet([1, 1, 1], 600), rng.integers(3, size=600)
    return numbers | {
        f"three classes {name}": [value] for name, value in metrics.evaluate(y, probabilities, z).items()
    }


if __name__ == "__main__":
    main()
