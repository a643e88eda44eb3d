"""Command jobs, services and images."""

import json
import os
import sys
import weakref
from collections.abc import Iterable, Sequence
from types import TracebackType
from typing import TYPE_CHECKING, NamedTuple

from kaon import _exit, _flags
from kaon._job import Job, Reason, Status, Task
from kaon._keywords import ServiceFlags
from kaon._native import Connection
from kaon._service import Service, ServicePlan, ServiceStatus, status_of
from kaon._tasks import Step, TaskFlags, describe
from kaon._values import Text, Time, Word
from kaon._work import Usage, User, Work

if TYPE_CHECKING:
    from typing_extensions import Unpack

JobRef = Job | int | str

_embedded: weakref.WeakSet[Connection] = weakref.WeakSet()


class Image(NamedTuple):
    """The fields are those of `kaon image list --json`, with the time in seconds since 1970."""

    name: str
    id: str
    layers: int
    bytes: int
    imported: float


class Agent(NamedTuple):
    """The fields are those of `kaon agents --json`."""

    name: str
    state: str
    cpus: float
    mem_bytes: int
    leased_cpus: float
    leased_mem_bytes: int
    labels: list[str]
    enforces: list[str]
    http: str
    resources: dict[str, int]
    leased_resources: dict[str, float]
    load: float | None = None


