"""What a job hands its algorithm, how it resumes, and how plug-ins are named and measured."""

import collections
import copy
import pickle
import shlex
import types

import numpy as np
import pytest
import torch
from helpers import first_batch, launch, prepared, refusal, succeed, trained, weights

from domainbed_fair import algorithms, hparams_registry, networks
from domainbed_fair.lib import devices
from domainbed_fair.lib.errors import UserError
from domainbed_fair.optim import checkpoints
from domainbed_fair.records.runs import read_records
from domainbed_fair.reporting.results import find_row

PLUGIN = "from domainbed_fair.algorithms import ERM as Base\nclass {0}(Base):\n    MIN_SOURCES = {1}\n"
METRICS = """
import numpy as np
def rate(y, probabilities, z):
    np.random.seed(0)
    return y[z == 1].mean()
def undefined(y, probabilities, z):
    return np.nan
def dp(y, probabilities, z):
    return 1
def several(y, probabilities, z):
    return probabilities.mean(0)
def noisy(y, probabilities, z):
    return np.random.rand()
def sorts(y, probabilities, z):
    y.sort()
def short(y, probabilities):
    return 1
number = 3
"""


def test_copies_of_hparams_keep_the_data(table):
    hparams = prepared(table, "ERM").algorithm.hparams
    copies = [hparams.copy(), copy.copy(hparams), copy.deepcopy(hparams), hparams | {}, {} | hparams]
    for other in [*copies, pickle.loads(pickle.dumps(hparams))]:
        assert other == hparams and other is not hparams and other.data.encoding == hparams.data.encoding


class _Unpacks(algorithms.FEDORA_NoT):
    def __init__(self, input_shape, num_classes, num_domains, hparams):
        super().__init__(input_shape, num_classes, num_domains, {**hparams})

    def prepare(self, train):
        self.late = networks.Featurizer(self.hparams.data.input_shape, dict(self.hparams))


def test_a_plain_dict_in_a_job_gets_the_jobs_data(table):
    training = trained(table, f"{__name__}:_Unpacks", 1)
    assert training.algorithm.hparams.data is training.data
    assert weights(training.algorithm.late).shape == weights(training.algorithm.featurizer).shape


@pytest.mark.parametrize("name", ["FEDORA_NoT", "LAFTR", "CFair", "MBDG"])
def test_outside_a_job_no_groups_are_invented(name):
    erm = algorithms.ERM((5,), 2, 2, hparams_registry.default_hparams("ERM", "Adult"))
    assert erm.update([(torch.randn(4, 5), torch.tensor([0, 1, 0, 1]))] * 2)["loss"] > 0
    with pytest.raises(UserError, match="groups or encoding"):
        algorithms.get_algorithm_class(name)((5,), 2, 2, hparams_registry.default_hparams(name, "Adult"))


@pytest.mark.parametrize("name", ["FEDORA_NoT", "LAFTR"])
def test_a_fair_algorithm_refuses_a_batch_without_groups(name, table):
    training = prepared(table, name)
    batch = first_batch(training)
    with pytest.raises(UserError, match="batch.z"):
        training.algorithm.update(list(batch))
    assert training.algorithm.update(batch.with_x(batch.x / 2))["loss"] > 0


class _HoldsMuch(algorithms.ERM):
    def build(self, data):
        self.heads = [torch.nn.Linear(2, 2) for _ in range(2)]
        self.scale = torch.ones((), requires_grad=True)
        self.optimizers = {
            "heads": [torch.optim.Adam([*head.parameters(), self.scale]) for head in self.heads]
        }
        self.schedules = [torch.optim.lr_scheduler.StepLR(one, 2) for one in self.optimizers["heads"]]
        self._recent = collections.deque(maxlen=3)
        self.helper = types.SimpleNamespace(
            rng=np.random.default_rng(0), sums=np.zeros(2), recent=self._recent
        )
        calls = [0]
        self.count = lambda: calls.append(0) or len(calls)

    def objective(self, batch):
        for head, optimizer, schedule in zip(
            self.heads, self.optimizers["heads"], self.schedules, strict=True
        ):
            (self.scale * head(batch.x[:, :2]).square().mean()).backward()
            optimizer.step()
            schedule.step()
        self.helper.sums += self.helper.rng.random(2)
        self._recent.append(self.helper.sums[0])
        self.hparams["lr"] *= 2
        factor = (
            sum(self.helper.recent) + self.count() + self.hparams["lr"] + self.heads[1].weight.sum().item()
        )
        return {"loss": super().objective(batch)["loss"] * factor}


class _HoldsAnIterator(algorithms.ERM):
    def build(self, data):
        self.factors = iter(range(1, 100))

    def objective(self, batch):
        return {"loss": super().objective(batch)["loss"] * next(self.factors)}


class _Grows(algorithms.ERM):
    def build(self, data):
        self.past = []

    def objective(self, batch):
        self.past.append(copy.deepcopy(self.network))
        return {"loss": super().objective(batch)["loss"] + self.past[0](batch.x).mean()}


class _DrawsFromTheBatchesStream(algorithms.ERM):
    def prepare(self, train):
        self.rows = train

    def objective(self, batch):
        return super().objective(self.rows.sample(8))


