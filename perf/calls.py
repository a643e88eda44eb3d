"""Times Python calls on kaon or on one peer.

Usage: calls.py CONTENDER WORKERS
Prints one line: a JSON object with a list of figures for each measurement that the contender takes part in.
"""

import contextlib
import functools
import importlib.util
import json
import logging
import operator
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent import futures
from pathlib import Path
from typing import Any, NamedTuple

SILENCE_SECONDS = 0.01
Figures = dict[str, list[int]]
# Takes a function, its items and a chunk size, where None is the contender's default.
Map = Callable[[Callable[[int], int], range, int | None], Iterable[int]]


def nothing() -> None:
    pass


def same(value: Any) -> Any:
    return value


def work(work_ns: int) -> int:
    """Uses that much cpu time, and says exactly how much. Time spent waiting for the cpu doesn't count."""
    started = time.thread_time_ns()
    while (used := time.thread_time_ns() - started) < work_ns:
        pass
    return used


def work_10_us(_: int) -> int:
    return work(10_000)


def work_100_us(_: int) -> int:
    return work(100_000)


def work_20_ms(_: int) -> int:
    return work(20_000_000)


class Worker:
    def nothing(self, _: object = None) -> None:
        pass


class Contender(NamedTuple):
    # Starts a call of `nothing`.
    submit: Callable[[], Any]
    get: Callable[[Any], object]
    # How many calls take about a second.
    flood: int
    # The most calls that it can have out at once.
    window: int = sys.maxsize
    executor: futures.Executor | None = None
    map: Map | None = None


def standard(executor: futures.Executor, flood: int) -> Contender:
    return Contender(
        functools.partial(executor.submit, nothing),
        operator.methodcaller("result"),
        flood,
        executor=executor,
        map=lambda function, items, chunksize: executor.map(function, items, chunksize=chunksize or 1),
    )


@contextlib.contextmanager
def kaon(workers: int) -> Iterator[Contender]:
    import kaon

    with kaon.Executor(workers, local=True) as executor:
        yield standard(executor, 100_000)


@contextlib.contextmanager
def kaon_actor(workers: int) -> Iterator[Contender]:
    import kaon

    with kaon.Executor(workers, local=True) as executor:
        yield Contender(executor.actor(Worker).nothing, operator.methodcaller("result"), 100_000)


@contextlib.contextmanager
def pool(workers: int) -> Iterator[Contender]:
    with futures.ProcessPoolExecutor(workers) as executor:
        yield standard(executor, 5000)


@contextlib.contextmanager
def multiprocessing_pool(workers: int) -> Iterator[Contender]:
    import multiprocessing

    with multiprocessing.Pool(workers) as it:
        yield Contender(
            functools.partial(it.apply_async, nothing), operator.methodcaller("get"), 10_000, map=it.map
        )


@contextlib.contextmanager
def started_ray(workers: int) -> Iterator[Any]:
    import ray

    ray.init(num_cpus=workers, include_dashboard=False, logging_level=logging.ERROR)
    try:
        yield ray
    finally:
        ray.shutdown()


@contextlib.contextmanager
def ray_tasks(workers: int) -> Iterator[Contender]:
    with started_ray(workers) as ray:
        yield Contender(ray.remote(nothing).remote, ray.get, 2000)


@contextlib.contextmanager
def ray_actor(workers: int) -> Iterator[Contender]:
    with started_ray(workers) as ray:
        actor = ray.remote(Worker).remote()
        yield Contender(actor.nothing.remote, ray.get, 5000)


@contextlib.contextmanager
def ray_graph(workers: int) -> Iterator[Contender]:
    with started_ray(workers) as ray:
        actor, window = ray.remote(Worker).remote(), 100
        with importlib.import_module("ray.dag").InputNode() as given:
            graph = actor.nothing.bind(given).experimental_compile(_max_inflight_executions=window)
        yield Contender(functools.partial(graph.execute, None), operator.methodcaller("get"), 15_000, window)
        graph.teardown()


@contextlib.contextmanager
def dask(workers: int) -> Iterator[Contender]:
    from distributed import Client

    with Client(n_workers=workers, threads_per_worker=1, dashboard_address=None) as client:
        yield Contender(lambda: client.submit(nothing, pure=False), operator.methodcaller("result"), 500)


