"""The benchmark's scratch folder: its made-up inputs, and the commands that are run on them."""

import os
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch

from domainbed_fair.diagnostics import timing
from domainbed_fair.diagnostics.timing import COLUMNS, DOMAINS
from domainbed_fair.lib.job_args import JobArgs
from domainbed_fair.readers import synthetic

ROLES = {"label": "label", "sensitive": "group", "domain": "site"}
Cost = tuple[float, timing.Megabytes]


class Workbench:
    def __init__(self, folder: Path, scale: float, device: str) -> None:
        self.folder, self.scale, self.device = folder, scale, device
        self.steps = self.scaled(1000) + 1
        self.empty_the_cache()
        torch.optim.Adam([torch.zeros(1)])  # so that forked measurements start warm

    def empty_the_cache(self) -> None:
        os.environ["DOMAINBED_FAIR_CACHE"] = tempfile.mkdtemp(dir=self.folder)

    def scaled(self, size: int, least: int = 1) -> int:
        return max(round(size * self.scale), least)

    def sizes(self, usual: int, least: int = 100) -> tuple[int, int]:
        return self.scaled(usual, least), 10 * self.scaled(usual, least)

    def table(
        self, rows: int, domains: int = DOMAINS, numeric: int = COLUMNS, categories: int = 0
    ) -> JobArgs:
        path = self.folder / f"table{rows}-{domains}-{numeric}-{categories}.csv"
        if not path.exists():
            timing.apart(timing.write_table, path, rows, domains, numeric, categories)
        return JobArgs(dataset=str(path), device=self.device, **synthetic.TABLE_FLAGS)

    def images(self, rows: int, size: int = 28) -> JobArgs:
        path = self.folder / f"images{rows}-{size}" / "images.csv"
        if not path.exists():
            synthetic.write_images(synthetic.biased_frame(rows, domains=DOMAINS), path.parent, size)
        return JobArgs(dataset=str(path), image="image", device=self.device, **synthetic.TABLE_FLAGS)

    def launch(self, name: str, **flags: Any) -> Cost:
        """A sweep into the folder of this name: by default, of ERM at its default hyperparameters."""
        defaults = {"algorithms": "ERM", "n_hparams": 1, "steps": self.steps, "device": self.device}
        words = "sweep launch --single_test_envs --skip_confirmation"
        return command(words, **defaults | flags, output_dir=self.folder / name)

    def launch_on_a_table(self, rows: int, name: str, **flags: Any) -> Cost:
        return self.launch(name, datasets=self.table(rows).dataset, **ROLES, **flags)


def command(words: str, **flags: Any) -> Cost:
    """A flag's value may be a list, or None to leave it out."""
    line = [sys.executable, "-m", "domainbed_fair", *words.split()]
    for name, value in flags.items():
        if value is not None:
            line += [f"--{name}", *map(str, value if isinstance(value, list) else [value])]
    return timing.time_command(line)
