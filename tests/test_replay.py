"""A replayed step runs no Python, so the promises behind it are checked here, with or without a GPU."""

import collections
import contextlib
import itertools
import types
import warnings

import pytest
import torch
from helpers import FOR_IMAGES, VARIANTS, prepared, weights
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map

from domainbed_fair import algorithms, hparams_registry
from domainbed_fair.generators.base import FirstStage
from domainbed_fair.optim import replay
from domainbed_fair.optim.checkpoints import Checkpoint
from domainbed_fair.optim.optimization import Counter, Multiplier

needs_gpu = pytest.mark.skipif(not torch.cuda.device_count(), reason="needs a GPU")
REPLAYED = [variant for variant in VARIANTS if algorithms.get_algorithm_class(variant[0]).REPLAYED]
CASES = [
    (dataset, *variant)
    for dataset in ("table", "image_table")
    for variant in REPLAYED
    if dataset != "table" or variant[0] not in FOR_IMAGES
]


def short_job(dataset, name, hparams, device, steps=14):
    quick = {"pretrain_steps": 16, "ftcs_update_every": 3, "irm_penalty_anneal_iters": 6}
    known = hparams_registry.default_hparams(name, "Adult")
    hparams = hparams | {key: value for key, value in quick.items() if key in known}
    if dataset.name == "images.csv":
        hparams |= {"precision": "float32", "data_augmentation": True}
    flags = {"task": "domain_adaptation", "device": device, "checkpoint_freq": 7, "cuda_graphs": True}
    return prepared(dataset, name, steps, flags, **hparams)


