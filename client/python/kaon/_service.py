"""A service that the cluster keeps running."""

import sys
import time
from collections.abc import Iterator, Sequence
from subprocess import CompletedProcess
from typing import Any, NamedTuple

from kaon import _flags
from kaon._job import NOTE_SECONDS, Output, deadline_of, exec_words, outputs
from kaon._native import Connection, find_addresses
from kaon._values import Text, Word


class Instance(NamedTuple):
    """Where one of a service's instances stands."""

    index: int  # type: ignore[assignment]
    version: int
    agent: str
    state: str
    ports: list[int]
    health: str
    restarts: int
    message: str | None
    address: str | None = None


class ServiceStatus(NamedTuple):
    """The fields are those of `kaon service status --json`. In a list of services, `members` is empty."""

    name: str
    state: str
    version: int
    instances: int
    running: int
    cpus: float
    mem_bytes: int
    image: str | None
    command: str
    note: str | None
    user: str
    members: list[Instance]


class Address(NamedTuple):
    """Where a healthy instance is reached. `str` gives `HOST:PORT`."""

    index: int  # type: ignore[assignment]
    agent: str
    host: str
    port: int
    ports: list[int]

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


class ServicePlan(NamedTuple):
    """The fields are those of `kaon service apply --dry-run --json`."""

    name: str
    action: str
    changes: list[str]
    version: int | None
    new_version: int
    instances: int
    new_instances: int
    note: str | None


class Service:
    """A method that changes it returns once that is stored. All ride through a restart of the master."""

    def __init__(self, connection: Connection, name: str) -> None:
        self.name = name
        self._connection = connection

    def __repr__(self) -> str:
        return f"<kaon.Service {self.name}>"

    def status(self) -> ServiceStatus:
        return status_of(self._connection.service_status(self.name))

    def wait(self, timeout: float | None = None) -> bool:
        """Waits until the last change is complete. It gives False if an update has halted instead."""
        deadline, told = deadline_of(timeout), None
        while True:
            seconds = min(deadline - time.monotonic(), NOTE_SECONDS)
            state, obstacle = self._connection.wait_for_service(self.name, seconds)
            if state is not None:
                return state != "halted"
            if time.monotonic() >= deadline:
                raise TimeoutError(f"service {self.name} waits: {obstacle or 'its change is not complete'}")
            if obstacle and obstacle != told:
                print(f"kaon: service {self.name} waits: {obstacle}", file=sys.stderr)
                told = obstacle

    def logs(
        self, index: int | None = None, *, follow: bool = False, tail: int | None = None
    ) -> Iterator[Output]:
        """Yields output as `kaon service logs` prints it. Raises JobError at the end if any was missing."""
        lines = _flags.whole("tail", tail, least=0)
        yield from outputs(self._connection.service_logs(self.name, index, follow, lines), "instance")

    def addresses(self, port_index: int = 0) -> list[Address]:
        """Where each healthy instance is reached, at its `PORT0` or at the port with this index."""
        found = self._connection.service_addresses(self.name, _checked_port_index(port_index))
        return [Address(**fields) for fields in found]

    def exec(
        self, index: int, command: Sequence[Word] | str, *, input: bytes = b""
    ) -> CompletedProcess[bytes]:
        """Runs a command inside an instance, and waits for it. A string is a shell script."""
        words = exec_words(command)
        return CompletedProcess(words, *self._connection.service_exec(self.name, index, words, input))

    def scale(self, instances: int) -> None:
        """Sets the number of instances, and resumes it if it was stopped."""
        self._connection.scale_service(self.name, _flags.whole("instances", instances, least=0) or 0)

    def restart(self) -> None:
        """Replaces every instance, as an update does."""
        self._connection.restart_service(self.name)

    def rollback(self) -> None:
        """Gives up an unfinished update, or else returns to the previous definition."""
        self._connection.rollback_service(self.name)

    def stop(self) -> None:
        """Ends every instance. `Client.start_service` with the name alone resumes it."""
        self._connection.stop_service(self.name)

    def remove(self) -> None:
        """Stops it, and forgets it."""
        self._connection.remove_service(self.name)


def service_addresses(name: str, port_index: int = 0, *, access: Text | None = None) -> list[Address]:
    """As `Service.addresses`, with no client. Inside a task or an instance it needs no access file."""
    found = find_addresses(_flags.path(access), name, _checked_port_index(port_index))
    return [Address(**fields) for fields in found]


def _checked_port_index(port_index: int) -> int:
    return _flags.whole("port_index", port_index, least=0) or 0


def status_of(fields: dict[str, Any]) -> ServiceStatus:
    return ServiceStatus(**{**fields, "members": [Instance(**member) for member in fields["members"]]})
