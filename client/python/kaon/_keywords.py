"""The keywords that describe a task. Generated from client/src/spec/task.rs, which says how."""

from collections.abc import Iterable
from typing import TypedDict

from kaon import _values
from kaon._values import Converter, Environment, Resources, Text, Time


class CommonFlags(TypedDict, total=False):
    """The flags that `kaon submit` and `kaon service start` share."""

    shell: bool
    cpus: float | str
    mem: int | str | None
    pids: int | None
    resources: Resources | None
    ports: int | None
    env: Environment | None
    clean_env: bool
    cwd: Text | None
    send: Iterable[Text] | Text
    image: str | None
    volumes: Iterable[Text] | Text
    on: Iterable[str] | str
    priority: int | None
    exclusive: bool
    kill_grace: Time | None


class JobFlags(CommonFlags, total=False):
    """Those, and the flags that only a job has."""

    stdout: Text | None
    stderr: Text | None
    revocable: bool
    preemptible: bool
    timeout: Time | None
    retries: int | None
    at_most_once: bool
    max_failures: int | None
    jobs: int | None


CONVERTERS: dict[str, Converter] = {
    "shell": _values.switch,
    "cpus": _values.text,
    "mem": _values.size,
    "pids": _values.integer,
    "resources": _values.counts,
    "ports": _values.integer,
    "env": _values.variables,
    "clean_env": _values.switch,
    "cwd": _values.path,
    "send": _values.paths,
    "image": _values.text,
    "volumes": _values.paths,
    "on": _values.paths,
    "priority": _values.integer,
    "exclusive": _values.switch,
    "kill_grace": _values.time,
    "stdout": _values.path,
    "stderr": _values.path,
    "revocable": _values.switch,
    "preemptible": _values.switch,
    "timeout": _values.time,
    "retries": _values.integer,
    "at_most_once": _values.switch,
    "max_failures": _values.integer,
    "jobs": _values.integer,
}