class Client:
    """Runs commands on a cluster. Its jobs and services outlive it, unless the cluster is embedded.

    Args:
        access: The access file. By default `KAON_ACCESS`, else the default one, else an embedded cluster.
        local: Use an embedded cluster, whatever is configured.
        local_cpus: The cpus of an embedded cluster. By default, all that this process may use.
    """

    def __init__(
        self, access: Text | None = None, *, local: bool = False, local_cpus: int | None = None
    ) -> None:
        self._connection = Connection(_flags.cluster(access, local, _flags.whole("local_cpus", local_cpus)))
        if self._connection.is_embedded:
            _embedded.add(self._connection)

    def submit(
        self,
        command: Sequence[Word] | str = (),
        *,
        name: str | None = None,
        after: Iterable[JobRef] | JobRef = (),
        after_any: Iterable[JobRef] | JobRef = (),
        each_agent: bool = False,
        **flags: "Unpack[TaskFlags]",
    ) -> Job:
        """Returns once the job is stored. The keywords are the flags of `kaon submit`, and `inputs`."""
        submit = self._connection.submit_on_each_agent if each_agent else self._connection.submit
        earlier = [self._ids(after), self._ids(after_any)]
        return Job(self._connection, submit(describe(command, flags), name, earlier))

    def submit_graph(
        self,
        steps: Iterable[Step] | Text,
        *,
        name: str | None = None,
        after: Iterable[JobRef] | JobRef = (),
        after_any: Iterable[JobRef] | JobRef = (),
    ) -> Job:
        """Stores these steps, or those of a TOML file, as one job: all of them, or none."""
        earlier = [self._ids(after), self._ids(after_any)]
        if isinstance(steps, str | bytes | os.PathLike):
            id = self._connection.submit_file(os.fsdecode(steps), name, earlier)
        else:
            id = self._connection.submit_graph(list(steps), name, earlier)
        return Job(self._connection, id)

    def _ids(self, jobs: Iterable[JobRef] | JobRef) -> list[int]:
        each = [jobs] if isinstance(jobs, Job | int | str) else jobs
        return [job.id if isinstance(job, Job) else self.job(job).id for job in each]

    def job(self, job: int | str) -> Job:
        """The job of an id, the newest of a name, or "last". "JOB/STEP" is a step of a graph."""
        return Job(self._connection, self._connection.status(str(job))["job"])

    def jobs(
        self,
        *,
        user: str | None = None,
        state: Iterable[str] | str = (),
        since: Time | None = None,
        older_than: Time | None = None,
        search: str = "",
    ) -> list[Status]:
        """Every job that matches, oldest first. The keywords are the flags of `kaon jobs`."""
        states = [state] if isinstance(state, str) else list(state)
        ages = [_flags.duration(since), _flags.duration(older_than)]
        return [Status(**fields) for fields in self._connection.jobs(user, states, ages, search)]

    def ps(self, *, user: str | None = None, kind: str | None = None, agent: str | None = None) -> list[Work]:
        """All that holds resources or waits for them, by id. The keywords are the flags of `kaon ps`."""
        return [Work(**fields) for fields in self._connection.ps(user, kind, agent)]

    def explain(self, id: int) -> list[Reason]:
        """What the work of any id of `ps` waits for. With no reason, nothing of it waits."""
        return [Reason(*reason) for reason in self._connection.explain(id)]

    def cancel(self, *ids: int, user: str | None = None) -> list[Work]:
        """Cancels the work of these ids of `ps`, or all of a user's but their services, and returns it."""
        if bool(ids) == (user is not None):
            raise ValueError("give either ids or a user")
        return [Work(**fields) for fields in self._connection.cancel_work(list(ids), user)]

    def usage(self, *, by: str = "user", since: Time | None = None, user: str | None = None) -> list[Usage]:
        """The cpu time that was leased, by "user", "agent" or "day", as in `kaon usage`."""
        return [Usage(*row) for row in self._connection.usage(by, _flags.duration(since), user)]

    def whoami(self) -> User:
        """The user whose token this client has."""
        return User(**self._connection.whoami())

    def tasks(self) -> list[Task]:
        """The tasks that run, of every job."""
        return [Task(**task) for task in self._connection.tasks(None, None)]

    def start_service(
        self, name: str, command: Sequence[Word] | str = (), **flags: "Unpack[ServiceFlags]"
    ) -> Service:
        """Starts, updates or resumes a service. The keywords are the flags of `kaon service start`."""
        for unknown in flags.keys() - ServiceFlags.__annotations__.keys():
            raise TypeError(f"unexpected keyword argument {unknown!r}; see help(kaon.ServiceFlags)")
        self._connection.start_service(name, _flags.of_command(command, flags))
        return Service(self._connection, name)

    def apply_service(self, file: Text) -> Service:
        """Starts or updates the service that a TOML file describes."""
        return Service(self._connection, self._connection.apply_service(os.fsdecode(file)))

    def plan_service(self, file: Text) -> ServicePlan:
        """Says what `apply_service` would change, and changes nothing."""
        return ServicePlan(**self._connection.plan_service(os.fsdecode(file)))

    def service(self, name: str) -> Service:
        """A service that was started earlier."""
        return Service(self._connection, self._connection.service_status(name)["name"])

    def services(self) -> list[ServiceStatus]:
        """Every service, by name."""
        return [status_of(fields) for fields in self._connection.services()]

    def import_image(self, file: Text, name: str) -> Image:
        """Hands the master an OCI layout, as a directory or a tar, or an archive from `docker save`."""
        return Image(*self._connection.import_image(os.fsdecode(file), name))

    def images(self) -> list[Image]:
        """Every imported image, by name."""
        return [Image(*image) for image in self._connection.images()]

    def remove_image(self, name: str) -> None:
        self._connection.remove_image(name)

    def agents(self) -> list[Agent]:
        """Every agent, by name."""
        return [Agent(**json.loads(agent)) for agent in self._connection.agents()]

    def drain(self, agent: str, *, wait: bool = False) -> None:
        """Gives an agent no more work until it is undrained. With `wait`, returns once nothing runs there."""
        self._connection.drain(agent, bool(wait))

    def undrain(self, agent: str) -> None:
        self._connection.undrain(agent)

    def remove_agent(self, agent: str) -> None:
        """Forgets a lost agent, and its drain."""
        self._connection.remove_agent(agent)

    def close(self) -> None:
        """An embedded cluster ends, with its jobs and services."""
        _embedded.discard(self._connection)
        self._connection.close()

    def __enter__(self) -> "Client":
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        """Waits for an embedded cluster's jobs, unless the block raised."""
        try:
            if error is None and self._connection in _embedded:
                for status in self.jobs():
                    Job(self._connection, status.job).wait()
        finally:
            self.close()


@_exit.always_run
def _warn_of_unfinished_jobs() -> None:
    states = ["waiting", "running"]
    if unfinished := sum(len(connection.jobs(None, states, [None, None], "")) for connection in _embedded):
        hint = "to wait for them, use `with` or call wait()"
        print(f"kaon: unfinished jobs end with the embedded cluster: {unfinished}; {hint}", file=sys.stderr)


os.register_at_fork(after_in_child=_embedded.clear)
