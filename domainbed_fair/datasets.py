"""Every environment-indexed dataset, one short class each."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from domainbed_fair import networks
from domainbed_fair.data import augment
from domainbed_fair.data.encoding import TableEncoding
from domainbed_fair.data.inputs import Inputs, TableInputs, image_inputs
from domainbed_fair.data.samples import Samples
from domainbed_fair.lib import plugins
from domainbed_fair.lib.distributions import Choice, Kind, LogUniform, Option, as_distribution
from domainbed_fair.lib.errors import UserError, pick, plain
from domainbed_fair.lib.files import stamp
from domainbed_fair.lib.job_args import DataArgs
from domainbed_fair.readers import (
    acs_income,
    census,
    embedding,
    faces,
    factors,
    folder_layout,
    mnist,
    nysf,
    shapes,
    table_folders,
    tables,
    yfcc,
)
from domainbed_fair.readers.table import Table

_CLASSES: dict[str, type[MultipleDomainDataset]] = {}
DATASETS: list[str] = []


def get_dataset_class(name: str) -> type[MultipleDomainDataset]:
    return _CLASSES[pick("dataset", name, _CLASSES)]


def num_environments(name: str) -> int:
    return len(get_dataset_class(name).ENVIRONMENTS)


def dataset_class_for(args: DataArgs) -> type[MultipleDomainDataset]:
    """A dataset by its name or as `FILE.py:Class`, or a class made for the user's table or image folder."""
    path = Path(args.dataset)
    if _is_plugin(args.dataset):
        dataset = plugins.load_class(args.dataset, MultipleDomainDataset, "dataset")
        if len(dataset.ENVIRONMENTS) < 2:
            raise plugins.refusal("dataset", args.dataset, "its ENVIRONMENTS must name two domains or more")
    elif not _is_file(path):
        dataset = get_dataset_class(args.dataset)
    else:
        files = [path] if folder_layout.has_layout(path) else table_folders.files_of(path)
        own = DataArgs.of(vars(args) | {"dataset": path.resolve(), "data_dir": None})
        return _user_dataset(own, tuple(map(stamp, files)))
    return dataset.under(args)


def spec_for(args: DataArgs) -> str:
    """The same dataset, named so that any process finds it from any folder."""
    if _is_plugin(args.dataset):
        return plugins.absolute(args.dataset)
    path = Path(args.dataset)
    return str(path.resolve()) if _is_file(path) else get_dataset_class(args.dataset).__name__


class Environment(torch.utils.data.Dataset[tuple[Tensor, Tensor]]):
    """One domain's (x, y) pairs. `y` and `z` hold all its labels and groups."""

    def __init__(self, dataset: MultipleDomainDataset, env: int) -> None:
        self.dataset, self.rows = dataset, np.flatnonzero(dataset.samples.domain == env)
        self.y, self.z = (
            torch.from_numpy(v[self.rows]).long() for v in (dataset.samples.y, dataset.samples.z)
        )

    @functools.cached_property
    def inputs(self) -> Inputs:
        return self.dataset.inputs(self.rows, self.dataset.encoding, torch.device("cpu"))

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        return self.inputs(torch.tensor([range(len(self))[index]]))[0], self.y[index]


