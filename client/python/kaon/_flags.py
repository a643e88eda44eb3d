"""Keywords, in the form that the native half reads."""

import operator
import os
from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import NamedTuple

Text = str | bytes | os.PathLike[str] | os.PathLike[bytes]
Environment = Mapping[str, Text | None]
Time = float | str | timedelta


class Cluster(NamedTuple):
    access: str | None
    local: bool
    local_cpus: int | None
    program: str


class Flags(NamedTuple):
    command: Sequence[str]
    cpus: str
    mem: str | None
    env: Sequence[tuple[str, str | None]]
    cwd: str | None
    timeout: str | None
    retries: int
    jobs: int | None
    # The name is the flag's, and nothing counts with this tuple.
    count: int | None = None  # type: ignore[assignment]
    array: str | None = None
    inputs: Sequence[str] | None = None
    lines: str | None = None
    null: bool = False
    shell: bool = False
    clean_env: bool = False
    max_failures: int | None = None
    direct: bool = False


def cluster(access: Text | None, local: bool, local_cpus: int | None) -> Cluster:
    if local and access is not None:
        raise ValueError("local and access name two clusters; give one")
    return Cluster(path(access), bool(local), local_cpus, _find_program())


def shared(
    command: Sequence[Text],
    cpus: float | str,
    mem: int | str | None,
    env: Environment | None,
    cwd: Text | None,
    timeout: Time | None,
    retries: int,
    jobs: int | None,
) -> Flags:
    """What executors and commands have in common."""
    if isinstance(timeout, timedelta):
        timeout = timeout.total_seconds()
    return Flags(
        command=[os.fsdecode(word) for word in command],
        cpus=str(cpus),
        mem=f"{mem}B" if isinstance(mem, int) else None if mem is None else str(mem),
        env=[(name, path(value)) for name, value in (env or {}).items()],
        cwd=path(cwd),
        timeout=None if timeout is None else str(timeout),
        retries=whole("retries", retries, least=0) or 0,
        jobs=jobs,
    )


def path(text: Text | None) -> str | None:
    return None if text is None else os.fsdecode(text)


def whole(keyword: str, number: int | None, *, least: int = 1, most: int = 1_000_000) -> int | None:
    if number is not None and not least <= operator.index(number) <= most:
        raise ValueError(f"{keyword} can't be {number}: give a whole number from {least} to {most}")
    return number


def _find_program() -> str:
    """The command that was installed with this package, else the one on the PATH."""
    packages = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
    # Beside the package after `pip install --target`. Otherwise that is in PREFIX/lib/*/site-packages.
    for place in ("bin/kaon", "../../../bin/kaon"):
        program = os.path.normpath(os.path.join(packages, place))
        if os.path.isfile(program):
            return program
    return "kaon"
