"""Write `docs/api.md` from the docstrings. `make reference` runs this."""

import inspect
import re
from pathlib import Path

import domainbed_fair
from domainbed_fair import algorithms, datasets, hparams_registry, losses, metrics
from domainbed_fair.data.batches import Batch, Rows
from domainbed_fair.deploy.prediction import Predictor

PAGE = Path(__file__).parent.parent / "docs" / "api.md"
CLASSES = {
    Predictor: ["predict", "evaluate", "evaluate_by_domain", "calibrate", "save"],
    algorithms.Algorithm: ["unsupported", "prepare", "adapt", "batches", "update", "predict"],
    algorithms.ERM: ["build", "also_train", "objective"],
    Batch: ["split", "by_part", "with_x"],
    Rows: ["take", "sample", "batches", "map"],
    datasets.MultipleDomainDataset: ["read", "from_frame"],
}
SECTIONS = {
    "domainbed_fair": [getattr(domainbed_fair, name) for name in domainbed_fair.__all__],
    "domainbed_fair.metrics": [metrics.evaluate, metrics.accuracy_ceiling],
    "domainbed_fair.hparams_registry": [getattr(hparams_registry, name) for name in hparams_registry.__all__],
    "domainbed_fair.losses": [losses.group_means, losses.cell_means, losses.fairness_gap],
}


def entry(name, value):
    """Signatures go without annotations, whose spelling changes between versions of Python."""
    call = ""
    if not (inspect.isclass(value) and (value in CLASSES or issubclass(value, Exception))):
        parameters = inspect.signature(value).parameters.values()
        bare = [p.replace(annotation=p.empty) for p in parameters if p.name != "self"]
        call = str(inspect.Signature(bare))
    text = inspect.cleandoc(value.__doc__ or "")
    assert text and not re.match(r"\w+\(", text), f"{name} has no docstring"
    return f"**`{name}{call}`**\n\n{text}\n"


def reference():
    parts = ["# API reference\n", "`make reference` writes this page from the docstrings.\n"]
    for module, values in SECTIONS.items():
        parts += [f"## `{module}`\n", *(entry(value.__name__, value) for value in values)]
    for owner, methods in CLASSES.items():
        parts += [f"## `{owner.__module__}.{owner.__name__}`\n", inspect.cleandoc(owner.__doc__) + "\n"]
        parts += [entry(name, getattr(owner, name)) for name in methods]
    return "\n".join(parts)


if __name__ == "__main__":
    PAGE.write_text(reference())