class MultipleDomainDataset:
    """A subclass names its `ENVIRONMENTS` and gives `read`. It registers by being defined."""

    ENVIRONMENTS: ClassVar[Sequence[str]] = ()
    N_STEPS: ClassVar[int] = 1001
    CHECKPOINT_FREQ: ClassVar[int] = 100
    KIND: ClassVar[Kind] = "table"
    PHOTOGRAPHS: ClassVar[bool] = False
    HPARAMS: ClassVar[dict[str, Any]] = {}  # this dataset's defaults for algorithms' hyperparameters
    DATA_HPARAMS: ClassVar[dict[str, Any]] = {
        "quantile_bins": 16,  # of each numeric column; 0 standardises it instead
        "sensitive_input": False,
    }

    def __init__(self, root: str | Path | None, test_envs: Sequence[int], hparams: Mapping[str, Any]) -> None:
        self.test_envs, self.settings = list(test_envs), self.data_settings(hparams)
        self._stored = _load(self.load, Path(root or DataArgs.data_dir).resolve(), *self.settings.items())
        self.samples = self.named(self._stored)
        self.num_classes, self.num_groups = len(self.samples.classes), len(self.samples.groups)

    def __init_subclass__(cls, register: bool = True) -> None:
        built_in = cls.__name__ in _CLASSES and _CLASSES[cls.__name__].__module__ == __name__
        if register and cls.ENVIRONMENTS and not built_in:
            _CLASSES[cls.__name__] = cls
            DATASETS[:] = _CLASSES

    @classmethod
    def under(cls, args: DataArgs) -> type[MultipleDomainDataset]:
        """The class that serves these flags and their data folder."""
        if args.table_flags:
            raise UserError(f"{cls.__name__} reads its own data; --{args.table_flags[0]} is for tables")
        return cls

    @classmethod
    def read(cls, root: Path, settings: Mapping[str, Any]) -> Samples:
        """All the rows. `root` is the data folder, and `settings` holds the values of `DATA_HPARAMS`."""
        raise NotImplementedError

    @classmethod
    def load(cls, root: Path, settings: Mapping[str, Any]) -> Samples:
        samples = cls.read(root, settings)
        if not isinstance(samples, Samples):
            raise UserError(f"{cls.__name__}.read must return Samples, as `cls.from_frame` makes them")
        return samples

    @classmethod
    def from_frame(cls, frame: Any, **flags: Any) -> Samples:
        """For `read`: the rows of a DataFrame, under the table flags such as `label` and `sensitive`."""
        return tables.table_samples(Table.from_frame(frame), DataArgs.of(flags), cls.ENVIRONMENTS)

    @classmethod
    def data_settings(cls, hparams: Mapping[str, Any]) -> dict[str, Any]:
        return {n: hparams.get(n, as_distribution(v, cls.KIND).default) for n, v in cls.DATA_HPARAMS.items()}

    @classmethod
    def kind(cls, hparams: Mapping[str, Any]) -> Kind:
        """Which family of defaults applies."""
        return cls.KIND

    def named(self, samples: Samples) -> Samples:
        """With the names to show, where the files hold codes. An exported model still reads the codes."""
        return samples

    def settle(self, train: np.ndarray, device: torch.device) -> Samples:
        """Make `samples` what a job with these training rows reads."""
        self.samples = self._stored.settled(train, self.test_envs)
        if self.settings.get("sensitive_input"):
            self.samples = tables.with_sensitive_input(self.samples)
        if self.settings.get("freeze_backbone"):
            self.samples = embedding.embedded(self.samples, self.settings, device)
        self.samples = self.named(self.samples)
        return self.samples

    def fit_encoding(self, rows: np.ndarray) -> TableEncoding:
        if not self.samples.is_table:
            return TableEncoding(())
        samples, bins = self.samples, self.settings.get("quantile_bins", 0)
        return TableEncoding.fit(samples.x, rows, samples.columns, bins, samples.unit)

    def inputs(self, rows: np.ndarray, encoding: TableEncoding, device: torch.device) -> Inputs:
        if self.samples.is_table:
            return TableInputs(self.samples.x[rows], self.samples.columns, encoding, device)
        return image_inputs(self.samples.x, rows, device)

    def shape_under(self, encoding: TableEncoding) -> tuple[int, ...]:
        return (encoding.width,) if self.samples.is_table else (3, *self.samples.x.shape[1:3])

    @functools.cached_property
    def encoding(self) -> TableEncoding:
        """For `dataset[i]`: fitted on the source domains. A job fits its own on its training splits."""
        sources = np.flatnonzero(~np.isin(self.samples.domain, self.test_envs))
        self.settle(sources, torch.device("cpu"))
        return self.fit_encoding(sources)

    @property
    def input_shape(self) -> tuple[int, ...]:
        return self.shape_under(self.encoding)

    def __len__(self) -> int:
        return len(self.samples.domains)

    def __getitem__(self, env: int) -> Environment:
        return Environment(self, range(len(self))[env])


class ImageDataset(MultipleDomainDataset):
    N_STEPS = 5001
    CHECKPOINT_FREQ = 300
    KIND: ClassVar[Kind] = "image"
    PHOTOGRAPHS = True
    DATA_HPARAMS = {
        "backbone": "resnet50",  # any timm model, small_cnn, mnist_cnn or mlp
        "backbone_weights": "pretrained",  # from the Hugging Face hub; or random; or a file
        "resnet18": False,  # DomainBed's way to say backbone=resnet18
        "freeze_backbone": False,
        "image_size": 224,
        "precision": Option(["auto", "float32", "bfloat16"], default="auto"),
    }

    @classmethod
    def kind(cls, hparams: Mapping[str, Any]) -> Kind:
        settings = cls.data_settings(hparams)
        if settings.get("freeze_backbone"):
            return "table"
        return "small_image" if networks.backbone_name(settings) in networks.OWN_BACKBONES else "image"

    @classmethod
    def load(cls, root: Path, settings: Mapping[str, Any]) -> Samples:
        networks.check_backbone(settings)
        if folder_layout.has_layout(folder := root / cls.__name__):
            return tables.with_images(folder_layout.read_layout(folder), folder, settings["image_size"])
        return super().load(root, settings)