class Operations(TorchDispatchMode):
    """Each operation with its constants, and with only the shapes of its tensors."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        shapes = tree_map(lambda value: getattr(value, "shape", value), (args, kwargs))
        if operation.namespace == "aten":
            self.seen.append((operation, shapes))
        return operation(*args, **kwargs or {})


def varying_phases(phase_of, take_step, steps):
    """The phases whose steps, once warm, do not all run the same operations."""
    by_phase = collections.defaultdict(list)
    for step in range(steps):
        phase = phase_of(step)
        with Operations() as operations:
            take_step(step)
        by_phase[phase].append(operations.seen)
    by_phase.pop(None, None)
    warm = {phase: traces[replay.WARM_UP_STEPS :] for phase, traces in by_phase.items()}
    return [phase for phase, traces in warm.items() if any(trace != traces[0] for trace in traces)]


def varying_phases_of(training, steps=12):
    algorithm, batches = training.algorithm, training._batches()
    drawn = [next(batches) for _ in range(steps)]
    return varying_phases(lambda _: algorithm.phase(), lambda step: training._step(*drawn[step]), steps)


@pytest.mark.parametrize(("name", "hparams"), REPLAYED)
def test_the_steps_of_a_phase_run_the_same_operations(name, hparams, table, image_table):
    training = short_job(image_table if name in (*FOR_IMAGES, "FCR") else table, name, hparams, "cpu")
    algorithm, train = training.algorithm, training.train
    algorithm.prepare(train)
    assert varying_phases_of(training) == []
    assert all(module.count == 12 for module in algorithm.modules() if isinstance(module, Counter))
    for stage in (module for module in algorithm.children() if isinstance(module, FirstStage)):
        stage.requires_grad_(True).start(train)
        assert varying_phases(stage.phase, lambda step, stage=stage: stage.update(train, step), 12) == []


def test_a_step_that_draws_on_the_host_is_noticed(table):
    training = short_job(table, "ERM", {}, "cpu")
    objective, scales = training.algorithm.objective, itertools.count(1)
    training.algorithm.objective = lambda batch: {"loss": objective(batch)["loss"] / next(scales)}
    assert varying_phases_of(training) == [()]


def test_a_subclass_is_not_replayed_unless_it_says_so():
    class _Plain(algorithms.ERM):
        pass

    class _Promising(algorithms.ERM, replayed=True):
        pass

    assert (algorithms.ERM.REPLAYED, _Plain.REPLAYED, _Promising.REPLAYED) == (True, False, True)


def test_graphs_are_used_only_when_asked_for(table):
    assert not prepared(table, "ERM").data.cuda_graphs
    assert short_job(table, "ERM", {}, "cpu").data.cuda_graphs


@pytest.fixture
def card(monkeypatch):
    """Stands in for torch.cuda, with a recording that runs the Python and then breaks off."""
    card = types.SimpleNamespace(attempts=0, random_state="sound")
    generator = types.SimpleNamespace(
        clone_state=lambda: card.random_state,
        graphsafe_set_state=lambda state: setattr(card, "random_state", state),
    )

    @contextlib.contextmanager
    def graph(*_, **__):
        card.attempts, card.random_state = card.attempts + 1, "recording"
        yield
        raise RuntimeError("CUDA error: operation failed due to a previous error during capture")

    stand_ins = {
        "graph": graph,
        "CUDAGraph": object,
        "default_generators": [generator],
        "current_device": lambda: 0,
        "get_sync_debug_mode": lambda: 0,
        "set_sync_debug_mode": lambda _: None,
    }
    for name, value in stand_ins.items():
        monkeypatch.setattr(torch.cuda, name, value)
    monkeypatch.setattr(replay, "_recording_stream", lambda _: None)
    monkeypatch.setattr(replay.Replayer, "_on_recording_stream", contextlib.nullcontext)
    return card


def five_steps(model, step, enabled=True):
    replayer = replay.Replayer(model, torch.device("cpu"))
    replayer.enabled = enabled
    return [float(replayer((), step)["loss"]) for _ in range(5)]


@pytest.mark.parametrize("obstacle", ["unfused Adam", "a number as a term", "a wait"])
def test_what_cannot_be_recorded_takes_plain_steps(card, obstacle):
    def losses(enabled):
        torch.manual_seed(0)
        model = torch.nn.Linear(2, 1)
        optimizer = torch.optim.Adam(model.parameters(), fused=obstacle != "unfused Adam")

        def step():
            optimizer.zero_grad()
            (loss := model(torch.ones(2)).square().sum()).backward()
            optimizer.step()
            if obstacle == "a wait":
                warnings.warn("called a synchronizing CUDA operation", stacklevel=1)
            return {"loss": loss.item() if obstacle == "a number as a term" else loss.detach()}

        with warnings.catch_warnings(action="ignore"):
            return five_steps(model, step, enabled)

    assert losses(enabled=True) == losses(enabled=False) and card.attempts == 0


def test_a_recording_that_fails_is_undone_and_the_steps_go_on(card):
    counter = Counter()
    model = torch.nn.ModuleList([counter])
    assert five_steps(model, lambda: {"loss": torch.tensor(counter.next())}) == [0, 1, 2, 3, 4]
    assert (card.attempts, card.random_state) == (1, "sound")


def test_a_term_keeps_the_value_that_its_buffer_had(card):
    multiplier = Multiplier(0, margin=0, step=1)
    replayer = replay.Replayer(multiplier, torch.device("cpu"))
    replayer.enabled = True
    terms = [replayer(None, lambda: {"weight": multiplier.ascend(torch.ones(()))}) for _ in range(3)]
    assert [term["weight"] for term in terms] == [0, 1, 2]


@pytest.fixture
def deterministic_kernels():
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)


@needs_gpu
@pytest.mark.usefixtures("deterministic_kernels")
@pytest.mark.parametrize(("dataset", "name", "hparams"), CASES)
def test_replayed_steps_equal_plain_ones(dataset, name, hparams, request, monkeypatch, tmp_path):
    replays, real_replay, finished = [], torch.cuda.CUDAGraph.replay, []
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(real_replay(graph)))
    for warm_up_steps in replay.WARM_UP_STEPS, 1000:
        monkeypatch.setattr(replay, "WARM_UP_STEPS", warm_up_steps)
        monkeypatch.setenv("DOMAINBED_FAIR_CACHE", str(tmp_path / str(warm_up_steps)))
        training = short_job(request.getfixturevalue(dataset), name, hparams, "cuda")
        finished.append((list(training.run())[-1]["loss"], weights(training.algorithm)))
    (loss, replayed), (plain_loss, plain) = finished
    assert replays
    assert loss == pytest.approx(plain_loss, rel=1e-3)
    assert (replayed - plain).norm() < 1e-3 * plain.norm()


@needs_gpu
def test_a_step_that_waits_for_the_gpu_is_not_replayed():
    replayer, total = (
        replay.Replayer(torch.nn.Identity(), torch.device("cuda")),
        torch.zeros((), device="cuda"),
    )
    values = [replayer((), lambda: {"sum": total.add_(total.item() + 1)})["sum"].item() for _ in range(5)]
    assert values == [1, 3, 7, 15, 31] and not replayer.recordings


@needs_gpu
@pytest.mark.parametrize("name", ["FEDORA", "IRM", "FTCS", "LAFTR"])
def test_a_job_resumes_on_a_gpu(name, table, tmp_path, monkeypatch):
    monkeypatch.setattr("domainbed_fair.optim.checkpoints.SHORTEST_INTERVAL", 0)
    monkeypatch.setattr("domainbed_fair.optim.checkpoints.INTERVAL_PER_SAVING_TIME", 0)
    whole = short_job(table, name, {}, "cuda", steps=22)
    list(whole.run(Checkpoint(tmp_path, whole.device)))
    resumed = short_job(table, name, {}, "cuda", steps=22)
    assert Checkpoint(tmp_path, resumed.device).load()["step"] == 15
    list(resumed.run(Checkpoint(tmp_path, resumed.device)))
    torch.testing.assert_close(weights(resumed.algorithm), weights(whole.algorithm))
