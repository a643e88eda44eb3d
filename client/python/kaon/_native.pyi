from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any, ClassVar, final

from typing_extensions import Self

from kaon._flags import Cluster, Flags
from kaon._tasks import Step

VERSION: str
PAYLOAD_BYTES: int
# The longest that a wait goes without looking for a Ctrl-C.
SLICE_SECONDS: float

def digest(contiguous_buffer: object) -> int: ...
def memory_file() -> int:
    """As `os.memfd_create`, which conda's builds of Python lack."""

@final
class Watch:
    """What objects refer to and what dicts have under keys, with further checks and other watches."""

    def __new__(
        cls,
        objects: Sequence[object] = (),
        items: Sequence[tuple[dict[Any, Any], object]] = (),
        checks: Sequence[Callable[[], bool]] = (),
        parts: Sequence[Watch] = (),
    ) -> Watch: ...
    def holds(self) -> bool:
        """Whether all is as it was when this was made."""

@final
class EventKind:
    VALUE: ClassVar[EventKind]
    PICKLED: ClassVar[EventKind]
    RAISED: ClassVar[EventKind]
    WITHDRAWN: ClassVar[EventKind]
    UNSENT: ClassVar[EventKind]
    MARK: ClassVar[EventKind]
    TIMED_OUT: ClassVar[EventKind]
    BROKE: ClassVar[EventKind]
    STDOUT: ClassVar[EventKind]
    STDERR: ClassVar[EventKind]
    NOTICE: ClassVar[EventKind]
    CLOSED: ClassVar[EventKind]

@final
class Blob:
    """Bytes that executors can fetch while this lives."""

    @property
    def number(self) -> int: ...

class FutureBase:
    """It also has `result`, `_state` and `_result`, which the standard library's `Future` describes."""

    _index: int

    def __new__(cls, pool: object) -> Self: ...
    def _watch(self) -> None:
        """From now on, only the methods that take the future's lock finish it."""

    def _settle_if_unwatched(self, value: object) -> bool: ...

