"""A job's folder: who is working in it, and how that ended."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import orjson

from domainbed_fair.lib.files import remove_scratch_files, write_atomically

RESULTS, DONE, FAILED, LOG, DESCRIPTION, LOCK = (
    "results.jsonl",
    "done",
    "failed",
    "out.txt",
    "job.json",
    ".lock",
)
OWN_FILES = (RESULTS, DONE, FAILED, LOG, "samples.*", "model*.safetensors", "*checkpoint*.pt", DESCRIPTION)


class Busy(Exception):
    """Another process is running the job."""


@dataclass(frozen=True)
class JobFolder:
    path: Path

    @property
    def is_done(self) -> bool:
        return (self.path / DONE).exists()

    @property
    def failure(self) -> str | None:
        with contextlib.suppress(FileNotFoundError):
            return (self.path / FAILED).read_text("utf-8")
        return None

    @property
    def description(self) -> dict[str, Any]:
        """Empty unless this package made the folder."""
        with contextlib.suppress(OSError, ValueError):
            return orjson.loads((self.path / DESCRIPTION).read_bytes())
        return {}

    @property
    def is_running(self) -> bool:
        try:
            with self.claim() if (self.path / LOCK).exists() else contextlib.nullcontext():
                return False
        except Busy:
            return True
        except OSError:  # a folder that we may only read
            return False

    @contextlib.contextmanager
    def claim(self, wait: bool = False) -> Iterator[None]:
        """The operating system lets go of the claim when its holder dies, however that happens."""
        import filelock  # slow to import, and finished jobs never need it

        self.path.mkdir(parents=True, exist_ok=True)
        try:
            held = filelock.FileLock(self.path / LOCK).acquire(blocking=wait)
        except filelock.Timeout as error:
            raise Busy(f"another process is running a job in {self.path}") from error
        with held:
            yield

    def begin(self, description: dict[str, Any]) -> None:
        """Whatever another job left here moves to a subfolder, so that nothing is lost or mixed."""
        remove_scratch_files(self.path)
        if self.description.get("id") != description["id"] and (self.path / RESULTS).exists():
            earlier = self.path / f"earlier-{(self.path / RESULTS).stat().st_mtime_ns}"
            earlier.mkdir()
            for file in self.own_files():
                file.replace(earlier / file.name)
        self.forget_failure()
        write_atomically(self.path / DESCRIPTION, orjson.dumps(description))

    def finish(self) -> None:
        write_atomically(self.path / DONE, "done")

    def fail(self, reason: str) -> None:
        with contextlib.suppress(OSError):  # the reason may be a full disk
            write_atomically(self.path / FAILED, reason)

    def forget_failure(self) -> None:
        (self.path / FAILED).unlink(missing_ok=True)

    def own_files(self) -> list[Path]:
        return [file for pattern in OWN_FILES for file in self.path.glob(pattern)]

    def delete_if_incomplete(self) -> bool:
        """Files that a job does not make stay where they are."""
        with contextlib.suppress(Busy), self.claim():
            if not self.is_done:
                remove_scratch_files(self.path)
                for file in [*self.own_files(), self.path / LOCK]:
                    file.unlink(missing_ok=True)
                with contextlib.suppress(OSError):
                    self.path.rmdir()
                return True
        return False