class Adult(MultipleDomainDataset):
    """Income above $50,000; groups by sex; domains by employer. Ships with the package."""

    ENVIRONMENTS = list(census.EMPLOYERS)

    @classmethod
    def read(cls, root: Path, settings: Mapping[str, Any]) -> Samples:
        return census.read_adult()


class ACSExcerpts(MultipleDomainDataset):
    """Income above $50,000; groups by sex; domains by US region."""

    ENVIRONMENTS = list(census.REGIONS)

    @classmethod
    def read(cls, root: Path, settings: Mapping[str, Any]) -> Samples:
        return census.read_acs(root / "ACS")


class ACSIncome(MultipleDomainDataset):
    """folktables' task: income above $50,000; groups by sex or race; domains by the states at hand."""

    ENVIRONMENTS = acs_income.EXTRACT_STATES
    DATA_HPARAMS = MultipleDomainDataset.DATA_HPARAMS | {"group": Option(["sex", "race"], default="sex")}

    @classmethod
    def files(cls, root: Path) -> list[Path]:
        return acs_income.files_in(root / "ACSIncome")

    @classmethod
    def under(cls, args: DataArgs) -> type[MultipleDomainDataset]:
        super().under(dataclasses.replace(args, sensitive=()))
        groups = {"sex": "sex", "race": "race", "RAC1P": "race"}
        chosen = (groups[pick("group", " ".join(args.sensitive), groups)],) if args.sensitive else ()
        states = tuple(acs_income.states_in(cls.files(Path(args.data_dir))))
        return _narrowed(cls, states, chosen)  # type: ignore[arg-type]

    @classmethod
    def read(cls, root: Path, settings: Mapping[str, Any]) -> Samples:
        return acs_income.read_acs_income(cls.files(root), settings["group"])

    def named(self, samples: Samples) -> Samples:
        names = acs_income.GROUP_NAMES[self.settings["group"]]
        return dataclasses.replace(samples, groups=tuple(names.get(code, "Other") for code in samples.groups))


class ACSIncomeSample(ACSIncome):
    """2,000 people from each of 39 states. Ships with the package."""

    @classmethod
    def files(cls, root: Path) -> list[Path]:
        return [acs_income.SAMPLE]


class CensusKDD(MultipleDomainDataset):
    """Income above $50,000 in 1994 and 1995; groups by sex; domains by major industry."""

    ENVIRONMENTS = census.INDUSTRIES

    @classmethod
    def read(cls, root: Path, settings: Mapping[str, Any]) -> Samples:
        return census.read_kdd(root / "CensusKDD")


class NYSF(MultipleDomainDataset):
    """Whether a person stopped by the New York police was frisked; Black or not; domains by borough."""

    ENVIRONMENTS = list(nysf.PRECINCTS)
    YEAR = 2011

    @classmethod
    def read(cls, root: Path, settings: Mapping[str, Any]) -> Samples:
        return nysf.read_nysf(root / "NYSF", cls.YEAR, cls.__name__)


class NYSF2014(NYSF):
    YEAR = 2014


class FactorTable(MultipleDomainDataset):
    """Made-up rows that meet FEDORA's assumptions, with a dial for each shift of the domain `target`."""

    ENVIRONMENTS = list(factors.DOMAINS)
    DATA_HPARAMS = MultipleDomainDataset.DATA_HPARAMS | {
        "quantile_bins": 0,  # bins would cut off a style that the sources lack
        "covariate_shift": 1.2,
        "dependence_shift": 0.5,
    }

    @classmethod
    def read(cls, root: Path, settings: Mapping[str, Any]) -> Samples:
        return factors.make_factor_table(settings["covariate_shift"], settings["dependence_shift"])


class ccMNIST(ImageDataset):
    """Digits of 5 or more; groups by background; domains by the digit's colour."""

    ENVIRONMENTS = list(mnist.FLIP_CHANCES)
    N_STEPS = 1501
    CHECKPOINT_FREQ = 150
    KIND = "small_image"
    PHOTOGRAPHS = False
    HPARAMS = {  # by leave-one-domain-out validation between R and G; see docs/fedora.md
        "fair_gamma": LogUniform(0.025, 0.8, default=0.3),
        "inv_gamma": Choice([0.01, 0.025, 0.05], default=0.01),
        "hue_turn": 0.5,
    }
    DATA_HPARAMS = {
        **{name: ImageDataset.DATA_HPARAMS[name] for name in ("backbone_weights", "resnet18", "precision")},
        "backbone": "small_cnn",
        "image_size": 28,
    }

    @classmethod
    def read(cls, root: Path, settings: Mapping[str, Any]) -> Samples:
        return mnist.read_ccmnist(root / "MNIST" / "raw", settings["image_size"])


