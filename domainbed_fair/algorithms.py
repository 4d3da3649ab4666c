"""Every algorithm, one short class each.

A class registers by being defined (unless its name starts with an underscore), declares its own
hyperparameters in `HPARAMS`, and usually gives only its `objective`.
"""

import copy
import importlib.util
import inspect
import itertools
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from domainbed_fair import losses, networks
from domainbed_fair.adapters import foreign, scorers
from domainbed_fair.correction import notions
from domainbed_fair.correction.chances import Chances
from domainbed_fair.correction.frontier import Frontier
from domainbed_fair.data import augment
from domainbed_fair.data.batches import Batch, Cells, Partners, Rows, Unlabeled
from domainbed_fair.data.data_info import DataInfo, with_data
from domainbed_fair.decisions import Rule
from domainbed_fair.generators.ddg import Swapper
from domainbed_fair.generators.farcon import FarconAutoencoder
from domainbed_fair.generators.munit import MUNIT
from domainbed_fair.generators.reference import Reference
from domainbed_fair.generators.transformation import StyleTransformation, Transformation
from domainbed_fair.generators.translators import Translators
from domainbed_fair.generators.two_heads import TwoHeads
from domainbed_fair.lib import plugins
from domainbed_fair.lib.distributions import ByKind, Choice, LogUniform, Option, Uniform, declared_hparams
from domainbed_fair.lib.errors import UserError, pick
from domainbed_fair.lib.hashing import digest
from domainbed_fair.lib.job_args import FAIRNESS_LEVEL, FEW_DOMAINS, LEAST_ROWS
from domainbed_fair.optim import correlation_shift
from domainbed_fair.optim.optimization import Counter, Multiplier, RunningGap, adam, descend

log = logging.getLogger(__name__)

Terms = dict[str, Tensor]
Minibatches = Sequence[tuple[Tensor, Tensor]]

_CLASSES: dict[str, type[Algorithm]] = {}
_ADAPTED: dict[str, tuple[Any, type[Algorithm]]] = {}
ALGORITHMS: list[str] = []


def get_algorithm_class(name: str) -> type[Algorithm]:
    """A class by its name, in any of the papers' spellings, or as `file.py:name` or `module:name`."""
    if ":" not in name:
        return _CLASSES[pick("algorithm", "GroupDRO" if name.casefold() == "gdro" else name, _CLASSES)]
    wanted = "an Algorithm, a class of DomainBed's, a scikit-learn classifier or a function that returns one"
    found = plugins.load("algorithm", name, wanted, _may_be_algorithm)
    if inspect.isclass(found) and issubclass(found, Algorithm):
        return found
    spec = plugins.absolute(name)
    if spec not in _ADAPTED or _ADAPTED[spec][0] is not found:
        _ADAPTED[spec] = found, _adapt(found, spec)
    return _ADAPTED[spec][1]


def name_of(algorithm: Any) -> str:
    """What `get_algorithm_class` finds this class, or this scikit-learn classifier, by."""
    if inspect.isclass(algorithm) and (spec := vars(algorithm).get("SPEC")):
        return spec
    if inspect.isclass(algorithm) and algorithm.__module__ == __name__:
        return algorithm.__name__
    if hasattr(algorithm, "__name__") and (spec := plugins.spec_of(algorithm)):
        return spec
    if not (isinstance(algorithm, type) and issubclass(algorithm, Algorithm)):
        return name_of(_adapt(algorithm, None))
    if _CLASSES.get(algorithm.__name__) is not algorithm:
        raise UserError(
            f"another algorithm is called {algorithm.__name__}; rename yours, or put it in a file"
        )
    return algorithm.__name__


def version_with(algorithm: type[Algorithm], hparams: Mapping[str, Any], read: Callable[[Any], str]) -> str:
    """The algorithm's version, by `read`. A scorer from the user's file is part of it."""
    if ":" in str(hparams.get("scorer")) and issubclass(algorithm, FEDORAPlus):
        return digest(read(algorithm), read(get_algorithm_class(hparams["scorer"])))[:12]
    return read(algorithm)


def _may_be_algorithm(found: Any) -> bool:
    return hasattr(found, "fit") or inspect.isfunction(found) or foreign.is_foreign(found)


def _adapt(found: Any, spec: str | None) -> type[Algorithm]:
    """The class that runs another library's learner. With no `spec`, it is registered under its own name."""
    if foreign.is_foreign(found):
        base, name = _Foreign, found.__name__
        members: dict[str, Any] = {"FOREIGN": foreign.Foreign(found)}
    else:
        from domainbed_fair.adapters import estimators

        estimator = estimators.made_by(found, spec or type(found).__name__)
        base, name = _Estimator, type(estimators.final_step(estimator)).__name__  # type: ignore[assignment]
        members = {"UNFITTED": estimator}
        if not spec:  # with no file to read its version from
            members |= {"DEFINED_BY": None, "SETTINGS": estimators.settings(estimator)}
    if spec:
        name = spec.rpartition(":")[2]
        members |= {"SPEC": spec, "DEFINED_BY": (plugins.module_of(spec), name)}
    return type(name, (base,), {**members, "__module__": foreign.__package__})


class Algorithm(nn.Module):
    """DomainBed's interface, `update` and `predict`, and hooks that see source training rows only."""

    HPARAMS: ClassVar[dict[str, Any]] = {}
    FAIRNESS: str | None = None  # the metric that selects its checkpoints; None selects by accuracy
    MIN_SOURCES: ClassVar[int] = 1
    ITERATIVE: ClassVar[bool] = True  # if not, `prepare` does all the fitting, and a job takes no steps
    VERSION: ClassVar[int] = 1  # raise it when a change alters the numbers; see docs/versions.md
    DEFINED_BY: ClassVar[tuple[str, str] | None] = None  # the module and name of what an adapter runs

    def __init__(
        self, input_shape: Sequence[int], num_classes: int, num_domains: int, hparams: Mapping[str, Any]
    ) -> None:
        super().__init__()
        self.hparams = with_data(hparams, input_shape, num_classes, num_domains)

    def __init_subclass__(cls) -> None:
        built_in = cls.__name__ in _CLASSES and _CLASSES[cls.__name__].__module__ == __name__
        if not (cls.__name__.startswith("_") or built_in or cls.DEFINED_BY):
            _CLASSES[cls.__name__] = cls
            ALGORITHMS[:] = _CLASSES

    @classmethod
    def unsupported(cls, data: DataInfo) -> str | None:
        """Why it makes no sense on this data, if so."""
        return f"needs {cls.MIN_SOURCES} source domains" if data.num_domains < cls.MIN_SOURCES else None

    @property
    def rows_a_step(self) -> int:
        return self.hparams["batch_size"] * self.hparams.data.num_domains

    def prepare(self, train: Rows) -> None:
        """A first stage. It runs again when a job resumes, so cache what is slow."""

    def adapt(self, target: Rows) -> None:
        """Under adaptation it follows `prepare`, with all the unlabeled target rows. Their `y` is 0."""

    def batches(self, train: Rows) -> Iterator[Batch]:
        """Endless batches: by default, `batch_size` rows from each source."""
        return train.batches(self.hparams["batch_size"], train.domain, self.hparams["class_balanced"])

    def update(self, minibatches: Minibatches, unlabeled: Unlabeled | None = None) -> Mapping[str, Any]:
        """Take one step, and return named scalars for the record."""
        raise NotImplementedError

    def predict(self, x: Tensor) -> Tensor:
        """Logits."""
        raise NotImplementedError

    def readable(self, rows: Rows) -> Rows:
        """The rows as `predict` is handed them. A built-in's may take codes in place of one-hot blocks."""
        return rows.coded() if type(self).predict.__module__ == __name__ and self._takes_codes() else rows

    def _takes_codes(self) -> bool:
        return False


