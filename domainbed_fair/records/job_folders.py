"""A job's folder: which of its files are the job's, who is working in it, and how that ended."""

import contextlib
import os
import re
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import orjson

from domainbed_fair.lib import locks, outputs
from domainbed_fair.lib.errors import UserError
from domainbed_fair.lib.files import remove_scratch_files, write_atomically
from domainbed_fair.lib.locks import Busy

RESULTS, DONE, FAILED, LOG, DESCRIPTION = "results.jsonl", "done", "failed", "out.txt", "job.json"
LAST_MODEL, SAMPLE_ROWS, SAMPLE_PICTURES = "model.safetensors", "samples.csv", "samples.png"
LOCK, RUNNING = ".lock", ".running.lock"
DESCRIBED = {"id", "dataset", "algorithm", "held_out", "hparams_seed", "trial_seed"}

_STEP_MODEL = r"model_step(\d+)\.safetensors"
_TEXT = outputs.Kind("text", lambda _: True)
# By the pattern of their names. They are a job's only beside its description.
_KINDS = {
    re.escape(RESULTS): outputs.starting_with("records", rb'\0|\{"[^\n]*("fingerprint":"|\Z)'),  # or torn
    DONE: outputs.starting_with("mark of a finished job", rb"done\s*\Z"),
    FAILED: _TEXT,
    re.escape(LOG): _TEXT,
    re.escape(LAST_MODEL): outputs.MODEL,
    _STEP_MODEL: outputs.MODEL,
    r"checkpoint-\d{9}-[0-9a-f]{32}\.pt": _TEXT,
    re.escape(SAMPLE_ROWS): outputs.SAMPLE_ROWS,
    re.escape(SAMPLE_PICTURES): outputs.SAMPLE_PICTURES,
    re.escape(DESCRIPTION): _TEXT,
}


@dataclass(frozen=True)
class JobFolder:
    path: Path

    @property
    def is_done(self) -> bool:
        return finished_at(str(self.path)) is not None

    @property
    def failure(self) -> str | None:
        with contextlib.suppress(OSError):
            return (self.path / FAILED).read_text("utf-8", "replace")
        return None

    @property
    def description(self) -> dict[str, Any]:
        """Empty unless a job of ours began here."""
        with contextlib.suppress(OSError, ValueError, AttributeError):
            found = orjson.loads((self.path / DESCRIPTION).read_bytes())
            if found.keys() >= DESCRIBED:
                return found
        return {}

    @property
    def is_running(self) -> bool:
        return locks.is_held(self.path / RUNNING)

    def check(self, saves_models: bool = True, inputs: Iterable[Path] = ()) -> None:
        """Raise if a job here would write over a file that is not a job's. Samples give way instead."""
        outputs.check_folder(self.path)
        files = self._named_as_ours()  # first, since a job may be beginning here at this moment
        is_ours = bool(self.description)
        for file in files:
            kind = _kind_of(file)
            if kind in (outputs.SAMPLE_ROWS, outputs.SAMPLE_PICTURES):
                continue
            if kind is outputs.MODEL and not saves_models:
                continue
            # An empty `done` or `failed` says something, but an empty log may be the shell's redirection.
            is_blank = outputs.is_empty(file) and file.name not in (DONE, FAILED)
            is_free = outputs.may_replace(file, kind) if is_ours else is_blank
            if not is_free or outputs.is_among(file, inputs):
                raise self._in_the_way(file)
        if not is_ours and (self.path / LOCK).exists() and not outputs.is_empty(self.path / LOCK):
            raise self._in_the_way(self.path / LOCK)

    @contextlib.contextmanager
    def claim(self, wait: bool = False) -> Iterator[None]:
        """Onlookers try only the second lock, so they never make the first one look taken."""
        self.path.mkdir(parents=True, exist_ok=True)
        with contextlib.ExitStack() as stack:
            try:
                stack.enter_context(locks.holding(self.path / LOCK, wait))
            except Busy as error:
                raise Busy(f"another process is running a job in {self.path}") from error
            stack.enter_context(locks.holding(self.path / RUNNING))
            yield

    def begin(self, description: dict[str, Any], inputs: Iterable[Path] = ()) -> None:
        """Whatever another job left here moves to a subfolder, so that nothing is lost or mixed."""
        remove_scratch_files(self.path)
        files = [file for file in self.own_files() if not outputs.is_among(file, inputs)]
        has_work = any(file.name not in (DESCRIPTION, LOG, FAILED) for file in files)
        if has_work and self.description["id"] != description["id"]:
            earlier = self.path / f"earlier-{time.time_ns()}"
            earlier.mkdir()
            for file in files:
                file.replace(earlier / file.name)
        self.forget_failure()
        write_atomically(self.path / DESCRIPTION, orjson.dumps(description))

    def finish(self) -> None:
        write_atomically(self.path / DONE, "done")

    def fail(self, reason: str) -> None:
        if self.description:
            with contextlib.suppress(OSError):  # the reason may be a full disk
                write_atomically(self.path / FAILED, reason)

    def forget_failure(self) -> None:
        if self.description:
            outputs.remove(self.path / FAILED, _TEXT)

    def own_files(self) -> list[Path]:
        """The description comes last, so that the others are still known after a kill among them."""
        files = self._named_as_ours() if self.description else []
        own = [file for file in files if outputs.may_replace(file, _kind_of(file))]
        return sorted(own, key=lambda file: file.name == DESCRIPTION)

    def samples(self) -> list[Path]:
        """Files of source rows or images, with what a transformation model makes of them."""
        files = self.path / SAMPLE_ROWS, self.path / SAMPLE_PICTURES
        return [file for file in files if _kind_of(file).wrote(file)]

    def model_at(self, step: int) -> Path:
        return self.path / f"model_step{step}.safetensors"

    def keep_only(self, steps: Iterable[int]) -> None:
        for file in set(self.path.iterdir()) - set(map(self.model_at, steps)):
            if re.fullmatch(_STEP_MODEL, file.name):
                outputs.remove(file, outputs.MODEL)

    def delete_if_incomplete(self) -> bool:
        """Files that a job does not make stay where they are."""
        try:
            with self.claim():
                if self.is_done:
                    return False
                remove_scratch_files(self.path)
                for file in self.own_files():
                    file.unlink()
                locks.discard(self.path / RUNNING)
                locks.discard(self.path / LOCK)
        except Busy:
            return False
        with contextlib.suppress(OSError):
            self.path.rmdir()
        return True

    def _named_as_ours(self) -> list[Path]:
        files = self.path.iterdir() if self.path.is_dir() else []
        return [file for file in files if any(re.fullmatch(pattern, file.name) for pattern in _KINDS)]

    def _in_the_way(self, file: Path) -> UserError:
        return UserError(
            f"a job here would overwrite {file}, which is not a job's own; choose another --output_dir"
        )


def finished_at(folder: str) -> float | None:
    """When the job ended well, if it did. A sweep has many jobs, and pathlib would triple the time."""
    with contextlib.suppress(OSError), open(f"{folder}/{DONE}", "rb", buffering=0) as mark:  # noqa: PTH123
        if mark.read(16).strip() == b"done" and os.access(f"{folder}/{RESULTS}", os.F_OK):
            return os.fstat(mark.fileno()).st_mtime
    return None


def _kind_of(file: Path) -> outputs.Kind:
    return next(kind for pattern, kind in _KINDS.items() if re.fullmatch(pattern, file.name))
