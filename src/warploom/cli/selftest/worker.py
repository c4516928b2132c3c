"""Runs jobs in another process. A kernel that traps spoils its process for good, and one that hangs never gives it
back, so after any failure the next job gets a new one."""

from __future__ import annotations

import multiprocessing
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any, Self

from warploom.errors import Error


class JobFailed(Error):
    """A job raised, ended its process or ran out of time."""


def _serve(connection: Connection) -> None:
    while True:
        job = connection.recv()
        try:
            connection.send((job(), None))
        except Exception as error:
            connection.send((None, f"{type(error).__name__}: {error}"))


class Worker:
    def __init__(self) -> None:
        self.process: Any = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        self._stop()

    def run(self, job: Callable[[], Any], seconds: float) -> Any:
        if self.process is None:
            self.connection, theirs = multiprocessing.Pipe()
            self.process = multiprocessing.get_context("spawn").Process(target=_serve, args=[theirs], daemon=True)
            self.process.start()
            theirs.close()
        try:
            self.connection.send(job)
            answered = self.connection.poll(seconds)
            result, failure = self.connection.recv() if answered else (None, f"it did not end in {seconds:g} s")
        except (EOFError, ConnectionError):
            self.process.join()
            result, failure = None, f"its process ended, with status {self.process.exitcode}"
        if failure is not None:
            self._stop()
            raise JobFailed(failure)
        return result

    def _stop(self) -> None:
        if self.process is not None:
            self.process.kill()
            self.process.join()
            self.process = None