class ERM(Algorithm):
    """Empirical risk minimisation (Vapnik, 1999)."""

    def __init__(
        self, input_shape: Sequence[int], num_classes: int, num_domains: int, hparams: Mapping[str, Any]
    ) -> None:
        super().__init__(input_shape, num_classes, num_domains, hparams)
        self.featurizer = self.make_featurizer()
        nonlinear = self.hparams["nonlinear_classifier"]
        self.classifier = networks.Classifier(self.featurizer.n_outputs, num_classes, nonlinear)
        self.network = nn.Sequential(self.featurizer, self.classifier)
        self.optimizer = adam([self.network], self.hparams["lr"], self.hparams["weight_decay"])
        self.build(self.hparams.data)

    def make_featurizer(self) -> Any:
        return networks.Featurizer(self.hparams.data.input_shape, self.hparams)

    def build(self, data: DataInfo) -> None:
        """Make whatever else the algorithm holds, with no need to repeat the constructor."""

    def also_train(self, module: nn.Module) -> Any:
        """Have the optimiser step train `module` too."""
        self.optimizer.add_param_group({"params": list(module.parameters())})
        return module

    def update(self, minibatches: Minibatches, unlabeled: Unlabeled | None = None) -> Mapping[str, Any]:
        batch = Batch.of(minibatches)
        batch.unlabeled = unlabeled
        terms = self.objective(batch)
        descend(self.optimizer, terms["loss"])
        return terms

    def objective(self, batch: Batch) -> Terms:
        """Named scalars, of which "loss" is minimised."""
        return {"loss": F.cross_entropy(self.predict(batch.x), batch.y)}

    def predict(self, x: Tensor) -> Tensor:
        return self.network(x)

    def _takes_codes(self) -> bool:
        return networks.takes_codes(self.network)


# Domain generalization


class ColorJitter(ERM):
    """ERM on images with random brightness, contrast, saturation and hue."""

    HPARAMS = {"jitter": Uniform(0.1, 0.5, default=0.3)}  # the strength of all four

    @classmethod
    def unsupported(cls, data: DataInfo) -> str | None:
        return "needs images" if data.is_table else None

    def objective(self, batch: Batch) -> Terms:
        return super().objective(batch.with_x(augment.color_jitter(batch.x, self.hparams["jitter"])))


class IRM(ERM):
    """Invariant risk minimisation (Arjovsky et al., 2019)."""

    HPARAMS = {
        "irm_lambda": LogUniform(1e-1, 1e5, default=100.0),
        "irm_penalty_anneal_iters": LogUniform(1, 1e4, default=500, integer=True),  # λ is 1 until then
    }
    VERSION = 2

    def build(self, data: DataInfo) -> None:
        self.steps = Counter()

    def penalty_weight(self) -> float:
        step = self.steps.next()
        if step == self.hparams["irm_penalty_anneal_iters"] and self.hparams["irm_lambda"] != 1:
            self.optimizer.state.clear()  # Adam's moments do not suit the new scale
        return self.hparams["irm_lambda"] if step >= self.hparams["irm_penalty_anneal_iters"] else 1.0

    def objective(self, batch: Batch) -> Terms:
        logits = self.predict(batch.x)
        penalty = losses.irm_penalty(batch.by_part(losses.scale_gradients(logits, batch.y)))
        nll = F.cross_entropy(logits, batch.y)
        return {"loss": nll + self.penalty_weight() * penalty, "nll": nll, "penalty": penalty}


class GroupDRO(ERM):
    """Weighs each domain by its exponentiated running loss (Sagawa et al., 2020)."""

    HPARAMS = {"groupdro_eta": LogUniform(1e-3, 1e-1, default=1e-2)}
    q: Tensor

    def build(self, data: DataInfo) -> None:
        self.register_buffer("q", torch.full((data.num_domains,), 1 / data.num_domains))

    def objective(self, batch: Batch) -> Terms:
        row_losses = F.cross_entropy(self.predict(batch.x), batch.y, reduction="none")
        risks = losses.cell_means(row_losses, batch.domain, len(self.q))[0]
        self.q = (self.q.clamp(min=1e-30).log() + self.hparams["groupdro_eta"] * risks.detach()).softmax(0)
        return {"loss": risks @ self.q}


class Mixup(ERM):
    """Trains on blends of rows from two domains (Yan et al., 2020)."""

    HPARAMS = {"mixup_alpha": LogUniform(0.1, 10, default=0.2)}
    MIN_SOURCES = 2

    def objective(self, batch: Batch) -> Terms:
        cycle, alpha = np.random.permutation(len(batch)), self.hparams["mixup_alpha"]
        shares = batch.x.new_tensor(np.random.beta(alpha, alpha, len(batch)))

        def blended(values: Tensor) -> Tensor:
            own = batch.by_part(values)[cycle]
            return own.roll(-1, 0).lerp(own, shares.view(-1, *[1] * values.ndim)).flatten(0, 1)

        targets = blended(losses.indicator(batch.y, self.hparams.data.num_classes))
        return {"loss": F.cross_entropy(self.predict(blended(batch.x)), targets)}