def run_charm(workers: int) -> None:
    """Charm4py runs this script on each core, and spins there. So it has one worker, on the other core."""
    # Its launcher breaks long lines of output.
    figures = Path(__file__).with_suffix(".json")
    if len(sys.argv) == 3:
        launch = [sys.executable, "-m", "charmrun.start", "+p2", *sys.argv, "started", "++local", "++quiet"]
        subprocess.run(launch, check=True)
        print(figures.read_text())
        return
    charm4py = importlib.import_module("charm4py")
    chare = globals()["CharmWorker"] = type("CharmWorker", (charm4py.Chare,), {"nothing": Worker.nothing})

    def on_start(_: list[str]) -> None:
        worker = charm4py.Chare(chare, onPE=1)
        contender = Contender(
            functools.partial(worker.nothing, ret=True), operator.methodcaller("get"), 20_000
        )
        figures.write_text(json.dumps(measure(contender, workers)))
        charm4py.charm.exit()

    charm4py.charm.start(on_start)


def nanoseconds(action: Callable[[], object]) -> int:
    started = time.perf_counter_ns()
    action()
    return time.perf_counter_ns() - started


def time_single_calls(contender: Contender, count: int, pause: float) -> list[int]:
    submit, get, clock, times = contender.submit, contender.get, time.perf_counter_ns, []
    for _ in range(count):
        if pause:
            time.sleep(pause)
        started = clock()
        get(submit())
        times.append(clock() - started)
    return times


def flood(contender: Contender, count: int) -> None:
    submit, get = contender.submit, contender.get
    for first in range(0, count, contender.window):
        for call in [submit() for _ in range(min(contender.window, count - first))]:
            get(call)


def share_in_function(
    run: Map, function: Callable[[int], int], items: int, chunksize: int | None, workers: int
) -> int:
    """In millionths of the workers' time."""
    started = time.perf_counter_ns()
    in_function = sum(run(function, range(items), chunksize))
    return in_function * 10**6 // (workers * (time.perf_counter_ns() - started))


def measure_maps(run: Map, is_slow: bool, workers: int) -> Figures:
    """One that is slow by default gets fewer items."""
    found = {
        "map": [share_in_function(run, work_100_us, 5000 if is_slow else 20_000, None, workers)],
        "chunks": [share_in_function(run, work_100_us, 20_000, 100, workers)],
        "short": [share_in_function(run, work_10_us, 5000 if is_slow else 100_000, None, workers)],
        "long": [share_in_function(run, work_20_ms, 60, 1, workers)],
        "tiny": [],
    }
    items = range(5000 if is_slow else 1_000_000)
    for _ in range(3):
        started = time.perf_counter_ns()
        values = list(run(same, items, None))
        found["tiny"].append(len(items) * 10**9 // (time.perf_counter_ns() - started))
        if values != list(items):
            sys.exit("a map gave wrong values")
    return found


def measure(contender: Contender, workers: int) -> Figures:
    warm_until = time.monotonic() + 0.5
    while time.monotonic() < warm_until:
        flood(contender, 100)
    found = {
        "single": time_single_calls(contender, min(contender.flood // 5, 3000), 0),
        "silence": time_single_calls(contender, 50, SILENCE_SECONDS),
        "flood": [contender.flood * 10**9 // nanoseconds(lambda: flood(contender, contender.flood))],
    }
    if contender.map is not None:
        found |= measure_maps(contender.map, contender.flood <= 5000, workers)
    if (executor := contender.executor) is not None and importlib.util.find_spec("numpy"):
        array = importlib.import_module("numpy").ones(100_000_000 // 8)
        found["array"] = [nanoseconds(lambda: executor.submit(same, array).result()) for _ in range(3)]
    return found


def measure_on_one_cpu() -> Figures:
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    with kaon(1) as contender:
        flood(contender, 1000)
        return {"one cpu": time_single_calls(contender, 3000, 0)}


# Each with the module that is imported outside the timing.
CONTENDERS = {
    "kaon": (kaon, "kaon"),
    "kaon-actor": (kaon_actor, "kaon"),
    "pool": (pool, "concurrent.futures.process"),
    "multiprocessing": (multiprocessing_pool, "multiprocessing.pool"),
    "ray": (ray_tasks, "ray"),
    "ray-actor": (ray_actor, "ray"),
    "ray-graph": (ray_graph, "ray"),
    "dask": (dask, "distributed"),
}


def main() -> None:
    name, workers = sys.argv[1], int(sys.argv[2])
    if name == "charm":
        return run_charm(workers)
    start, module = CONTENDERS[name]
    importlib.import_module(module)
    started = time.perf_counter_ns()
    with start(workers) as contender:
        contender.get(contender.submit())
        found = {"cold": [time.perf_counter_ns() - started]} | measure(contender, workers)
    if name == "kaon":
        found |= measure_on_one_cpu()
    print(json.dumps(found))


if __name__ == "__main__":
    main()
