"""A job that was submitted."""

import enum
import math
import os
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from subprocess import CompletedProcess
from typing import Any, NamedTuple

from kaon import _flags
from kaon._errors import JobError
from kaon._native import Connection, LogReader
from kaon._values import Text, Time, Word, word

# How long a wait goes before it says why the job isn't running.
NOTE_SECONDS = 1.0


class Result(NamedTuple):
    """How one task ended. The fields are those of `kaon run --json`."""

    job: int
    index: int  # type: ignore[assignment]
    input: str | list[str] | dict[str, Any] | None
    state: str
    reason: str | None
    message: str | None
    exit_code: int | None
    signal: str | None
    attempts: int
    agent: str | None
    stdout_bytes: bytes
    stderr_bytes: bytes
    stdout_truncated: bool
    stderr_truncated: bool
    queued_us: int
    run_us: int
    cpu_us: int
    max_rss_bytes: int
    stages_us: dict[str, int] | None
    step: str | None
    cold_start: str | None = None

    @property
    def stdout(self) -> str:
        return self.stdout_bytes.decode(errors="replace")

    @property
    def stderr(self) -> str:
        return self.stderr_bytes.decode(errors="replace")


class Status(NamedTuple):
    """Where a job stands. The fields are those of `kaon status --json`, with times in seconds since 1970."""

    job: int
    name: str | None
    state: str
    tasks: int
    counts: dict[str, int]
    command: str
    submitted: float
    ended: float | None
    note: str | None
    user: str
    priority: int
    steps: int
    graph: int | None
    after: list[dict[str, Any]]


class Reason(NamedTuple):
    """Something that a job waits for, and what would change that."""

    waits_for: str
    message: str
    cure: str


class Task(NamedTuple):
    """Where a task stands. The fields are those of `kaon tasks --json`."""

    job: int
    index: int  # type: ignore[assignment]
    state: str
    attempts: int
    agent: str | None
    run_us: int | None = None
    cpu_us: int | None = None
    rss_bytes: int | None = None


class Output(NamedTuple):
    """Bytes that a task or an instance wrote to "stdout" or "stderr"."""

    index: int  # type: ignore[assignment]
    stream: str
    data: bytes


