"""Command jobs."""

import math
import os
import sys
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from types import TracebackType
from typing import NamedTuple

from kaon import _flags
from kaon._flags import Environment, Text, Time
from kaon._native import Connection, Run

_MOST_TASKS = 10**12


class Result(NamedTuple):
    """How one task ended. The fields are those of `kaon run --json`."""

    job: int
    index: int  # type: ignore[assignment]
    input: str | None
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

    @property
    def stdout(self) -> str:
        return self.stdout_bytes.decode(errors="replace")

    @property
    def stderr(self) -> str:
        return self.stderr_bytes.decode(errors="replace")


class Job:
    """A job that runs, or has run. It keeps its results."""

    def __init__(self, run: Run) -> None:
        self.id = run.job
        self._run = run
        self._results: list[Result] = []
        self._lock = threading.Lock()

    def results(self, timeout: float | None = None) -> Iterator[Result]:
        """Yields each task's result as it ends, from the first, until the job ends.

        Raises TimeoutError if it has not ended `timeout` seconds after the first result was asked for.
        """
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        given = 0
        while self._take() or given < len(self._results):
            if given == len(self._results):
                if time.monotonic() >= deadline:
                    raise TimeoutError(f"job {self.id} has not ended")
                self._run.wait(deadline - time.monotonic())
            for result in self._results[given:]:
                given += 1
                yield result

    def wait(self, timeout: float | None = None) -> bool:
        """Waits for the job's end, and says whether every task succeeded."""
        return sum(result.state != "succeeded" for result in self.results(timeout)) == 0

    def cancel(self) -> None:
        """Ends the running tasks, and starts no more."""
        self._run.cancel()

    def _take(self) -> bool:
        """Returns whether more may come."""
        for notice in self._run.take_notices():
            print(f"kaon: {notice}", file=sys.stderr)
        with self._lock:
            batch = self._run.take()
            self._results += (Result(**fields) for fields in batch or ())
        return batch is not None


class Client:
    """Runs commands on a cluster. Its jobs end with it.

    Args:
        access: The access file. By default `KAON_ACCESS`, else the default one, else an embedded cluster.
        local: Use an embedded cluster, whatever is configured.
        local_cpus: The cpus of an embedded cluster. By default, all that this process may use.
    """

    def __init__(
        self, access: Text | None = None, *, local: bool = False, local_cpus: int | None = None
    ) -> None:
        self._connection = Connection(_flags.cluster(access, local, _flags.whole("local_cpus", local_cpus)))
        self._runs: list[Run] = []

    def submit(
        self,
        command: Sequence[Text] | str,
        *,
        count: int | None = None,
        array: str | range | None = None,
        inputs: Iterable[Text | int | float] | None = None,
        lines: Text | None = None,
        null: bool = False,
        shell: bool = False,
        cpus: float | str = 1,
        mem: int | str | None = None,
        env: Environment | None = None,
        clean_env: bool = False,
        cwd: Text | None = None,
        timeout: Time | None = None,
        retries: int = 0,
        max_failures: int | None = None,
        jobs: int | None = None,
        direct: bool = False,
    ) -> Job:
        """Starts a job. The keywords are the flags of `kaon run`, and `inputs` is as the lines of a file."""
        if isinstance(command, str | bytes) and not shell:
            raise TypeError("give the command as a list of words, or as one script with shell=True")
        if isinstance(inputs, str | bytes):
            raise TypeError("give inputs as a list; lines= takes the name of a file")
        words = [command] if isinstance(command, str | bytes) else command
        flags = _flags.shared(
            words, cpus, mem, env, cwd, timeout, retries, _flags.whole("jobs", jobs)
        )._replace(
            count=_flags.whole("count", count, least=0, most=_MOST_TASKS),
            array=_array(array) if isinstance(array, range) else array,
            inputs=None if inputs is None else [_input(each) for each in inputs],
            lines=_flags.path(lines),
            null=bool(null),
            shell=bool(shell),
            clean_env=bool(clean_env),
            max_failures=_flags.whole("max_failures", max_failures, most=_MOST_TASKS),
            direct=bool(direct),
        )
        run = self._connection.run(flags)
        self._runs = [*(other for other in self._runs if not other.join(0)), run]
        return Job(run)

    def close(self) -> None:
        """Cancels the jobs that have not ended."""
        for run in self._runs:
            run.cancel()
        self._join(time.monotonic() + 3)
        self._connection.close()

    def __enter__(self) -> "Client":
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        """Waits for the jobs, unless the block raised."""
        try:
            if error is None:
                self._join(math.inf)
        finally:
            self.close()

    def _join(self, deadline: float) -> None:
        for run in self._runs:
            while not run.join(deadline - time.monotonic()) and time.monotonic() < deadline:
                for notice in run.take_notices():
                    print(f"kaon: {notice}", file=sys.stderr)


def _array(indexes: range) -> str:
    if not indexes:
        raise ValueError("array is an empty range; use count=0 for a job with no task")
    return f"{indexes[0]}-{indexes[-1]}:{indexes.step}"


def _input(value: Text | int | float) -> str:
    return str(value) if isinstance(value, int | float) else os.fsdecode(value)
