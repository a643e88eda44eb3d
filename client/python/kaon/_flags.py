"""Keywords, in the form that the native half reads."""

import json
import operator
import os
from collections.abc import Iterable, Mapping, Sequence
from datetime import timedelta
from typing import Any, NamedTuple

Text = str | bytes | os.PathLike[str] | os.PathLike[bytes]
Word = Text | int | float
Environment = Mapping[str, Word | None]
Row = Mapping[str, Any]
Resources = Mapping[str, int] | str
Time = float | str | timedelta

MOST_TASKS = 10**12
MOST_PRIORITY = 2**31 - 1
MOST_PIDS = 2**22


class Cluster(NamedTuple):
    access: str | None
    local: bool
    local_cpus: int | None
    program: str


class Flags(NamedTuple):
    command: Sequence[str]
    cpus: str
    mem: str | None
    resources: Sequence[str]
    env: Sequence[tuple[str, str | None]]
    cwd: str | None
    image: str | None
    volumes: Sequence[str]
    on: Sequence[str]
    timeout: str | None
    retries: int
    jobs: int | None
    # The name is the flag's, and nothing counts with this tuple.
    count: int | None = None  # type: ignore[assignment]
    array: str | None = None
    inputs: Sequence[str] | None = None
    lines: str | None = None
    null: bool = False
    csv: str | None = None
    jsonl: str | None = None
    rows: str | None = None
    params: Sequence[tuple[str, Sequence[str]]] = ()
    stdout: str | None = None
    stderr: str | None = None
    send: Sequence[str] = ()
    preemptible: bool = False
    priority: int = 0
    shell: bool = False
    clean_env: bool = False
    max_failures: int | None = None
    at_most_once: bool = False
    ports: int = 0
    pids: int | None = None
    revocable: bool = False
    exclusive: bool = False
    kill_grace: str | None = None


class ServiceFlags(NamedTuple):
    name: str
    launch: Flags
    instances: int | None
    health_http: str | None
    health_tcp: bool
    health_command: str | None
    health_port: int | None
    health_interval: str | None
    health_timeout: str | None
    health_grace: str | None
    health_failures: int | None
    backoff: str | None
    max_backoff: str | None
    kill_grace: str | None
    stop_first: bool


def cluster(access: Text | None, local: bool, local_cpus: int | None) -> Cluster:
    if local and access is not None:
        raise ValueError("local and access name two clusters; give one")
    return Cluster(path(access), bool(local), local_cpus, _find_program())


def shared(
    command: Sequence[Word],
    cpus: float | str,
    mem: int | str | None,
    resources: Resources | None,
    env: Environment | None,
    cwd: Text | None,
    image: str | None,
    volumes: Iterable[Text],
    on: Iterable[str] | str,
    timeout: Time | None,
    retries: int,
    jobs: int | None,
) -> Flags:
    """What executors and commands have in common."""
    if isinstance(volumes, str | bytes | Mapping):
        raise TypeError('give volumes as a list, such as ["data:/data:ro"]')
    return Flags(
        command=[word("the command", each) for each in command],
        cpus=str(cpus),
        mem=size(mem),
        resources=[resources]
        if isinstance(resources, str)
        else [f"{name}={count}" for name, count in (resources or {}).items()],
        env=[(name, None if value is None else word("env", value)) for name, value in (env or {}).items()],
        cwd=path(cwd),
        image=image,
        volumes=[os.fsdecode(volume) for volume in volumes],
        on=conditions(on),
        timeout=duration(timeout),
        retries=whole("retries", retries, least=0) or 0,
        jobs=jobs,
    )


def of_command(
    command: Sequence[Word] | str, shell: bool, ports: int, pids: int | None, common: Flags
) -> Flags:
    """Adds what jobs and services have in common."""
    if isinstance(command, str | bytes) and not shell:
        raise TypeError("give the command as a list of words, or as one script with shell=True")
    words = [command] if isinstance(command, str | bytes) else command
    return common._replace(
        command=[word("the command", each) for each in words],
        shell=bool(shell),
        ports=whole("ports", ports, least=0) or 0,
        pids=whole("pids", pids, most=MOST_PIDS),
    )


def with_inputs(flags: Flags, inputs: Iterable[Word] | Iterable[Row] | None) -> Flags:
    """Adds a task for each word, or for each dict."""
    if inputs is None:
        return flags
    if isinstance(inputs, str | bytes | Mapping):
        raise TypeError("give inputs as a list; lines= takes the name of a file, and param= a dict")
    items: list[Any] = list(inputs)
    if not items or not all(isinstance(item, Mapping) for item in items):
        return flags._replace(inputs=[word("inputs", item) for item in items])
    encoder = json.JSONEncoder(allow_nan=False, default=lambda value: word("a row of inputs", value))
    return flags._replace(rows="\n".join(encoder.encode(dict(item)) for item in items))


def params(param: Mapping[str, Iterable[Word]] | None) -> list[tuple[str, list[str]]]:
    lists = {} if param is None else param
    if not isinstance(lists, Mapping) or any(isinstance(values, str | bytes) for values in lists.values()):
        raise TypeError('give param as a dict of lists, such as {"size": [1, 2]}')
    return [(name, [word("param", value) for value in values]) for name, values in lists.items()]


def priority(number: int | None) -> int:
    return whole("priority", number, least=-MOST_PRIORITY, most=MOST_PRIORITY) or 0


def conditions(on: Iterable[str] | str) -> list[str]:
    return [on] if isinstance(on, str) else list(on)


def paths(texts: Iterable[Text] | Text) -> list[str]:
    return [
        os.fsdecode(text) for text in ([texts] if isinstance(texts, str | bytes | os.PathLike) else texts)
    ]


def size(mem: int | str | None) -> str | None:
    return f"{mem}B" if isinstance(mem, int) else None if mem is None else str(mem)


def duration(time: Time | None) -> str | None:
    return None if time is None else str(time.total_seconds() if isinstance(time, timedelta) else time)


def worded_duration(time: Time | None) -> str | None:
    text = duration(time)
    return f"{float(text):g} s" if text is not None and text.replace(".", "", 1).isdigit() else text


def word(where: str, value: Word) -> str:
    if not isinstance(value, str | bytes | os.PathLike | int | float):
        raise TypeError(f"{where} can hold text, paths and numbers, and not {value!r:.80}")
    return str(value) if isinstance(value, int | float) else os.fsdecode(value)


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
