"""All that holds resources or waits for them, and what has been leased."""

from typing import NamedTuple


class Work(NamedTuple):
    """A job, a run, a pool, a service or a framework.

    The fields are those of `kaon ps --json`, with the time in seconds since 1970.
    """

    id: int
    kind: str
    user: str
    name: str | None
    cpus: float
    running: int
    waiting: int
    mem_bytes: int
    command: str
    since: float
    canceled: bool
    calls: int | None = None
    median_latency_us: int | None = None


class Usage(NamedTuple):
    """The cpu time that was leased. `key` is a user, an agent, or a day such as "2027-01-31"."""

    key: str
    cpu_seconds: float


class User(NamedTuple):
    """The bearer of a token. The fields are those of `kaon whoami --json`."""

    name: str
    role: str
    unix_user: str | None
    weight: int
    quota: dict[str, float]
    default_mem_bytes: int | None = None
    max_time_us: int | None = None