class Job:
    """A job that the master keeps. Every method rides through a restart of the master."""

    def __init__(self, connection: Connection, id: int) -> None:
        self.id = id
        self._connection = connection
        self._told: str | None = None
        self._has_told_of_cold_start = False

    def __repr__(self) -> str:
        return f"<kaon.Job {self.id}>"

    def status(self) -> Status:
        return Status(**self._connection.status(str(self.id)))

    def steps(self) -> dict[str, "Job"]:
        """A graph's steps by name, each after those that it depends on."""
        return {step["name"]: Job(self._connection, step["job"]) for step in self._connection.steps(self.id)}

    def explain(self) -> list[Reason]:
        """What it waits for. With no reason, nothing of it waits."""
        return [Reason(*reason) for reason in self._connection.explain(self.id)]

    def wait(self, timeout: float | None = None) -> bool:
        """Waits for the job's end, and says whether every task succeeded."""
        deadline = deadline_of(timeout)
        while True:
            status = Status(**self._connection.wait(self.id, min(deadline - time.monotonic(), NOTE_SECONDS)))
            if status.ended is not None:
                return status.state == "succeeded"
            self._keep_waiting(status, deadline)

    def results(self, timeout: float | None = None, *, all: bool = False) -> Iterator[Result]:
        """Yields each task's result, from the first, until the job ends.

        If the job gave up on over a million tasks, those are left out unless `all` is true.
        Raises TimeoutError if it has not ended `timeout` seconds after the first result was asked for.
        """
        deadline, reader = deadline_of(timeout), self._connection.results(self.id, bool(all))
        while (batch := reader.take(min(deadline - time.monotonic(), NOTE_SECONDS))) is not None:
            for fields in batch:
                if fields["cold_start"] and not self._has_told_of_cold_start:
                    self._has_told_of_cold_start = True
                    print(f"kaon: tasks start cold, because {fields['cold_start']}", file=sys.stderr)
                yield Result(**fields)
            if not batch and (status := self.status()).ended is None:
                self._keep_waiting(status, deadline)
        if count := reader.omitted():
            words = f"{count} tasks that job {self.id} gave up on are left out; all=True yields them"
            print(f"kaon: {words}", file=sys.stderr)

    def logs(self, index: int | None = None, *, follow: bool = False) -> Iterator[Output]:
        """Yields output as `kaon logs` prints it. Raises JobError at the end if any was missing."""
        yield from outputs(self._connection.logs(self.id, index, follow), "task")

    def fetch(self, directory: Text = ".") -> list[Path]:
        """Gets the files of `returns` from every task that has succeeded so far, and returns their paths.

        Raises JobError at the end if any are missing, as they are when a task has failed or has not ended.
        """
        paths, failures, others = self._connection.fetch(self.id, os.fsdecode(directory))
        if failures or others:
            why = failures[0] if failures else "they have not succeeded"
            raise JobError(f"the files of {len(failures) + others} tasks are missing: {why}")
        return [Path(path) for path in paths]

    def tasks(self, indexes: Iterable[int] | None = None) -> list[Task]:
        """Where these tasks stand, or else all that run."""
        return [
            Task(**task)
            for task in self._connection.tasks(self.id, None if indexes is None else list(indexes))
        ]

    def exec(
        self, index: int, command: Sequence[Word] | str, *, input: bytes = b""
    ) -> CompletedProcess[bytes]:
        """Runs a command inside a running task, and waits for it. A string is a shell script."""
        words = exec_words(command)
        return CompletedProcess(words, *self._connection.exec(self.id, index, words, input))

    def cancel(self) -> None:
        """Ends the running tasks, and starts no more."""
        self._connection.cancel(self.id)

    def cancel_tasks(self, indexes: Iterable[int]) -> list[Task]:
        """Ends these tasks, or keeps them from starting, and says where they stand. The rest go on."""
        return [Task(**task) for task in self._connection.cancel_tasks(self.id, list(indexes))]

    def retry(
        self,
        *,
        mem: int | str | None = None,
        timeout: Time | None = None,
        max_failures: int | None = None,
        on: Iterable[str] | str = (),
        send: bool = False,
        as_sent: bool = False,
    ) -> None:
        """Runs again every task that did not succeed. The job must have ended.

        Raises ValueError if a file that was sent has changed, unless `send` sends the files anew,
        or `as_sent` runs them as they were.
        """
        max_failures = _flags.whole("max_failures", max_failures, most=_flags.MAX_TASKS)
        self._connection.retry(
            self.id,
            _flags.size(mem),
            _flags.duration(timeout),
            max_failures,
            _flags.conditions(on),
            bool(send),
            bool(as_sent),
        )

    def forget(self) -> None:
        """Deletes the job, which must have ended, with its results and its output."""
        self._connection.forget(self.id)

    def _keep_waiting(self, status: Status, deadline: float) -> None:
        if status.note and self._connection.is_embedded and status.note.startswith("each task asks"):
            self.cancel()
            raise JobError(f"{status.note}; ask for less, or give the Client more local_cpus")
        if status.note and status.note != self._told:
            print(f"kaon: job {self.id} waits: {status.note}", file=sys.stderr)
        self._told = status.note
        if time.monotonic() >= deadline:
            raise TimeoutError(f"job {self.id} has not ended")


class _PieceKind(enum.Enum):
    """What a `LogReader` gives."""

    STDOUT = "stdout"
    STDERR = "stderr"
    MISSING = "lacks"


def outputs(reader: LogReader, noun: str) -> Iterator[Output]:
    """`noun` is what an index stands for."""
    lacks = None
    while piece := reader.next():
        if _PieceKind(piece[1]) is _PieceKind.MISSING:
            lacks = lacks or f"output is missing, first of {noun} {piece[0]}: {piece[2].decode()}"
        else:
            yield Output(*piece)
    if lacks:
        raise JobError(lacks)


def deadline_of(timeout: float | None) -> float:
    return math.inf if timeout is None else time.monotonic() + timeout


def exec_words(command: Sequence[Word] | str) -> list[str]:
    return (
        ["sh", "-c", command] if isinstance(command, str) else [word("the command", each) for each in command]
    )