class MLDG(ERM):
    """First-order meta-learning across domains (Li et al., 2018). One source always stays meta-train.

    Each meta-domain takes a pass of its own, so many sources are dealt at random into `FEW_DOMAINS` sets.
    """

    HPARAMS = {"mldg_beta": LogUniform(0.1, 10, default=1.0), "n_meta_test": Choice([1, 2], default=2)}
    MIN_SOURCES = 2

    def update(self, minibatches: Minibatches, unlabeled: Unlabeled | None = None) -> Mapping[str, Any]:
        batch, order = Batch.of(minibatches), np.random.permutation(len(minibatches))
        xs, ys = batch.by_part(batch.x), batch.by_part(batch.y)
        sets = np.array_split(order, min(len(order), FEW_DOMAINS))
        domains = [(xs[members].flatten(0, 1), ys[members].flatten()) for members in sets]
        held_out = min(self.hparams["n_meta_test"], len(domains) - 1)
        weights = dict(self.network.named_parameters())
        self.optimizer.zero_grad()
        total = domains[0][0].new_zeros(())
        for (x, y), (test_x, test_y) in zip(domains[held_out:], itertools.cycle(domains[:held_out])):
            risk = F.cross_entropy(self.network(x), y)
            gradients = dict(zip(weights, torch.autograd.grad(risk, list(weights.values())), strict=True))
            adapted = {
                name: weight - self.first_adam_step(weight, gradients[name])
                for name, weight in weights.items()
            }
            test_risk = F.cross_entropy(torch.func.functional_call(self.network, adapted, test_x), test_y)
            scale = 1 / len(domains)
            outputs = [test_risk * self.hparams["mldg_beta"] * scale, *weights.values()]
            torch.autograd.backward(
                outputs, [torch.ones_like(risk), *(g * scale for g in gradients.values())]
            )
            total = total + scale * (risk + self.hparams["mldg_beta"] * test_risk).detach()
        self.optimizer.step()
        return {"loss": total}

    def first_adam_step(self, weight: Tensor, gradient: Tensor) -> Tensor:
        gradient = gradient.add(weight.detach(), alpha=self.hparams["weight_decay"])
        return self.hparams["lr"] * gradient / (gradient.abs() + 1e-8)


class CORAL(ERM):
    """Matches the domains' feature means and covariances (Sun and Saenko, 2016)."""

    HPARAMS = {"mmd_gamma": LogUniform(0.1, 10, default=1.0)}
    MIN_SOURCES = 2

    def distance(self, features: Tensor) -> Tensor:
        return losses.coral_penalty(features)

    def objective(self, batch: Batch) -> Terms:
        features = self.featurizer(batch.x)
        nll = F.cross_entropy(self.classifier(features), batch.y)
        penalty = self.distance(batch.by_part(features))
        return {"loss": nll + self.hparams["mmd_gamma"] * penalty, "nll": nll, "penalty": penalty}


class MMD(CORAL):
    """Matches the domains' features by maximum mean discrepancy (Li et al., 2018)."""

    VERSION = 2

    def distance(self, features: Tensor) -> Tensor:
        return losses.mmd_penalty(features)


class DANN(ERM):
    """Features from which a discriminator cannot tell the domain (Ganin et al., 2016).

    Unlike in DomainBed, the classifier steps in every update, after the discriminator, and follows `lr`.
    """

    HPARAMS = {
        "lambda": LogUniform(1e-2, 1e2, default=1.0),
        "lr_g": None,  # `lr` unless given
        "weight_decay_g": None,  # `weight_decay` unless given
        "lr_d": networks.LEARNING_RATE,
        "weight_decay_d": LogUniform(1e-6, 1e-2, default=0.0),
        "d_steps_per_g_step": LogUniform(1, 8, default=1, integer=True),
        "grad_penalty": LogUniform(1e-2, 10, default=0.0),
        "beta1": Choice([0.0, 0.5], default=0.5),
        **networks.DISCRIMINATOR_SIZES,
    }
    MIN_SOURCES = 2
    CONDITIONAL: ClassVar[bool] = False

    def build(self, data: DataInfo) -> None:
        given, betas = self.hparams, (float(self.hparams["beta1"]), 0.9)
        lr = given["lr"] if given["lr_g"] is None else given["lr_g"]
        decay = given["weight_decay"] if given["weight_decay_g"] is None else given["weight_decay_g"]
        self.discriminator = networks.DomainDiscriminator(self.featurizer.n_outputs, given, self.CONDITIONAL)
        self.optimizer = adam([self.network], lr, decay, betas=betas)
        self.discriminator_optimizer = adam(
            [self.discriminator], given["lr_d"], given["weight_decay_d"], betas=betas
        )

    def discriminator_loss(self, features: Tensor, batch: Batch) -> Tensor:
        row_losses = self.discriminator(features, batch.y, batch.domain)
        classes = self.hparams.data.num_classes
        loss = losses.balanced_mean(row_losses, batch.y, classes) if self.CONDITIONAL else row_losses.mean()
        if self.hparams["grad_penalty"]:
            slopes = losses.input_gradients(row_losses, features)
            loss = loss + self.hparams["grad_penalty"] * slopes.square().sum(1).mean()
        return loss

    def objective(self, batch: Batch) -> Terms:
        features = self.featurizer(batch.x)
        for _ in range(self.hparams["d_steps_per_g_step"]):
            descend(
                self.discriminator_optimizer,
                self.discriminator_loss(features.detach().requires_grad_(), batch),
            )
        nll = F.cross_entropy(self.classifier(features), batch.y)
        disc_loss = self.discriminator_loss(features, batch)
        return {"loss": nll - self.hparams["lambda"] * disc_loss, "nll": nll, "disc_loss": disc_loss}


class CDANN(DANN):
    """DANN whose discriminator knows the class, and weighs the classes equally (Li et al., 2018)."""

    CONDITIONAL = True


class MBDG(ERM):
    """Predictions must not change when MUNIT redraws an input's style (Robey et al., 2021)."""

    HPARAMS = declared_hparams(MUNIT) | {
        "mbdg_dual_step_size": Uniform(1e-3, 0.1, default=0.05),
        "mbdg_gamma": Uniform(1e-4, 1e-2, default=0.025),
    }

    def build(self, data: DataInfo) -> None:
        self.generator = MUNIT(self.hparams)
        self.invariance = Multiplier(1.0, self.hparams["mbdg_gamma"], self.hparams["mbdg_dual_step_size"])

    def prepare(self, train: Rows) -> None:
        self.generator.fit(train)

    def objective(self, batch: Batch) -> Terms:
        logits, moved = self.predict(torch.cat([batch.x, self.generator(batch.x)])).chunk(2)
        terms = self.supervised(logits, batch)
        return self.invariance.constrain(terms, "inv", losses.prediction_divergence(logits, moved))

    def supervised(self, logits: Tensor, batch: Batch) -> Terms:
        return {"loss": F.cross_entropy(logits, batch.y)}


