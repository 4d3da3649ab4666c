"""Every example in the README and the docs, run in order, with a few steps in place of thousands."""

import re
import shlex
import subprocess
from pathlib import Path

import numpy as np
import pytest
import write_reference
from helpers import succeed

from domainbed_fair import algorithms, command_launchers, datasets, hparams_registry
from domainbed_fair.readers import downloads, synthetic

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLE = re.compile(r"(?:<!-- file: (\S+) -->\n)?```(sh|python)\n(.*?)```", re.DOTALL)


@pytest.fixture
def workplace(tmp_path, monkeypatch):
    frame = synthetic.biased_frame(600).rename(columns={"group": "sex", "kind0": "postcode"})
    frame["approved"] = np.where(frame.pop("label"), "yes", "no")
    frame["region"] = frame.pop("site").map({"s0": "north", "s1": "south", "s2": "east", "s3": "east"})
    frame["age"] = (50 + 10 * frame.pop("x3")).round()
    frame.to_csv(tmp_path / "loans.csv", index=False)
    frame.drop(columns=["approved", "sex", "region"]).to_csv(tmp_path / "applicants.csv", index=False)
    new_region = frame.sample(3000, replace=True, random_state=0).drop(columns=["approved", "region"])
    new_region.to_csv(tmp_path / "new_region.csv", index=False)
    frame.assign(risk=1 / (1 + np.exp(-frame["x0"]))).to_csv(tmp_path / "scored.csv", index=False)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)

    def short_draw(*arguments, draw=hparams_registry.draw):
        return {name: 3 if name == "pretrain_steps" else value for name, value in draw(*arguments).items()}

    monkeypatch.setattr(hparams_registry, "draw", short_draw)
    monkeypatch.setattr(datasets.MultipleDomainDataset, "N_STEPS", 5)
    # The cluster and the network have tests of their own.
    monkeypatch.setattr(command_launchers, "slurm", command_launchers.local)
    monkeypatch.setattr(downloads, "fetch", lambda *_, **__: None)


def run_line(line):
    program, *arguments = shlex.split(line, comments=True)
    if program == "make":
        recipe = subprocess.check_output(["make", "--dry-run", *arguments], cwd=ROOT, text=True)
        own = re.findall(
            r"^\.venv/bin/((?:python -m domainbed_fair|collect_results).*)", recipe, re.MULTILINE
        )
        return recipe and all(map(run_line, own))
    if program == "python":
        return succeed(arguments[1].removeprefix("domainbed_fair.scripts."), *arguments[2:])
    if arguments[0] == "benchmark":
        arguments += [
            "--scale",
            "0.002",
            "--algorithms",
            "MBDG",
            "--only",
            "sweep",
            "tables",
            "images",
            "loading",
        ]
    return succeed(*([] if program == "domainbed-fair" else [program]), *arguments)


@pytest.mark.filterwarnings("ignore:.*use of fork")
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run(page, workplace, monkeypatch):
    monkeypatch.setenv("DOMAINBED_FAIR_CACHE", str(Path("cache").resolve()))
    text = page.read_text()
    for file_name, language, code in EXAMPLE.findall(text):
        if file_name:
            Path(file_name).write_text(code)
        elif language == "python":
            exec(code, {})
        else:
            assert all(run_line(line) for line in code.replace("\\\n", " ").splitlines())


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists(), name
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", line).lower().replace(" ", "-") for line in headings]


def test_every_algorithm_and_dataset_is_documented():
    text = "".join(page.read_text() for page in PAGES)
    assert [name for name in [*algorithms.BUILT_IN, *downloads.FILES] if f"`{name}`" not in text] == []


def test_the_reference_follows_the_docstrings():
    assert write_reference.PAGE.read_text() == write_reference.reference(), "run `make reference`"
