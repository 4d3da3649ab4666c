"""The benchmark's commands, and the cache that its jobs start from. Nothing here is timed."""

import importlib
import os

import pytest
from helpers import succeed

from domainbed_fair.diagnostics import timing
from domainbed_fair.lib import cache


@pytest.fixture(autouse=True)
def own_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("DOMAINBED_FAIR_CACHE", str(tmp_path))


@pytest.mark.parametrize(("part", "rows"), [("commands", "calibrate"), ("wide", "rows with codes")])
def test_its_commands_run(part, rows, monkeypatch):
    def in_this_process(line):
        if line[1] == "-c":
            exec(line[2], {})
        elif "--help" not in line:
            succeed(*line[3:])
        return 1.0, 1

    monkeypatch.setattr(timing, "time_command", in_this_process)
    assert rows in succeed("benchmark", "--only", part, "--scale", 0.01)


def test_its_long_sweeps_are_valid(monkeypatch, tmp_path):
    parser, launches = importlib.import_module("domainbed_fair.scripts.sweep").make_parser(), []
    monkeypatch.setattr(
        timing, "time_command", lambda line: launches.append(parser.parse_args(line[4:])) or (1.0, 1)
    )
    (tmp_path / "MNIST").mkdir()
    monkeypatch.setattr("torch.cuda.device_count", lambda: 1)
    parts = "--only", "experiments", "domainbed"
    succeed("benchmark", *parts, "--data_dir", tmp_path, "--scale", 0.01, "--device", "cuda")
    assert sum("resnet50" in str(args.hparams) for args in launches) == 2
    assert [args.datasets for args in launches if args.algorithms == ["FEDORA"]] == [["Adult"], ["ccMNIST"]]


def test_a_cache_entry_is_read_only_if_it_was_touched(monkeypatch):
    built, read, file_digest = [], [], cache.file_digest
    monkeypatch.setattr(cache, "file_digest", lambda path: read.append(path) or file_digest(path))

    def counts():
        cache.cached("things", "one", lambda folder: built.append((folder / "file").write_text("whole")))
        return len(built), len(read)

    assert counts() == counts() == (1, 1)
    os.utime(read[0], (0, 0))
    assert counts() == counts() == (1, 2)
    read[0].write_text("holed")
    assert counts()[0] == 2 and read[0].read_text() == "whole"


def test_a_curve_of_fairlearn_takes_ten_fits(monkeypatch):
    monkeypatch.setattr(timing, "apart", lambda function, args: [([1.0], 1)])
    lines = succeed("benchmark", "--only", "frontier").splitlines()
    assert [line.split()[-2] for line in lines if line.startswith("Adult")] == ["1.00", "1.00", "10.00"]