class DDG(ERM):
    """Same-class rows must be able to stand in for each other's semantic code (Zhang et al., 2022)."""

    HPARAMS = declared_hparams(Swapper) | {
        "margin": ByKind(
            table=Choice([0.1, 0.25, 0.5, 0.75], default=0.25),
            small_image=0.025,
            image=Choice([0.1, 0.25, 0.5, 0.75], default=0.25),
        ),
        "eta": Choice([0.05], default=0.01),
        "recon_id_w": Choice([0.1, 0.2, 0.5, 1.0], default=0.5),  # of the swaps' label loss
        "recon_xp_w": 0.5,  # λ at the start
    }

    def build(self, data: DataInfo) -> None:
        self.generator = Swapper(self.hparams)
        self.painter = self.also_train(copy.deepcopy(self.generator.painter))
        self.rebuilding = Multiplier(
            min(self.hparams["recon_xp_w"], 1), self.hparams["margin"], self.hparams["eta"], 1
        )

    def prepare(self, train: Rows) -> None:
        self.generator.fit(train)
        self.featurizer.load_state_dict(self.generator.featurizer.state_dict())
        self.painter.load_state_dict(self.generator.painter.state_dict())
        self.partners = Partners(train, same_domain=self.painter.spatial)

    def objective(self, batch: Batch) -> Terms:
        donors = torch.randperm(len(batch.x), device=batch.x.device)
        features = self.featurizer(
            torch.cat([batch.x, self.partners(batch), self.generator(batch.x, batch.x[donors])])
        )
        logits, partner_logits, swap_logits = self.classifier(features).chunk(3)
        errors = self.painter.errors(batch.x, features.chunk(3)[1], batch.x)
        self.rebuilding.ascend(errors.mean())
        terms = self.supervised(logits, batch)
        swap_loss = F.cross_entropy(swap_logits, batch.y if self.painter.spatial else batch.y[donors])
        loss = (
            terms["loss"] + F.cross_entropy(partner_logits, batch.y) + self.hparams["recon_id_w"] * swap_loss
        )
        loss = loss + self.rebuilding.value * (errors - self.hparams["margin"]).relu().mean()
        return terms | {"loss": loss, "recon_loss": errors.mean(), "recon_lambda": self.rebuilding.value}

    def supervised(self, logits: Tensor, batch: Batch) -> Terms:
        return {"loss": F.cross_entropy(logits, batch.y)}


# FEDORA, its ablations, and its constraint added to others


class _Constrained(ERM):
    """FEDORA's fairness constraint, kept by a primal-dual update."""

    HPARAMS = {
        "fair_notion": Option(list(losses.NOTIONS), default="demographic_parity"),
        "fair_gamma": LogUniform(0.01, 0.3, default=0.025),  # γ₂: the gap allowed
        "fair_lambda": Choice([0.1, 1.0, 10.0], default=1.0),  # λ₂ at the start
        "fair_dual_lr": Choice([0.01, 0.05, 0.1], default=0.05),  # η₂; 0 holds λ₂ fixed
        "fair_momentum": None,  # of the gap's running estimate; it follows the rows a step unless given
        "lambda_max": 20.0,
    }
    VERSION = 2
    FAIRNESS: str | None = "dp"

    def build(self, data: DataInfo) -> None:
        super().build(data)
        self.FAIRNESS = losses.NOTIONS[self.hparams["fair_notion"]]
        self.gap = RunningGap(self.hparams, self.rows_a_step)
        self.fairness = Multiplier(
            *(self.hparams[name] for name in ("fair_lambda", "fair_gamma", "fair_dual_lr", "lambda_max"))
        )

    def supervised(self, logits: Tensor, batch: Batch, gap: Tensor | None = None) -> Terms:
        """Cross-entropy under the constraint, which is on the batch's own gap unless one is given."""
        terms = {
            "loss": F.cross_entropy(logits, batch.y),
            "hard_gap": self.gap.of_decisions(logits, batch.y, batch.z),
        }
        return self.fairness.constrain(
            terms, "fair", self.gap(logits, batch.y, batch.z) if gap is None else gap
        )


class FEDORA_NoT(_Constrained):
    """FEDORA without the transformation model: cross-entropy and the fairness constraint."""

    def objective(self, batch: Batch) -> Terms:
        return self.supervised(self.predict(batch.x), batch)


class FEDORA_NoFair(ERM):
    """FEDORA without the fairness constraint: predictions must not change under T."""

    HPARAMS = declared_hparams(Transformation) | {
        "inv_gamma": Choice([0.01, 0.025, 0.05], default=0.025),  # γ₁: the divergence allowed
        "inv_lambda": Choice([0.1, 1.0, 10.0], default=1.0),  # λ₁ at the start
        "inv_dual_lr": Choice([0.01, 0.05, 0.1], default=0.05),  # η₁
        "hue_turn": 0.0,  # turns each sample's hue by up to this share of a circle; not in the paper
        "style_reach": 0.0,  # beyond the sources' styles, in distances between two; not in the paper
        "lambda_max": 20.0,
    }
    TRANSFORMATION: ClassVar[type[StyleTransformation]] = Transformation

    def build(self, data: DataInfo) -> None:
        self.generator = self.TRANSFORMATION(self.hparams)
        self.invariance = Multiplier(
            *(self.hparams[name] for name in ("inv_lambda", "inv_gamma", "inv_dual_lr", "lambda_max"))
        )

    def prepare(self, train: Rows) -> None:
        self.generator.fit(train)

    def objective(self, batch: Batch) -> Terms:
        new_x, new_z = self.generator(batch.x, batch.z, self.hparams["style_reach"])
        if self.hparams["hue_turn"] and not self.hparams.data.is_table:
            new_x = augment.turn_hue(new_x, self.hparams["hue_turn"])
        logits, new_logits = self.predict(torch.cat([batch.x, new_x])).chunk(2)
        terms = self.both_batches(batch, logits, new_logits, new_z)
        return self.invariance.constrain(terms, "inv", losses.prediction_divergence(logits, new_logits))

    def both_batches(self, batch: Batch, logits: Tensor, new_logits: Tensor, new_z: Tensor) -> Terms:
        return {"loss": F.cross_entropy(logits, batch.y)}


