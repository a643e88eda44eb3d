"""Times Python calls on kaon or on one peer.

Usage: calls.py CONTENDER WORKERS
Prints one line: a JSON object with a list of figures for each measurement that the contender takes part in.
"""

import contextlib
import importlib.util
import json
import logging
import sys
import time
from collections.abc import Callable, Iterator
from concurrent import futures
from typing import Any, NamedTuple

WORK_NS = 100_000


def nothing() -> None:
    pass


def same(value: object) -> object:
    return value


def work(_: int) -> int:
    """Uses 100 µs of cpu time, and says exactly how much. Time spent waiting for the cpu doesn't count."""
    started = time.thread_time_ns()
    while (used := time.thread_time_ns() - started) < WORK_NS:
        pass
    return used


class Contender(NamedTuple):
    # Starts a call of `nothing`.
    submit: Callable[[], Any]
    gather: Callable[[list[Any]], object]
    # How many calls take about a second.
    flood: int
    executor: futures.Executor | None = None


def standard(executor: futures.Executor, flood: int) -> Contender:
    return Contender(
        lambda: executor.submit(nothing), lambda calls: [it.result() for it in calls], flood, executor
    )


@contextlib.contextmanager
def kaon(workers: int) -> Iterator[Contender]:
    import kaon

    with kaon.Executor(workers, local=True) as executor:
        yield standard(executor, 100_000)


@contextlib.contextmanager
def pool(workers: int) -> Iterator[Contender]:
    with futures.ProcessPoolExecutor(workers) as executor:
        yield standard(executor, 5000)


@contextlib.contextmanager
def ray(workers: int) -> Iterator[Contender]:
    import ray

    ray.init(num_cpus=workers, include_dashboard=False, logging_level=logging.ERROR)
    try:
        yield Contender(ray.remote(nothing).remote, ray.get, 2000)
    finally:
        ray.shutdown()


@contextlib.contextmanager
def dask(workers: int) -> Iterator[Contender]:
    from distributed import Client

    with Client(n_workers=workers, threads_per_worker=1, dashboard_address=None) as client:
        yield Contender(lambda: client.submit(nothing, pure=False), client.gather, 500)


def nanoseconds(action: Callable[[], object]) -> int:
    started = time.perf_counter_ns()
    action()
    return time.perf_counter_ns() - started


def main() -> None:
    name, workers = sys.argv[1], int(sys.argv[2])
    start = {"kaon": kaon, "pool": pool, "ray": ray, "dask": dask}[name]
    importlib.import_module({"pool": "concurrent.futures.process", "dask": "distributed"}.get(name, name))
    started = time.perf_counter_ns()
    with start(workers) as (submit, gather, flood, executor):
        gather([submit()])
        found = {"cold": [time.perf_counter_ns() - started]}
        warm_until = time.monotonic() + 0.5
        while time.monotonic() < warm_until:
            gather([submit() for _ in range(100)])

        found["single"] = [nanoseconds(lambda: gather([submit()])) for _ in range(min(flood // 5, 3000))]
        found["flood"] = [flood * 10**9 // nanoseconds(lambda: gather([submit() for _ in range(flood)]))]
        if executor is not None:
            for key, chunksize, items in [("map", 1, min(flood, 20_000)), ("chunks", 100, 20_000)]:
                started = time.perf_counter_ns()
                in_function = sum(executor.map(work, range(items), chunksize=chunksize))
                found[key] = [in_function * 10**6 // (workers * (time.perf_counter_ns() - started))]
        if executor is not None and importlib.util.find_spec("numpy"):
            array = importlib.import_module("numpy").ones(100_000_000 // 8)
            found["array"] = [nanoseconds(lambda: executor.submit(same, array).result()) for _ in range(3)]
    print(json.dumps(found))


if __name__ == "__main__":
    main()
