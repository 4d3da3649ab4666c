"""A pool of warm worker processes. A job that fails, or kills its worker, takes no other with it."""

import collections
import contextlib
import gc
import multiprocessing
import os
import signal
import sys
import threading
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from typing import Any

import torch

from domainbed_fair.lib import devices
from domainbed_fair.lib.progress import progress
from domainbed_fair.records.job_folders import Busy
from domainbed_fair.sweeps.running import reason_of, run_job
from domainbed_fair.training.jobs import Job

NO_GPU = "-1"


@dataclass(frozen=True)
class Seat:
    """What one worker may use."""

    threads: int = 1
    gpu: str = NO_GPU  # all that it sees of the machine's cards


class _Worker:
    def __init__(self, seat: Seat, context: Any) -> None:
        self.seat = seat
        self.connection, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(theirs, seat), daemon=True)
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # libraries' idle threads
            self.process.start()
        theirs.close()

    def give(self, job: Job, wait_for_others: bool) -> None:
        self.job = job
        with contextlib.suppress(OSError):  # a dead worker shows when its answer is read
            self.connection.send((job, wait_for_others))

    def answer(self) -> str | type[Busy] | None:
        """None for success, `Busy`, or the reason for the failure."""
        try:
            return self.connection.recv()
        except EOFError, OSError:
            self.process.join()
            code = self.process.exitcode
            cause = signal.Signals(-code).name if code < 0 else f"exit code {code}"
            hint = ", often for lack of memory" if cause == "SIGKILL" else ""
            reason = f"its worker died ({cause}{hint})"
            self.job.folder.fail(reason)
            return reason

    def stop(self) -> None:
        self.process.kill()
        self.process.join()


def run_on_workers(jobs: Sequence[Job], seats: Sequence[Seat]) -> dict[str, str]:
    """Run every job, and return the reasons of those that failed, by id."""
    context = _context(jobs, seats)
    queue = collections.deque((job, False) for job in jobs)
    failures: dict[str, str] = {}
    workers: list[_Worker] = []
    try:
        for seat in seats:
            workers.append(_Worker(seat, context))
            workers[-1].give(*queue.popleft())
        with progress(None, "Jobs", total=len(jobs), smoothing=0) as bar:
            while workers:
                ready = wait([worker.connection for worker in workers])
                for worker in [worker for worker in workers if worker.connection in ready]:
                    answer = worker.answer()
                    if answer is Busy:  # another launch has it; see that it ends once the rest is handed out
                        queue.append((worker.job, True))
                    else:
                        if isinstance(answer, str):
                            failures[worker.job.id] = answer
                            bar.set_postfix(failed=len(failures), refresh=False)
                        bar.update()
                    # A failure can spoil its process: after a CUDA error, every later call fails too.
                    if not queue or isinstance(answer, str) or not worker.process.is_alive():
                        worker.stop()
                        workers.remove(worker)
                    if queue:
                        if worker not in workers:
                            workers.append(worker := _Worker(worker.seat, context))
                        worker.give(*queue.popleft())
    finally:
        gc.unfreeze()
        for worker in workers:
            worker.stop()
    return failures


def _context(jobs: Sequence[Job], seats: Sequence[Seat]) -> Any:
    """Forked workers share what is imported and loaded, but CUDA and thread pools do not survive a fork."""
    # Planning may have tried a user's class, and a backward pass starts a thread for each GPU in sight.
    tried_beside_a_gpu = any(":" in job.args.algorithm for job in jobs) and torch.cuda.device_count() > 0
    started = torch.cuda.is_initialized() or tried_beside_a_gpu
    if sys.platform != "linux" or started or any(seat != Seat() for seat in seats):
        return multiprocessing.get_context("spawn")
    torch.optim.Adam([torch.zeros(1)])  # the first optimiser imports a second's worth of modules
    gc.freeze()  # or each worker's collector would walk, and so copy, all of them
    return multiprocessing.get_context("fork")


def _serve(connection: Connection, seat: Seat) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends its workers
    threading.Thread(target=_leave_with, args=(multiprocessing.parent_process(),), daemon=True).start()
    os.environ["CUDA_VISIBLE_DEVICES"] = seat.gpu
    torch.set_num_threads(seat.threads)
    devices.keep_freed_memory()
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            job, wait_for_others = connection.recv()
            answer: str | type[Busy] | None = None
            try:
                run_job(job, wait_for_others, quiet=True)
            except Busy:
                answer = Busy
            except Exception as error:
                answer = reason_of(error)
            connection.send(answer)


def _leave_with(parent: multiprocessing.process.BaseProcess) -> None:
    """A parent that is killed outright cannot end its workers."""
    parent.join()
    os._exit(1)