class FEDORA(_Constrained, FEDORA_NoFair):
    """Fair and invariant on real inputs and on T's synthetic domains (Zhao et al., 2024).

    `fair_gap` is "separate" for the paper's sum of two gaps, and "pooled" for the one gap of its code.
    """

    HPARAMS = {"fair_gap": Option(["separate", "pooled"], default="separate")}

    def build(self, data: DataInfo) -> None:
        super().build(data)
        self.synthetic_gap = RunningGap(self.hparams, self.rows_a_step)

    def both_batches(self, batch: Batch, logits: Tensor, new_logits: Tensor, new_z: Tensor) -> Terms:
        if self.hparams["fair_gap"] == "pooled":
            gap = self.gap(torch.cat([logits, new_logits]), batch.y.repeat(2), torch.cat([batch.z, new_z]))
        else:
            gap = self.gap(logits, batch.y, batch.z) + self.synthetic_gap(new_logits, batch.y, new_z)
        return self.supervised(logits, batch, gap)


class FEDORA_NoEa(FEDORA):
    """FEDORA whose T has no sensitive factor, so that a synthetic input keeps its group."""

    TRANSFORMATION = StyleTransformation


class MBDG_FC(_Constrained, MBDG):
    """MBDG with the fairness constraint on the real batch."""


class DDG_FC(_Constrained, DDG):
    """DDG with the fairness constraint on the real batch."""


class FEDORAPlus(Algorithm):
    """A scorer, and a correction of its decisions that is chosen to hold `fairness_level` on a new domain.

    One fit gives the corrections for all levels. Under adaptation, the target's unlabeled rows calibrate one.
    """

    HPARAMS = declared_hparams(TwoHeads) | {
        "fairness_level": FAIRNESS_LEVEL,
        "scorer": "auto",  # trees on tables and network on images; or FILE.py:name
        "unfamiliar_share": 0.6,  # of the prices, for an image in a new style: only those in doubt then move
        "trees": 300,  # at most
        "quantile_bins": 254,
    }
    FAIRNESS: str | None = "dp"
    ITERATIVE = False
    VERSION = 2
    frontier: Frontier

    def __init__(
        self, input_shape: Sequence[int], num_classes: int, num_domains: int, hparams: Mapping[str, Any]
    ) -> None:
        super().__init__(input_shape, num_classes, num_domains, hparams)
        self.FAIRNESS = notions.RATIOS[self.hparams["fair_notion"]]
        self.scorer = scorers.scorer_for(self.hparams)

    @classmethod
    def unsupported(cls, data: DataInfo) -> str | None:
        too_many = data.num_classes * data.num_groups > notions.MOST_CELLS
        return f"needs classes × groups to be at most {notions.MOST_CELLS}" if too_many else None

    def prepare(self, train: Rows) -> None:
        from domainbed_fair.correction.fitting import fit_frontier

        data, (rows, outputs) = self.hparams.data, self.scorer.fit(train)
        chances, people = self.scorer.chances(outputs, own_prices=False), scorers.people_of(train, data)[rows]
        self.frontier = fit_frontier(chances, people, self.hparams["fair_notion"], data.rule)

    def adapt(self, target: Rows) -> None:
        from domainbed_fair.correction.calibration import adapted

        data, level = self.hparams.data, self.hparams["fairness_level"]
        chances = self.scorer.chances(self.readable(target).map(self.scorer).cpu().numpy(), own_prices=True)
        self.frontier = adapted(self.frontier, chances, scorers.people_of(target, data), data.rule, level)

    def chances(self, outputs: Tensor) -> Chances:
        return self.scorer.chances(outputs.cpu().numpy(), own_prices=bool(self.frontier.calibration))

    def predict(self, x: Tensor) -> Tensor:
        prices = np.array(self.frontier.at(self.hparams["fairness_level"]).prices)
        return torch.from_numpy(self.chances(self.scorer(x)).logits(prices)).to(x.device)

    def _takes_codes(self) -> bool:
        return self.scorer.takes_codes


# Other fair methods


