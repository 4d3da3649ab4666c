"""What all first stages share: one seeded, cached and resumable training loop."""

import dataclasses
import logging
import time
from pathlib import Path
from typing import Any, ClassVar, Self

import orjson
import safetensors.torch
import torch
from torch import Tensor, nn

from domainbed_fair.data.batches import Rows
from domainbed_fair.data.data_info import HParams
from domainbed_fair.lib.cache import cached
from domainbed_fair.lib.distributions import ByKind, declared_hparams
from domainbed_fair.lib.hashing import digest, seed_from, without_paths
from domainbed_fair.lib.progress import progress
from domainbed_fair.lib.versions import PROTOCOL, version_of
from domainbed_fair.optim.checkpoints import Checkpoint
from domainbed_fair.optim.optimization import adam, optimizers_of, set_rate

log = logging.getLogger(__name__)

STEPS_BETWEEN_CHECKS = 20  # each makes the host wait for a GPU
FEATURIZER_HPARAMS = (
    *("mlp_width", "mlp_depth", "mlp_dropout"),
    *("backbone", "backbone_weights", "resnet18"),
)


class FirstStage(nn.Module):
    """A model that an algorithm trains before its classifier, and then leaves frozen."""

    VERSION: ClassVar[int] = 1  # raise it when a change alters the numbers; see docs/versions.md
    HPARAMS: ClassVar[dict[str, Any]] = {
        "pretrain_steps": ByKind(table=1000, small_image=1500, image=30_000),
        "pretrain_batch_size": ByKind(table=128, small_image=32, image=8),
        "pretrain_lr": ByKind(table=2e-3, small_image=2e-3, image=2e-4),
    }
    READS: ClassVar[tuple[str, ...]] = ("y", "z", "domain")  # of the training rows, besides x
    HAS_FEATURIZER: ClassVar[bool] = False  # then the featurizer's hyperparameters are its own too

    def __init__(self, hparams: HParams) -> None:
        super().__init__()
        hparams.data.require_real()
        # A stage sees only what names it in the cache, so nothing else can change it.
        names = [*declared_hparams(type(self)), *(FEATURIZER_HPARAMS if self.HAS_FEATURIZER else ())]
        self.hparams = HParams({name: hparams[name] for name in names if name in hparams}, hparams.data)
        self.data = hparams.data
        self.batch_size: int = hparams["pretrain_batch_size"]
        self.report: dict[str, Any] = {}

    def start(self, train: Rows) -> None:
        """Make the optimisers and samplers."""

    def update(self, train: Rows, step: int) -> Tensor:
        """Take one step, and return its loss."""
        raise NotImplementedError

    def assess(self, train: Rows) -> dict[str, Any]:
        """What to store with the trained model. Its "summary" goes into each job's log."""
        return {}

    def learning_rate(self, done: float) -> float:
        """As a share of `pretrain_lr`, when a share `done` of the steps is taken."""
        return min(1.0, 2 * (1 - done))

    def adam(self, *modules: nn.Module, **options: Any) -> torch.optim.Adam:
        return adam(modules, self.hparams["pretrain_lr"], **{"betas": (0.5, 0.999), **options})

    def fit(self, train: Rows) -> None:
        """Take the weights from the cache, training them first if need be. No random stream moves."""
        read = self.READS if train.weight is None else (*self.READS, "weight")
        labels = (getattr(train, name).cpu().numpy() for name in read)
        # The seed leaves the versions out, so that raising one changes no result by itself.
        seed = digest(type(self).__name__, without_paths(self.hparams), train.x_digest(), *labels)
        versions = PROTOCOL, version_of(type(self))
        key = digest(seed, versions, self.data.num_classes, self.data.bfloat16, train.device.type)
        entry = cached("first_stages", key, lambda folder: self._build(train, seed, folder))
        self.load_state_dict(safetensors.torch.load_file(entry / "weights.safetensors"))
        self.report = orjson.loads((entry / "report.json").read_bytes())
        self.requires_grad_(False).eval()
        log.info("%s is in %s. %s", type(self).__name__, entry, self.report.get("summary", ""))

    def train(self, mode: bool = True) -> Self:
        """A frozen stage stays in evaluation mode."""
        return super().train(mode and any(parameter.requires_grad for parameter in self.parameters()))

    def _build(self, train: Rows, seed: str, folder: Path) -> None:
        started = time.perf_counter()
        train = dataclasses.replace(train, generator=None)  # off the job's stream
        with torch.random.fork_rng([train.device] if train.device.type == "cuda" else []):
            torch.manual_seed(seed_from(seed))
            stage = type(self)(self.hparams).to(train.device)
            checkpoint = Checkpoint(folder, train.device)
            stage._run(train, checkpoint)
            report = stage.requires_grad_(False).eval().assess(train)
        weights = {name: value.cpu().contiguous().clone() for name, value in stage.state_dict().items()}
        (folder / "weights.safetensors").write_bytes(safetensors.torch.save(weights))
        (folder / "report.json").write_bytes(orjson.dumps(report, option=orjson.OPT_INDENT_2))
        checkpoint.remove()
        log.info("Trained %s in %.1f s", type(self).__name__, time.perf_counter() - started)

    def _run(self, train: Rows, checkpoint: Checkpoint) -> None:
        self.start(train)
        name, steps, first = type(self).__name__, self.hparams["pretrain_steps"], 0
        if (state := checkpoint.load()) and checkpoint.restore(self, state):
            first = state["step"]
            log.info("Resuming %s at step %d", name, first)
        optimizers = optimizers_of(self)
        for step in progress(range(first, steps), name):
            set_rate(optimizers, self.hparams["pretrain_lr"] * self.learning_rate(step / steps))
            loss = self.update(train, step)
            if (step + 1) % STEPS_BETWEEN_CHECKS == 0 or step == steps - 1:
                if not loss.isfinite():
                    raise FloatingPointError(f"the loss of {name} is not finite at step {step}")
                checkpoint.save_if_due(self, step + 1)


class Generator(FirstStage):
    """A first stage that makes new inputs."""

    HPARAMS = {"generator_width": ByKind(table=64, small_image=16, image=32)}

    def __init__(self, hparams: HParams) -> None:
        super().__init__(hparams)
        self.width: int = hparams["generator_width"]
