import ast
import json
import shutil
import subprocess
import sys
import textwrap
import types
from pathlib import Path

import pytest
import record_versions
import test_foreign
from helpers import trained

from domainbed_fair import algorithms, losses
from domainbed_fair.data import splits
from domainbed_fair.generators import base, transformation
from domainbed_fair.lib import released, syntax, versions
from domainbed_fair.lib.hashing import digest
from domainbed_fair.training import jobs

RECORDED = json.loads(record_versions.GOLDEN.read_text())

MINE = '''
"""A plug-in."""
import torch.nn.functional as F
from torch import tanh as squash

import helper
from domainbed_fair.algorithms import ERM
from stars import *

WEIGHT = 1.0
UNUSED = 2.0
batch = "a name that the class uses for something else"
SETTINGS = {"power": 1}
SETTINGS["power"] = 2
SETTINGS.update(shift=3)
TERMS = []

def term(function):
    TERMS.append(function)

@term
def first(x):
    return 4 * x

def tune():
    SETTINGS["scale"] = 5

tune()
print(WEIGHT, "loaded")

class Mine(ERM):
    """What it does."""

    def objective(self, batch):
        from late import offset
        # Why it does so.
        loss = squash(F.cross_entropy(self.predict(batch.x), batch.y)) * WEIGHT * SETTINGS["power"]
        return {"loss": helper.bend(loss) + TERMS[0](loss) + offset + STARRED}

Mine.FAIRNESS = "dp"

class Other(ERM):
    MIN_SOURCES = 2

if __name__ == "__main__":
    WEIGHT = 6
'''
FILES = {
    "mine.py": MINE,
    "helper.py": "SLOPE = 7\ndef bend(x):\n    return SLOPE * x\ndef spare():\n    return 8\n",
    "stars.py": "STARRED = 10\n",
    "late.py": "offset = 11\n",
}


def test_no_numbers_change_without_a_new_version():
    measured = record_versions.measure()
    assert record_versions.complaints(RECORDED, measured) == []
    stated = [{name: entry["version"] for name, entry in found.items()} for found in (RECORDED, measured)]
    assert stated[0] == stated[1], "run `make versions`"


def test_algorithms_py_is_as_released():
    assert record_versions.trees() == released.TREES, "run `make versions`"
    assert all(versions.version_of(vars(algorithms)[name]).isdecimal() for name in algorithms.BUILT_IN)


def test_changed_numbers_are_caught_and_a_new_version_admits_them(monkeypatch):
    distance, split = losses.coral_penalty, splits.split_environment
    monkeypatch.setattr(losses, "coral_penalty", lambda *pair: 1.1 * distance(*pair))
    (complaint,) = record_versions.complaints(RECORDED, record_versions.measure(["CORAL"]))
    assert complaint.startswith("CORAL: its numbers have changed")
    monkeypatch.setattr(algorithms.CORAL, "VERSION", 100, raising=False)
    assert record_versions.complaints(RECORDED, record_versions.measure(["CORAL"])) == []

    monkeypatch.setattr(
        splits, "split_environment", lambda samples, env, _, *more: split(samples, env, 1, *more)
    )
    measured = record_versions.measure([])
    assert "raise PROTOCOL" in record_versions.complaints(RECORDED, measured)[0]
    measured["protocol"]["version"] += 1
    assert record_versions.complaints(RECORDED, measured) == []


def test_a_version_reaches_subclasses_and_the_users_of_a_first_stage(monkeypatch):
    def stated():
        return {name: versions.stated_version(vars(algorithms)[name]) for name in algorithms.BUILT_IN}

    before = stated()
    for cls in algorithms.IRM, transformation.Transformation:
        monkeypatch.setattr(cls, "VERSION", 100, raising=False)
    raised = {name for name, version in stated().items() if version > before[name]}
    assert {"IRM", "EIIL", "FEDORA", "FEDORA_NoFair"} <= raised and not {"ERM", "FEDORA_NoT", "MBDG"} & raised


def test_the_protocol_is_in_the_id_the_header_and_the_cache(table, tmp_path, monkeypatch):
    monkeypatch.setenv("DOMAINBED_FAIR_CACHE", str(tmp_path))
    first = trained(table, "EIIL", 1, pretrain_steps=1)
    assert first.records[0]["protocol"] == versions.PROTOCOL
    for module in jobs, base:
        monkeypatch.setattr(module, "PROTOCOL", versions.PROTOCOL + 1)
    assert trained(table, "EIIL", 1, pretrain_steps=1).job.id != first.job.id
    assert len(list((tmp_path / "first_stages").iterdir())) == 2


def version_in(folder, old="", new=""):
    folder.mkdir(exist_ok=True)
    for name, text in FILES.items():
        (folder / name).write_text(text.replace(old, new))
    sys.modules.pop("late", None)
    return versions.version_of(algorithms.get_algorithm_class(f"{folder}/mine.py:Mine"))