@pytest.mark.parametrize(
    ("name", "steps_saved"),
    [
        (f"{__name__}:_HoldsMuch", 4),
        ("FTCS", 4),
        ("EIIL", 4),
        (f"{__name__}:_HoldsAnIterator", 0),
        (f"{__name__}:_Grows", 0),
        (f"{__name__}:_DrawsFromTheBatchesStream", 0),
    ],
)
def test_an_interrupted_job_gives_the_same_records(name, steps_saved, table, tmp_path):
    def job():
        return prepared(table, name, 10, flags={"checkpoint_freq": 3})

    whole = list(job().run())
    checkpoint = checkpoints.Checkpoint(tmp_path, torch.device("cpu"))
    interrupted = job().run(checkpoint)
    for _ in range(3):
        checkpoint.due = 0
        next(interrupted)
    interrupted.close()
    resumed, steps = job(), []
    step = resumed._step
    resumed._step = lambda *batches: steps.append(0) or step(*batches)
    untimed = [[record | {"step_time": 0} for record in run] for run in (whole, resumed.run(checkpoint))]
    assert untimed[0] == untimed[1] and len(steps) == 10 - steps_saved


def test_checkpoints_leave_the_users_files_alone(tmp_path):
    names = {"best_checkpoint.pt", "checkpoint-1.pt", "checkpoint-000000001-best.pt", ".checkpoint.pt"}
    for name in names:
        (tmp_path / name).write_text("mine")
    checkpoint = checkpoints.Checkpoint(tmp_path, torch.device("cpu"))
    for step in 1, 2:
        checkpoint.due = 0
        checkpoint.save_if_due(torch.nn.Linear(2, 2), step)
    assert checkpoint.load()["step"] == 2 and len(list(tmp_path.iterdir())) == len(names) + 1
    checkpoint.remove()
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == dict.fromkeys(names, "mine")


def test_plug_ins_of_one_name_get_rows_of_their_own(table, tmp_path):
    specs = []
    for number, (file, name) in enumerate([("my", "ERM"), ("a", "Mine"), ("b c", "Mine")]):
        (tmp_path / f"{file}.py").write_text(PLUGIN.format(name, number))
        specs.append(f"{tmp_path}/{file}.py:{name}")
    flags = launch(table, tmp_path / "out", "--test_envs", 0, "--steps", 2, "--algorithms")
    succeed(*flags, "ERM", *specs)
    printed = succeed("collect_results", "--input_dir", tmp_path / "out")
    assert all(f"\n{name} " in printed for name in ("ERM", "my.ERM", "Mine", "b_c.Mine"))
    for again in reversed(specs), specs[-1:]:
        assert "scripts.train" not in succeed(*flags, *again, "--command_launcher", "dummy")
    export = ["--input_dir", tmp_path / "out", "--test_env", 0, "--output", tmp_path / "model.safetensors"]
    succeed("export", *export, "--algorithm", "b_c.Mine")


@pytest.fixture
def metrics_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "scores.py").write_text(METRICS)
    return tmp_path / "scores.py"


def test_a_metric_is_recorded_for_every_split_and_changes_no_training(table, metrics_file):
    flags = {"metric": ["scores.py:rate", "scores.py:undefined"]}
    plain, measured = trained(table, "Mixup", 5), trained(table, "Mixup", 5, flags)
    record = measured.records[-1]
    assert (
        record["own_metrics"] == ["rate", "undefined"] and record["training"] == plain.job.id != record["job"]
    )
    assert torch.equal(weights(plain.algorithm), weights(measured.algorithm))
    for split, rows in measured.rows.measured.items():
        assert record[f"{split}_rate"] == pytest.approx(rows.y[rows.z == 1].float().mean())
        assert record[f"{split}_undefined"] is None

    command = shlex.split(measured.job.command)
    assert f"{metrics_file}:rate" in " ".join(command)
    succeed("train", *command[3:])
    assert read_records(metrics_file.parent / "train_output" / "results.jsonl")[-1]["job"] == record["job"]
    for old, new, same in ("return np.nan", "return np.nan  # why", True), ("z == 1", "z == 0", False):
        metrics_file.write_text(METRICS.replace(old, new))
        assert (prepared(table, "Mixup", 5, flags).job.id == record["job"]) == same


def test_a_metric_added_to_a_finished_sweep_doubles_no_candidates(table, metrics_file):
    flags = launch(table, "out", "--test_envs", 0, "--steps", 2)
    succeed(*flags)
    succeed(*flags, "--metric", "scores.py:rate")
    (run,) = find_row("out", None, "ERM")[0].rows["ERM"]
    assert run.header["own_metrics"] == ["rate"]


@pytest.mark.parametrize(
    ("spec", "complaint"),
    [
        ("scores.py:dp", "use the name dp"),
        ("scores.py:several", "one number"),
        ("scores.py:noisy", "two values"),
        ("scores.py:sorts", "changes its arguments"),
        ("scores.py:short", "fails on a made-up case"),
        ("scores.py:number", "not a function"),
        ("scores.py:rat", "the nearest is 'rate'"),
        ("score.py:rate", "there is no file"),
        ("rate", "FILE.py:name"),
    ],
)
def test_a_bad_metric_is_refused_before_any_job(spec, complaint, table, metrics_file):
    line = refusal(*launch(table, "out", "--metric", spec))
    assert (
        "cannot use the metric" in line and complaint in line and not (metrics_file.parent / "out").exists()
    )


def test_large_products_keep_float32_and_the_setting_is_put_back():
    torch.manual_seed(0)
    a, b, before = torch.randn(1024, 150), torch.randn(150, 64), torch.backends.mkldnn.matmul.fp32_precision
    with devices.products_suited_to(len(a)):
        assert (a @ b - a.double() @ b.double()).abs().max() < 1e-4
    assert torch.backends.mkldnn.matmul.fp32_precision == before