class FairFace(ImageDataset):
    """Faces aged 50 or more; groups by gender; domains by race."""

    ENVIRONMENTS = list(faces.RACES)

    @classmethod
    def read(cls, root: Path, settings: Mapping[str, Any]) -> Samples:
        return faces.read_fairface(root / "FairFace", settings["image_size"])


class YFCC100M_FDG(ImageDataset):
    """Outdoor photos; North America or not; domains by the year taken."""

    ENVIRONMENTS = list(yfcc.PERIODS)

    @classmethod
    def read(cls, root: Path, settings: Mapping[str, Any]) -> Samples:
        return yfcc.read_yfcc(root / "YFCC100M_FDG", settings["image_size"])


class UTKFairFace(ImageDataset):
    """FCR's task: gender, at ages 10 to 69; White or Black; from UTKFace to FairFace."""

    ENVIRONMENTS = ["UTKFace", "FairFace"]
    N_STEPS = 2000
    CHECKPOINT_FREQ = 1000
    HPARAMS = {  # with a weaker teacher, self-training drifts to one class
        "lr": LogUniform(1e-4, 3e-3, default=1e-3),
        "lr_cycles": 2,
        "freeze_bn": False,
        "data_augmentation": False,
        "source_weight": 0.0,
    }
    DATA_HPARAMS = ImageDataset.DATA_HPARAMS | {"backbone": "resnet18", "image_size": 64}

    @classmethod
    def read(cls, root: Path, settings: Mapping[str, Any]) -> Samples:
        return faces.read_utk_fairface(root / "UTKFace", root / "FairFace", settings["image_size"])


class Shapes3D(ImageDataset):
    """FCR's synthetic task: cube or cylinder; red or orange; one of four shifts. It needs no download."""

    ENVIRONMENTS = list(shapes.DOMAINS)
    N_STEPS = 1000
    CHECKPOINT_FREQ = 500
    KIND = "small_image"
    PHOTOGRAPHS = False
    HPARAMS = {"lr_cycles": 2, "views": Option(list(augment.VIEWS), default="zoom")}
    DATA_HPARAMS = ccMNIST.DATA_HPARAMS | {
        "backbone": "mlp",
        "image_size": 32,
        "shift": Option(list(shapes.SHIFTS), default="Hshift"),
    }

    @classmethod
    def read(cls, root: Path, settings: Mapping[str, Any]) -> Samples:
        return shapes.make_shapes(settings["shift"], settings["image_size"])


def lengths_for(kind: Kind) -> type[MultipleDomainDataset]:
    """Whose N_STEPS and CHECKPOINT_FREQ apply when hyperparameters change a dataset's kind."""
    return MultipleDomainDataset if kind == "table" else ImageDataset


def _is_plugin(name: str) -> bool:
    return name.rpartition(":")[2].isidentifier() and ":" in name and not Path(name).exists()


def _is_file(path: Path) -> bool:
    """A folder that is called like a built-in dataset is meant only if it has the layout of images."""
    if path.suffix or len(path.parts) > 1 or folder_layout.has_layout(path) or table_folders.is_pattern(path):
        return True
    return path.is_dir() and plain(path.name) not in map(plain, _CLASSES)


@functools.cache
def _narrowed(parent: type[ACSIncome], states: tuple[str, ...], groups: tuple[str, ...]) -> type[ACSIncome]:
    """With these states, and with no other group than the one that a flag has chosen, if any."""
    only = {"group": Option(list(groups), default=groups[0])} if groups else {}
    members = {"ENVIRONMENTS": list(states), "DATA_HPARAMS": parent.DATA_HPARAMS | only}
    return type(parent.__name__, (parent,), members, register=False)


@functools.lru_cache(maxsize=4)
def _load(load: Callable[..., Samples], root: Path, *settings: tuple[str, Any]) -> Samples:
    """Once for each process. Forked workers inherit what their parent has loaded."""
    return load(root, dict(settings))


@functools.lru_cache(maxsize=4)
def _user_dataset(args: DataArgs, file_stamps: object) -> type[MultipleDomainDataset]:
    path = Path(args.dataset)
    rows = (
        folder_layout.read_layout(path, args)
        if folder_layout.has_layout(path)
        else tables.read_user_table(args)
    )

    def read(cls: type, root: Path, settings: Mapping[str, Any]) -> Samples:
        if rows.is_table:
            return rows
        return tables.with_images(rows, path if path.is_dir() else path.parent, settings["image_size"])

    parent = MultipleDomainDataset if rows.is_table else ImageDataset
    members = {"ENVIRONMENTS": list(rows.domains), "read": classmethod(read)}
    named = next(place for place in (path, *path.parents) if not table_folders.is_pattern(place))
    return type(named.name.split(".")[0] or named.name, (parent,), members, register=False)