@pytest.mark.parametrize(
    ("old", "new", "reruns"),
    [
        ("What it does.", "Reworded.", False),
        ('    """What it does."""\n', "", False),
        ("# Why it does so.", "\n", False),
        ('{"power": 1}', "{\n'power':1,\n}", False),
        ("UNUSED = 2.0", "UNUSED = 3.0", False),
        ("for something else", "otherwise", False),
        ('"loaded"', '"ready"', False),
        ("MIN_SOURCES = 2", "MIN_SOURCES = 3", False),
        ("WEIGHT = 6", "WEIGHT = 60", False),
        ("return 8", "return 80", False),
        ("+ offset", "- offset", True),
        ("WEIGHT = 1.0", "WEIGHT = 1.5", True),
        ('["power"] = 2', '["power"] = 20', True),
        ("shift=3", "shift=30", True),
        ("4 * x", "40 * x", True),
        ('["scale"] = 5', '["scale"] = 50', True),
        ('FAIRNESS = "dp"', 'FAIRNESS = "eo_diff"', True),
        ("tanh as", "sigmoid as", True),
        ("SLOPE = 7", "SLOPE = 70", True),
        ("STARRED = 10", "STARRED = 100", True),
        ("offset = 11", "offset = 110", True),
    ],
)
def test_a_plug_in_is_known_by_what_it_computes(old, new, reruns, tmp_path):
    assert any(old in text for text in FILES.values())
    assert (version_in(tmp_path / "here") != version_in(tmp_path / "there", old, new)) == reruns


def test_an_edited_helper_is_loaded_again(tmp_path):
    assert version_in(tmp_path) != version_in(tmp_path, "SLOPE = 7", "SLOPE = 700")
    assert sys.modules["helper"].SLOPE == 700


def test_a_class_without_a_file_is_known_by_its_methods_and_values():
    def made(weight, sources=1):
        class _Local(algorithms.ERM):
            MIN_SOURCES = sources

            def objective(self, batch):
                return {"loss": weight * super().objective(batch)["loss"]}

        return versions.version_of(_Local)

    assert made(1) == made(1) and len({made(1), made(2), made(1, 2)}) == 3


def test_a_notebooks_class_follows_the_constants_of_its_cells(monkeypatch):
    notebook = types.ModuleType("__main__")
    monkeypatch.setitem(sys.modules, "__main__", notebook)
    cell = "from domainbed_fair.algorithms import ERM\ndef weight(): return WEIGHT\nclass _Cell(ERM):\n"
    exec(cell + "    def objective(self, batch): return weight()", vars(notebook))
    found = []
    for notebook.WEIGHT in 1, 2, 1:
        found.append(versions.current_version_of(notebook._Cell))
    assert found[0] == found[2] != found[1]


def test_an_estimator_is_known_by_its_definition(table, tmp_path):
    found = []
    for comment, strength in ("a", 1), ("bb", 1), ("bb", 20):
        (tmp_path / "linear.py").write_text(
            f"from sklearn.linear_model import LogisticRegression  # {comment}\n"
            f"alpha = {strength}\nmodel = LogisticRegression(alpha=alpha)\n"
        )
        found.append(versions.version_of(algorithms.get_algorithm_class(f"{tmp_path}/linear.py:model")))
    assert found[0] == found[1] != found[2]


def test_a_class_in_a_checkout_is_known_by_its_tree(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    found = []
    for number, (old, new) in enumerate(
        [("", ""), ("x.flip(3)", "x.flip(2)"), ("risks.var()", "risks.std()")]
    ):
        (tmp_path / "fork").mkdir(exist_ok=True)
        for name, text in test_foreign.PACKAGE.items():
            text = text.replace("standin", "fork").replace(old, new) + "#" * number
            (tmp_path / "fork" / f"{name}.py").write_text(text)
        found.append(versions.version_of(algorithms.get_algorithm_class("fork.algorithms:Spread")))
        for name in [name for name in sys.modules if name.partition(".")[0] == "fork"]:
            del sys.modules[name]
    assert found[0] == found[1] != found[2]


def test_a_tree_has_the_same_digest_in_every_python():
    text = """
        class A(B, c=None):
            def f(self, x: int = 1, *, y, **z):
                return f"é{x!r:>{y}}" "a" f"{z=}", u"b", [v async for v in x], {**z}, x[1:], ...
    """
    assert digest(syntax.shape(ast.parse(textwrap.dedent(text))))[:12] == "3a5602cfc9f1"


def test_an_edit_in_algorithms_py_gets_a_version_of_its_own(tmp_path):
    copy = shutil.copytree(Path(algorithms.__file__).parent, tmp_path / "domainbed_fair")
    text = (copy / "algorithms.py").read_text("utf-8")
    text = text.replace("Invariant risk minimisation", "Reworded").replace(
        '["mmd_gamma"]', '["mmd_gamma"] * 2'
    )
    (copy / "algorithms.py").write_text(text + "\n\nclass New(ERM):\n    pass\n", "utf-8")
    program = (
        "from domainbed_fair import algorithms as a; from domainbed_fair.lib.versions import version_of\n"
        "print(*(name for name in a.ALGORITHMS if len(version_of(vars(a)[name])) == 12))"
    )
    printed = subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, text=True)
    assert printed.split() == ["CORAL", "MMD", "New"]
