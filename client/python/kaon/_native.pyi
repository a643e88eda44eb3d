from concurrent.futures import Future
from typing import Any, final

from kaon._flags import Cluster, Flags

VERSION: str
PAYLOAD_BYTES: int

@final
class Blob:
    """Bytes that executors can fetch while this lives."""

    @property
    def number(self) -> int: ...

@final
class Calls:
    """A pool of executors, and the futures of its unfinished calls."""

    def __new__(cls, cluster: Cluster, flags: Flags) -> Calls: ...
    def share(self, body: bytes) -> Blob: ...
    def submit_if_plain(self, future: Future[Any], function: Blob, arguments: object) -> bool: ...
    def submit(self, future: Future[Any], function: Blob, input: bytes) -> None: ...
    def wait(self, future: Future[Any], seconds: float | None, until_chores: bool = False) -> None:
        """Reads the sockets until the future is done, or the time is up."""

    def wait_for_news(self) -> None:
        """For the pool's own thread: sleeps until there may be chores."""

    def take_chores(self) -> list[tuple[str, Any, Any]]: ...
    def announce(self) -> None:
        """Has every `wait` look at its future again."""

    def hurry(self) -> None: ...
    def cancel(self, indexes: list[int] | None) -> list[Any]:
        """Withdraws those of the calls, or of all, that have not started, and gives their futures."""

    def is_running(self, index: int) -> bool: ...
    @property
    def unfinished(self) -> int: ...
    @property
    def is_shut(self) -> bool: ...
    def shut(self) -> None:
        """Says that no more calls come, so that the pool's thread hears of the last answer."""

    def close(self) -> None: ...
    def disown(self) -> None: ...

@final
class Executor:
    """An executor's connection to its agent."""

    def next_call(self) -> tuple[int, Any] | None:
        """The blob of its function, and its arguments: as a tuple, or else still pickled."""

    def has_next_call(self) -> bool: ...
    def answer_if_plain(self, value: object) -> bool: ...
    def answer(self, body: bytes, is_error: bool) -> None: ...
    def fetch(self, blob: int) -> bytearray: ...

@final
class Connection:
    def __new__(cls, cluster: Cluster) -> Connection: ...
    def run(self, flags: Flags) -> Run: ...
    def close(self) -> None: ...

@final
class Run:
    @property
    def job(self) -> int: ...
    def take(self) -> list[dict[str, Any]] | None:
        """The fields of the results that have come, or None after the last."""

    def take_notices(self) -> list[str]: ...
    def wait(self, seconds: float) -> None:
        """Sleeps for a moment, or until there is something to take."""

    def join(self, seconds: float) -> bool:
        """Sleeps for a moment, or until the job ends, and says whether it has."""

    def cancel(self) -> None: ...