class EIIL(IRM):
    """IRM on two environments inferred from a reference model (Creager et al., 2021). It reads no z.

    The inference objective is maximal where rows are split by the sign of their gradient, so that split is
    taken directly. Each environment's risk counts by its size: one of them holds the reference's errors.
    """

    HPARAMS = declared_hparams(Reference) | {"irm_lambda": LogUniform(1e-1, 1e5, default=1.0)}
    FAIRNESS = "dp"
    shares: Tensor

    def build(self, data: DataInfo) -> None:
        super().build(data)
        self.reference = Reference(self.hparams)
        self.register_buffer("shares", torch.full((2,), 0.5))

    def prepare(self, train: Rows) -> None:
        self.reference.fit(train)
        self.environment = (losses.scale_gradients(train.map(self.reference), train.y) > 0).long()
        self.shares = train.totals(self.environment, 2).float() / len(train)
        if not self.shares.all():
            log.warning("EIIL found one environment only, so it falls back to ERM")
            self.environment, self.shares = torch.zeros_like(train.y), self.shares.sort(descending=True)[0]

    def batches(self, train: Rows) -> Iterator[Batch]:
        environments = int(self.environment.max()) + 1
        return train.batches(max(self.rows_a_step // environments, 1), self.environment)

    def objective(self, batch: Batch) -> Terms:
        logits, environment = self.predict(batch.x), self.environment[batch.index]
        weight = self.penalty_weight()
        risks = losses.cell_means(F.cross_entropy(logits, batch.y, reduction="none"), environment, 2)[0]
        gradients = losses.cell_means(losses.scale_gradients(logits, batch.y), environment, 2)[0]
        nll = risks @ self.shares
        penalty = torch.where(
            self.shares.all(), gradients.square() @ self.shares, 0
        )  # none for one environment
        return {"loss": (nll + weight * penalty) / max(weight, 1), "nll": nll, "penalty": penalty}


class FarconVAE(ERM):
    """A linear classifier on a code that is trained to be free of z (Oh et al., 2022).

    An auxiliary classifier supplies the encoder's y and z, so that prediction needs x alone.
    """

    HPARAMS = declared_hparams(FarconAutoencoder) | {"lr": LogUniform(1e-3, 3e-2, default=1e-2)}
    FAIRNESS = "dp"

    def make_featurizer(self) -> Any:
        return FarconAutoencoder(self.hparams)

    def prepare(self, train: Rows) -> None:
        self.featurizer.fit(train)


class FTCS(ERM):
    """Resamples the rows to a weaker dependence of y on z, then trains with FairBatch (Roh et al., 2023).

    The original takes the target's own dependence; here it is `ftcs_kappa` times the sources'.
    """

    HPARAMS = {
        "fair_notion": Option(["demographic_parity", "equalized_odds"], default="demographic_parity"),
        "ftcs_kappa": Uniform(0, 1, default=0.5),
        "ftcs_slack": 0.05,  # how far P(y=1) and P(z=1) may move
        "ftcs_alpha": LogUniform(1e-3, 10**-1.5, default=0.005),  # FairBatch's step
        "ftcs_update_every": 10,
        "ftcs_update_rows": ByKind(table=4096, small_image=512, image=256),  # that decide one FairBatch step
    }
    FAIRNESS: str | None = "dp"
    group_shares: Tensor  # of group 1 within each class

    @classmethod
    def unsupported(cls, data: DataInfo) -> str | None:
        return None if data.num_classes == data.num_groups == 2 else "needs two classes and two groups"

    def build(self, data: DataInfo) -> None:
        self.FAIRNESS = losses.NOTIONS[self.hparams["fair_notion"]]
        self.steps = Counter()
        self.register_buffer("group_shares", torch.full((2,), 0.5))

    def prepare(self, train: Rows) -> None:
        kept = correlation_shift.subsample(
            2 * train.y + train.z, self.hparams["ftcs_kappa"], self.hparams["ftcs_slack"], train.weight
        )
        self.rows = train.subset(kept)
        self.pooled = self.rows.cells(torch.zeros_like(self.rows.y), 1)
        self.totals = self.rows.totals(2 * self.rows.y + self.rows.z, 4).view(2, 2).float()
        self.group_shares = self.totals[:, 1] / self.totals.sum(1)

    def batches(self, train: Rows) -> Iterator[Batch]:
        cells = Cells(2 * self.rows.y + self.rows.z, 4, train.generator, self.rows.weight)
        positive_share = self.totals[1].sum() / self.totals.sum()
        while True:
            for_label, for_group = torch.rand(
                2, self.rows_a_step, generator=train.generator, device=train.device
            )
            y = (for_label < positive_share).long()
            z = (for_group < self.group_shares[y]).long()
            yield self.rows.take(cells.draw(2 * y + z))

    def objective(self, batch: Batch) -> Terms:
        if (self.steps.next() + 1) % self.hparams["ftcs_update_every"] == 0:
            seen = self.pooled.draw(batch.y.new_zeros(self.hparams["ftcs_update_rows"]))
            logits, y, z = self.rows.map(self.predict, seen), self.rows.y[seen], self.rows.z[seen]
            direction = correlation_shift.fairbatch_direction(logits, y, z, self.hparams["fair_notion"])
            self.group_shares = (self.group_shares + self.hparams["ftcs_alpha"] * direction).clamp(0, 1)
        return super().objective(batch) | {"share_y0": self.group_shares[0], "share_y1": self.group_shares[1]}


class FATDM(ERM):
    """Features must not change under translation between sources; equalized odds (Pham et al., 2023)."""

    HPARAMS = declared_hparams(Translators) | {
        "fatdm_alpha": LogUniform(0.1, 10, default=1.0),  # of the feature distances
        "fatdm_omega": LogUniform(1e-2, 1e2, default=0.1),  # of the gap; at 1 it drowns a rare label
    }
    FAIRNESS = "eo_diff"
    MIN_SOURCES = 2
    VERSION = 2

    def build(self, data: DataInfo) -> None:
        self.generator = Translators(self.hparams)

    def prepare(self, train: Rows) -> None:
        self.generator.fit(train)
        data, self.rows = self.hparams.data, train
        self.cells = train.cells(train.y * data.num_groups + train.z, data.num_classes * data.num_groups)

    def objective(self, batch: Batch) -> Terms:
        # The batch may hold a handful of a rare (label, group) cell, whose noise would drown the labels.
        even = self.rows.take(self.cells.draw_evenly(len(batch.x)))
        inputs = torch.cat([batch.x, even.x, *self.generator(batch)])
        features, of_even, *translated = self.featurizer(inputs).chunk(4)
        logits = self.classifier(features)
        distance = F.mse_loss(features, translated[0]) + F.mse_loss(features, translated[1])
        gap = losses.log_odds_gap(self.classifier(of_even), even.y, even.z, self.hparams.data.num_groups)
        penalties = self.hparams["fatdm_alpha"] * distance + self.hparams["fatdm_omega"] * gap
        return {"loss": F.cross_entropy(logits, batch.y) + penalties, "inv_loss": distance, "fair_loss": gap}


# Fair adversaries, and ways to carry their fairness to another domain (An et al., 2022)


class ERM_WeakView(ERM):
    """ERM on the weak view, which the self-training methods learn from: their fair control."""

    HPARAMS = {"views": Option(list(augment.VIEWS), default="fixmatch")}

    @classmethod
    def unsupported(cls, data: DataInfo) -> str | None:
        return "needs images" if data.is_table else None

    def objective(self, batch: Batch) -> Terms:
        weak = augment.VIEWS[self.hparams["views"]].weak(batch.x, self.hparams.data)
        return super().objective(batch.with_x(weak))


class LAFTR(ERM):
    """Features from which an adversary cannot tell z, in any class (Madras et al., 2018); equalized odds."""

    HPARAMS = {
        "fair_weight": ByKind(
            table=LogUniform(0.1, 10, default=2.0),
            small_image=LogUniform(0.1, 10, default=1.0),
            image=LogUniform(0.1, 10, default=1.0),
        ),
        "adversary_width": ByKind(table=64, small_image=64, image=1024),
    }
    FAIRNESS = "eo_diff"
    NORM: ClassVar[type[nn.Module]] = nn.BatchNorm1d
    steps: Tensor

    def build(self, data: DataInfo) -> None:
        self.register_buffer("steps", torch.zeros(()))
        # With Adam's usual momentum the two sides circle and the gap stays.
        self.optimizer = adam(
            [self.network], self.hparams["lr"], self.hparams["weight_decay"], betas=(0.5, 0.999)
        )
        self.adversaries = nn.ModuleList(self.adversary(data.num_groups) for _ in range(self.count(data)))

    def count(self, data: DataInfo) -> int:
        return 1

    def adversary(self, outputs: int) -> nn.Module:
        width = self.hparams["adversary_width"]
        network = networks.Adversary(self.featurizer.n_outputs, outputs, width, self.NORM)
        return self.also_train(network)

    def objective(self, batch: Batch) -> Terms:
        return self.supervised(self.featurizer(batch.x), batch)

    def supervised(self, features: Tensor, batch: Batch) -> Terms:
        self.reversal = (self.steps * (5 / self.hparams.data.total_steps)).tanh()
        self.steps += 1
        nll = F.cross_entropy(self.classifier(features), batch.y)
        fair_loss = self.adversary_loss(losses.reverse_gradient(features, self.reversal), batch)
        transfer = self.transfer_loss(features, batch)
        loss = nll + self.hparams["fair_weight"] * fair_loss + transfer
        return {"loss": loss, "nll": nll, "fair_loss": fair_loss, "transfer_loss": transfer}

    def adversary_loss(self, features: Tensor, batch: Batch) -> Tensor:
        data = self.hparams.data
        misses = 1 - losses.softmax(self.adversaries[0](features)).gather(1, batch.z[:, None])[:, 0]
        return losses.balanced_mean(
            misses, batch.y * data.num_groups + batch.z, data.num_classes * data.num_groups
        )

    def transfer_loss(self, features: Tensor, batch: Batch) -> Tensor:
        return features.new_zeros(())


class CFair(LAFTR):
    """An adversary for each class, with rows weighted by 1 / P(z | y) (Zhao et al., 2020); equalized odds."""

    NORM = nn.LayerNorm  # batch statistics would show each adversary the other classes' rows
    group_weights: Tensor

    def build(self, data: DataInfo) -> None:
        super().build(data)
        counts = torch.as_tensor(data.cell_counts.sum(0))
        self.register_buffer("group_weights", counts.sum(1, keepdim=True).clamp(min=1) / counts.clamp(min=1))

    def count(self, data: DataInfo) -> int:
        return data.num_classes

    def adversary_loss(self, features: Tensor, batch: Batch) -> Tensor:
        by_class = torch.stack(
            [F.cross_entropy(net(features), batch.z, reduction="none") for net in self.adversaries]
        )
        weights = self.group_weights[batch.y, batch.z]
        totals, filled = losses.cell_means(
            weights * by_class.gather(0, batch.y[None])[0], batch.y, len(by_class)
        )
        mean_weights = losses.cell_means(weights, batch.y, len(by_class))[0].clamp(min=1e-6)
        return (totals / mean_weights).sum() / filled.sum()


class _DomainAdversary(LAFTR):
    """A second adversary tells the target from the sources or, with no target rows, the sources apart."""

    @classmethod
    def unsupported(cls, data: DataInfo) -> str | None:
        return None if data.adapting or data.num_domains > 1 else "needs 2 source domains, or target rows"

    def build(self, data: DataInfo) -> None:
        super().build(data)
        self.sides = 2 if data.adapting else data.num_domains
        self.domain_adversary = self.adversary(self.sides)

    def transfer_loss(self, features: Tensor, batch: Batch) -> Tensor:
        side = batch.domain
        if batch.unlabeled is not None:
            features = torch.cat([features, self.featurizer(batch.unlabeled.x)])
            side = torch.cat([torch.zeros_like(batch.z), torch.ones_like(batch.unlabeled.z)])
        logits = self.domain_adversary(losses.reverse_gradient(features, self.reversal))
        return losses.balanced_mean(F.cross_entropy(logits, side, reduction="none"), side, self.sides)


class _FixMatch(LAFTR):
    """It learns from a weak view. After a warm-up, its confident predictions there label a strong view."""

    HPARAMS = {
        "source_weight": LogUniform(0.1, 10, default=1.0),
        "target_weight": LogUniform(0.1, 10, default=1.0),
        "confidence": Choice([0.8, 0.9, 0.95], default=0.95),
        "warm_up": 0.5,  # the share of the steps that learn from labels alone
        **ERM_WeakView.HPARAMS,
    }
    VERSION = 2

    def build(self, data: DataInfo) -> None:
        super().build(data)
        self.taken = Counter()

    @property
    def views(self) -> augment.Views:
        return augment.VIEWS[self.hparams["views"]]

    def objective(self, batch: Batch) -> Terms:
        data = self.hparams.data
        warm = self.taken.next() >= self.hparams["warm_up"] * data.total_steps
        sides = {"source": batch, "target": batch.unlabeled} if warm else {}
        taught = {side: rows for side, rows in sides.items() if rows and self.hparams[f"{side}_weight"]}
        teachers = [self.teacher(rows.x) for rows in taught.values()]
        # One pass, so that batch normalisation treats all rows alike, as it will at prediction.
        views = [
            self.views.weak(batch.x, data),
            *(self.views.strong(rows.x, data) for rows in taught.values()),
        ]
        labelled, *students = self.featurizer(torch.cat(views)).split([len(view) for view in views])
        terms = self.supervised(labelled, batch)
        for (side, rows), teacher, student in zip(taught.items(), teachers, students, strict=True):
            loss, by_cell = self.consistency(teacher, self.classifier(student), rows.z)
            for name in "loss", "transfer_loss":
                terms[name] = terms[name] + self.hparams[f"{side}_weight"] * loss
            terms |= {f"{side}_consistency_{cell}": value for cell, value in by_cell.items()}
        return terms

    @torch.no_grad()
    def teacher(self, x: Tensor) -> Tensor:
        logits = self.network.eval()(self.views.weak(x, self.hparams.data))
        self.network.train()
        return logits

    def consistency(self, teacher: Tensor, student: Tensor, z: Tensor) -> tuple[Tensor, Terms]:
        """The loss, and its mean in each cell of a group and a pseudo-label."""
        data = self.hparams.data
        row_losses, labels, confident = losses.pseudo_labels(teacher, student, self.hparams["confidence"])
        names = [f"z{group}_y{label}" for group, label in np.ndindex(data.num_groups, data.num_classes)]
        cells = z * data.num_classes + labels
        means = losses.cell_means(row_losses.detach(), cells, len(names))[0]
        return self.combine(row_losses, confident, cells, len(names)), dict(zip(names, means, strict=True))

    def combine(self, row_losses: Tensor, confident: Tensor, cells: Tensor, num_cells: int) -> Tensor:
        return row_losses.mean()


class _FairConsistency(_FixMatch):
    """FixMatch in which the (group, pseudo-label) cells with the fewest confident rows weigh most."""

    def combine(self, row_losses: Tensor, confident: Tensor, cells: Tensor, num_cells: int) -> Tensor:
        return losses.fair_consistency(row_losses, confident, cells, num_cells)


class LAFTR_DANN(_DomainAdversary, LAFTR):
    """LAFTR with a domain adversary."""


class CFair_DANN(_DomainAdversary, CFair):
    """CFair with a domain adversary."""


class LAFTR_FixMatch(_FixMatch, LAFTR):
    """LAFTR with FixMatch's consistency (Sohn et al., 2020)."""


class CFair_FixMatch(_FixMatch, CFair):
    """CFair with FixMatch's consistency."""


class FCR(_FairConsistency, LAFTR):
    """LAFTR with fair consistency regularisation (An et al., 2022)."""


class FCR_CFair(_FairConsistency, CFair):
    """CFair with fair consistency regularisation."""


# Other libraries' learners. scikit-learn takes a second to import, so each method imports what it needs.


class _Estimator(Algorithm):
    """A scikit-learn classifier on the encoded table. A subclass gives `make_estimator`."""

    HPARAMS = {"quantile_bins": 254}  # with their 255 edges, as fine as boosting's own bins
    ITERATIVE = False
    UNFITTED: ClassVar[Any] = None
    CODED: ClassVar[bool] = False  # it takes each category as a code
    scorer: Any

    @classmethod
    def unsupported(cls, data: DataInfo) -> str | None:
        if data.weighted and cls.UNFITTED is not None:
            from domainbed_fair.adapters import estimators

            if not estimators.takes_weights(cls.UNFITTED):
                return "cannot use --weight, as its `fit` takes no sample_weight"
        if data.rule.threshold and cls.UNFITTED is not None and not hasattr(cls.UNFITTED, "predict_proba"):
            return "gives no probabilities for --threshold to cut"
        return None if data.is_table else "needs a table, or images under freeze_backbone"

    def make_estimator(self) -> Any:
        return self.UNFITTED

    def row_weights(self, train: Rows) -> Tensor | None:
        return train.weight

    def prepare(self, train: Rows) -> None:
        from domainbed_fair.adapters import estimators

        data, weights = self.hparams.data, self.row_weights(train)
        self.scorer = estimators.fit(
            self.make_estimator(),
            train.coded().map(torch.clone).cpu().numpy(),
            train.y.cpu().numpy(),
            data.encoding,
            data.num_classes,
            seed=np.random.randint(1 << 31),
            groups=train.z.cpu().numpy(),
            weights=None if weights is None else weights.double().cpu().numpy(),
            coded=self.CODED,
        )

    def update(self, minibatches: Minibatches, unlabeled: Unlabeled | None = None) -> Mapping[str, Any]:
        return {}

    def predict(self, x: Tensor) -> Tensor:
        return torch.from_numpy(self.scorer.logits(x.cpu().numpy())).to(x.device)

    def _takes_codes(self) -> bool:
        return True


class GradientBoosting(_Estimator):
    """scikit-learn's histogram-based boosted trees."""

    HPARAMS = {
        "tree_lr": LogUniform(0.03, 0.3, default=0.1),
        "trees": 100,
        "tree_leaves": Choice([7, 15, 31, 63], default=31),
        "leaf_rows": Choice([LEAST_ROWS, 50, 100], default=LEAST_ROWS),  # the fewest that a leaf may hold
    }
    CODED = True

    def make_estimator(self) -> Any:
        from sklearn.ensemble import HistGradientBoostingClassifier

        from domainbed_fair.adapters import estimators

        return HistGradientBoostingClassifier(
            categorical_features=estimators.coded_columns(self.hparams.data.encoding) or None,
            learning_rate=self.hparams["tree_lr"],
            max_iter=self.hparams["trees"],
            max_leaf_nodes=self.hparams["tree_leaves"],
            min_samples_leaf=self.hparams["leaf_rows"],
            early_stopping=False,  # or it would depend on the table's size
        )


class Reweighing(GradientBoosting):
    """Boosting on rows weighted so that z tells nothing of y (Kamiran and Calders, 2012)."""

    FAIRNESS = "dp"

    def row_weights(self, train: Rows) -> Tensor:
        data, given = self.hparams.data, super().row_weights(train)
        weights = torch.ones(len(train), device=train.device) if given is None else given
        cells = train.y * data.num_groups + train.z
        totals = np.bincount(cells.cpu(), weights.cpu(), data.num_classes * data.num_groups)
        by_cell = losses.independence_weights(totals.reshape(1, data.num_classes, data.num_groups))
        return weights * by_cell.flatten().to(train.device)[cells]


class Fairlearn(GradientBoosting):
    """fairlearn's exponentiated-gradient reduction over boosting (Agarwal et al., 2018)."""

    HPARAMS = {
        "fair_notion": Option(list(losses.NOTIONS), default="demographic_parity"),
        "parity_bound": LogUniform(0.003, 0.1, default=0.015),  # between a group's rate and that of all rows
        # It fits a dozen boosters or more, so they are short, and only the bound is searched.
        "tree_lr": 0.3,
        "trees": 30,
        "tree_leaves": 31,
        "leaf_rows": LEAST_ROWS,
    }
    FAIRNESS: str | None = "dp"

    @classmethod
    def unsupported(cls, data: DataInfo) -> str | None:
        if not importlib.util.find_spec("fairlearn"):
            return "needs the fairlearn package: pip install 'domainbed_fair[fairlearn]'"
        if data.rule != Rule():
            return "holds its constraint under its own decisions only, and not under --threshold or --top"
        if data.weighted:
            return "cannot use --weight, as fairlearn's reductions take no row weights"
        return "needs two classes" if data.num_classes != 2 else super().unsupported(data)

    def prepare(self, train: Rows) -> None:
        self.FAIRNESS = losses.NOTIONS[self.hparams["fair_notion"]]
        super().prepare(train)

    def make_estimator(self) -> Any:
        from fairlearn import reductions

        constraint = {
            "demographic_parity": reductions.DemographicParity,
            "equal_opportunity": reductions.TruePositiveRateParity,
            "equalized_odds": reductions.EqualizedOdds,
        }[self.hparams["fair_notion"]]
        bounded = constraint(difference_bound=self.hparams["parity_bound"])
        return reductions.ExponentiatedGradient(super().make_estimator(), bounded)


class _Foreign(Algorithm):
    """An unchanged class of DomainBed or of a fork, on our featurizer."""

    FOREIGN: ClassVar[foreign.Foreign]

    def __init__(
        self, input_shape: Sequence[int], num_classes: int, num_domains: int, hparams: Mapping[str, Any]
    ) -> None:
        super().__init__(input_shape, num_classes, num_domains, hparams)
        self.inner = self.FOREIGN.build(self.hparams)

    @classmethod
    def unsupported(cls, data: DataInfo) -> str | None:
        return cls.FOREIGN.failure(data)

    def train(self, mode: bool = True) -> Self:
        """DomainBed passes no `mode`, and some of its classes take none."""
        self.training = mode
        if mode:
            self.inner.train()
        else:
            self.inner.eval()
        return self

    def update(self, minibatches: Minibatches, unlabeled: Unlabeled | None = None) -> Mapping[str, Any]:
        pairs = [(x.contiguous(), y) for x, y in minibatches]
        with self.FOREIGN.adapted(self.hparams):
            return self.inner.update(pairs, None if unlabeled is None else list(unlabeled)) or {}

    def predict(self, x: Tensor) -> Tensor:
        with self.FOREIGN.adapted(self.hparams):
            return self.inner.predict(x.contiguous())


BUILT_IN = tuple(ALGORITHMS)