@final
class Calls:
    """A pool of executors, and the futures of its unfinished calls."""

    def __new__(cls, cluster: Cluster, flags: Flags) -> Calls: ...
    def share(self, body: bytes) -> Blob: ...
    def share_as(self, number: int, body: bytes) -> Blob:
        """The number has its highest bit set."""

    def submit_if_plain(
        self,
        future: Future[Any],
        keep: object,
        trailer: bytes,
        watch: Watch | None,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> bool:
        """Makes the call if its arguments are plain and the watch holds. `keep` lives as long as it may
        run."""

    def submit(self, future: Future[Any], keep: object, input: bytes) -> None: ...
    def futures(self) -> list[Any]:
        """Those of the unfinished calls."""

    def wait(self, future: Future[Any], seconds: float | None, until_events: bool = False) -> None:
        """Drives the pool until the future is done, or the time is up."""

    def wait_until(
        self, holds: Callable[[], bool], seconds: float | None, until_events: bool = False
    ) -> None: ...
    def wait_for_events(self, seconds: int | None) -> None:
        """For the pool's own thread: sleeps until there may be events."""

    def take_events(self) -> list[tuple[EventKind, Any, Any]]:
        """The kind of each, its call's future and `keep` if it has a call, and its data."""

    def announce(self) -> None:
        """Has every `wait` look at its future again."""

    def hurry(self) -> None: ...
    def cancel(self, indexes: list[int] | None) -> list[Any]:
        """Withdraws those of the calls, or of all, that have not started, and gives their futures."""

    def is_running(self, index: int) -> bool: ...
    @property
    def is_embedded(self) -> bool: ...
    @property
    def unfinished(self) -> int: ...
    @property
    def is_shut(self) -> bool: ...
    def shut(self) -> None:
        """Says that no more calls come, so that the pool's thread hears of the last answer."""

    def close(self) -> None: ...
    def disown(self) -> None: ...

@final
class MapItems:
    """The items of one `map`, in order."""

    def __new__(cls, calls: Calls) -> MapItems: ...
    def add_while_plain(
        self, arguments: Iterator[tuple[Any, ...]], trailer: bytes, may_block: bool
    ) -> tuple[Any, ...] | None:
        """Returns the first arguments that are not plain, which it has not added."""

    def add(self, input: bytes) -> None: ...
    def add_unsent(self) -> None:
        """Adds an item whose answer is `UNSENT`."""

    def end_input(self) -> None: ...
    def cancel(self) -> None: ...
    def is_finished(self) -> bool:
        """Whether all the items so far have ended."""

    def is_over(self) -> bool:
        """Whether they have, and no more come."""

    def has_untaken(self) -> bool: ...
    def can_take(self) -> bool: ...
    def take(self, most: int) -> list[Any] | tuple[EventKind, Any] | None:
        """The next values if they are plain, or else the next answer's kind and data, if it has come.

        A `MARK` is no answer. It names the output that the next answers have to wait for.
        """

@final
class Attention:
    """Set when a call has done something that its server must deal with before it answers."""

    def set(self) -> None: ...
    def take(self) -> bool: ...

@final
class Executor:
    """An executor's connection to its agent."""

    def serve(self, server: object, attention: Attention) -> None:
        """Runs calls until there are no more, with the server's `run_call`, `answer` and `fail`."""

    def has_written(self) -> bool:
        """Whether this call may have written to a descriptor."""

    def forget_writes(self) -> None: ...
    def answer_if_plain(self, value: object) -> bool: ...
    def answer(self, body: bytes, is_error: bool) -> None: ...
    def refuse(self, reason: str, error: bytes) -> None:
        """Has the call go to another agent, or fail with this error if there is none."""

    def retire(self) -> None:
        """Makes this call the last."""

    def fetch(self, blob: int) -> bytearray | None: ...

@final
class Connection:
    """Dicts have the fields of a `Status`, or of a `ServiceStatus`."""

    def __new__(cls, cluster: Cluster) -> Connection: ...
    @property
    def is_embedded(self) -> bool: ...
    def submit(self, flags: Flags, name: str | None, after: list[list[int]]) -> int: ...
    def submit_on_each_agent(self, flags: Flags, name: str | None, after: list[list[int]]) -> int: ...
    def submit_graph(self, steps: list[Step], name: str | None, after: list[list[int]]) -> int: ...
    def submit_file(self, file: str, name: str | None, after: list[list[int]]) -> int: ...
    def fetch(self, job: int, dir: str) -> tuple[list[str], list[str]]: ...
    def steps(self, graph: int) -> list[dict[str, Any]]: ...
    def all(self) -> list[dict[str, Any]]: ...
    def status(self, job: str) -> dict[str, Any]: ...
    def wait(self, job: int, seconds: float) -> dict[str, Any]: ...
    def cancel(self, job: int) -> None: ...
    def retry(
        self,
        job: int,
        mem: str | None,
        timeout: str | None,
        max_failures: int | None,
        on: list[str],
        send: bool,
        as_sent: bool,
    ) -> None: ...
    def explain(self, job: int) -> list[tuple[str, str, str]]: ...
    def forget(self, job: int) -> None: ...
    def tasks(
        self, job: int | None, indexes: list[int] | None
    ) -> list[tuple[int, int, str, int, str | None]]: ...
    def results(self, job: int, has_all: bool) -> ResultReader: ...
    def logs(self, job: int, index: int | None, follows: bool) -> LogReader: ...
    def start_service(self, name: str, flags: Flags) -> None: ...
    def apply_service(self, file: str) -> str: ...
    def services(self) -> list[dict[str, Any]]: ...
    def service_status(self, name: str) -> dict[str, Any]: ...
    def wait_for_service(self, name: str, seconds: float) -> tuple[str | None, str | None]:
        """Its state if it has settled in time, and what holds it up."""

    def scale_service(self, name: str, instances: int) -> None: ...
    def restart_service(self, name: str) -> None: ...
    def stop_service(self, name: str) -> None: ...
    def remove_service(self, name: str) -> None: ...
    def service_logs(self, name: str, index: int | None, follows: bool) -> LogReader: ...
    def import_image(self, file: str, name: str) -> tuple[str, str, int, int, float]: ...
    def images(self) -> list[tuple[str, str, int, int, float]]: ...
    def remove_image(self, name: str) -> None: ...
    def agents(self) -> list[str]: ...
    def slots(self, flags: Flags) -> int:
        """How many such tasks the agents that are up could run at once."""

    def drain(self, name: str, waits: bool) -> None: ...
    def undrain(self, name: str) -> None: ...
    def close(self) -> None: ...

@final
class ResultReader:
    def omitted(self) -> int: ...
    def take(self, seconds: float) -> list[dict[str, Any]] | None:
        """The fields of the next results, if any come in time, or None after the last."""

@final
class LogReader:
    def next(self) -> tuple[int, str, bytes] | None:
        """An index, and a stream's name and its bytes, or "lacks" and a reason."""
