"""Times values, dependencies, joblib and Dask on kaon or on one peer. It checks every answer.

Usage: values.py CONTENDER WORKERS SUITE
Prints one line: a JSON object with a list of figures for each measurement that the contender takes part in.
"""

import contextlib
import functools
import importlib
import json
import logging
import math
import os
import resource
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

Figures = dict[str, list[int]]
MEGABYTE = 1_000_000
SIDE = 16
STENCIL_WIDTH = 4


class Contender(NamedTuple):
    # Takes a function and how many values it returns. Gives what submits it.
    remote: Callable[[Callable[..., Any], int], Callable[..., Any]]
    get: Callable[[list[Any]], list[Any]]
    put: Callable[[Any], Any]
    # Its calls take a millisecond or so, and it gets fewer where only the time of each counts.
    is_slow: bool = True


@contextlib.contextmanager
def kaon(workers: int) -> Iterator[Contender]:
    import kaon

    with kaon.Executor(workers, local=True) as pool:
        yield Contender(
            lambda fn, count: functools.partial(
                (pool.options(returns=count) if count > 1 else pool).submit, fn
            ),
            lambda futures: [future.result() for future in futures],
            pool.put,
            is_slow=False,
        )


@contextlib.contextmanager
def ray(workers: int) -> Iterator[Contender]:
    import ray

    ray.init(num_cpus=workers, include_dashboard=False, logging_level=logging.ERROR)
    try:
        yield Contender(lambda fn, count: ray.remote(num_returns=count)(fn).remote, ray.get, ray.put)
    finally:
        ray.shutdown()


def distributed_client(workers: int) -> Any:
    from distributed import Client

    return Client(n_workers=workers, threads_per_worker=1, dashboard_address=None, silence_logs=logging.ERROR)


@contextlib.contextmanager
def dask(workers: int) -> Iterator[Contender]:
    def remote(fn: Callable[..., Any], count: int) -> Callable[..., Any]:
        def submit(*args: Any) -> Any:
            whole = client.submit(fn, *args, pure=False)
            return whole if count == 1 else [client.submit(item, whole, at) for at in range(count)]

        return submit

    with distributed_client(workers) as client:
        yield Contender(remote, client.gather, lambda value: client.scatter(value, hash=False))


def item(values: Any, at: int) -> Any:
    return values[at]


def same(value: Any) -> Any:
    return value


def filled(number: int) -> Any:
    return np.full(MEGABYTE, float(number))


def add(left: Any, right: Any) -> Any:
    return left + right


def total(*arrays: Any) -> float:
    return float(sum(array.sum() for array in arrays))


def pieces(row: int) -> list[Any]:
    return [np.full(MEGABYTE // 4, float(row * SIDE + column)) for column in range(SIDE)]


def few_items(array: Any, at: int) -> float:
    return float(array[at] + array[at * 1000] + array[-at - 1])


def successor(number: int) -> int:
    return number + 1


def stencil_point(work_ns: int, *neighbours: int) -> int:
    """Uses that much cpu time. Gives its depth."""
    started = time.thread_time_ns()
    while time.thread_time_ns() - started < work_ns:
        pass
    return min(neighbours) + 1


def wait_for(path: str) -> int:
    while not os.path.exists(path):
        time.sleep(0.001)
    return 1


def check(found: object, wanted: object) -> None:
    if not np.array_equal(found, wanted):  # type: ignore[arg-type]
        sys.exit(f"a wrong answer: {found!r:.200} is not {wanted!r:.200}")


def timed(run: Callable[[], object], wanted: object, repeats: int = 3) -> list[int]:
    """A first run is left out, which warms the workers and the store."""
    times = []
    for _ in range(repeats + 1):
        started = time.perf_counter_ns()
        found = run()
        times.append(time.perf_counter_ns() - started)
        check(found, wanted)
        del found
    return times[1:]


def add_in_tree(level: list[Any], submit: Callable[..., Any]) -> Any:
    while len(level) > 1:
        level = [submit(*level[at : at + 2]) for at in range(0, len(level) - 1, 2)] + level[len(level) & ~1 :]
    return level[0]


def measure_large_values(it: Contender) -> Figures:
    make, plus, add_up, split = (
        it.remote(filled, 1),
        it.remote(add, 1),
        it.remote(total, 1),
        it.remote(pieces, SIDE),
    )
    echo, read = it.remote(same, 1), it.remote(few_items, 1)

    def tree() -> list[float]:
        return it.get([add_up(add_in_tree([make(number) for number in range(32)], plus))])

    def shuffle() -> list[float]:
        return it.get([add_up(*column) for column in zip(*[split(row) for row in range(SIDE)], strict=True)])

    it.get([echo(1)])
    peak_before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    columns = [sum(range(column, SIDE * SIDE, SIDE)) * MEGABYTE // 4 for column in range(SIDE)]
    found = {"tree": timed(tree, [sum(range(32)) * MEGABYTE], 5), "shuffle": timed(shuffle, columns)}
    found["client"] = [(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - peak_before) * 1024]

    array = np.arange(100 * MEGABYTE // 8, dtype=float)

    def there_and_back() -> Any:
        array[0] += 1
        return it.get([echo(array)])[0]

    found |= {"array": timed(there_and_back, array, 5), "copy": timed(array.copy, array, 5)}
    large = np.arange(200 * MEGABYTE // 8, dtype=float)
    stored, wanted = it.put(large), [few_items(large, at) for at in range(1000)]
    return found | {"reads": timed(lambda: it.get([read(stored, at) for at in range(1000)]), wanted)}


def measure_chain(it: Contender) -> list[int]:
    links, step = 300 if it.is_slow else 20_000, it.remote(successor, 1)

    def chain() -> list[int]:
        last = 0
        for _ in range(links):
            last = step(last)
        return it.get([last])

    return [took // links for took in timed(chain, [links])]


def measure_stencil(it: Contender, workers: int) -> int:
    """The shortest call that keeps the workers half busy, between the two lengths on either side of it."""
    point = it.remote(stencil_point, 1)

    def busy_share(work_ns: int) -> float:
        steps = max(10, min(30 if it.is_slow else 1000, 100_000_000 // work_ns))

        def stencil() -> list[int]:
            row = [0] * STENCIL_WIDTH
            for _ in range(steps):
                row = [point(work_ns, row[at - 1], row[at], row[at + 1 - len(row)]) for at in range(len(row))]
            return it.get(row)

        return steps * STENCIL_WIDTH * work_ns / workers / timed(stencil, [steps] * STENCIL_WIDTH, 1)[0]

    work_ns = 500_000 if it.is_slow else 6250
    below, above = 0.0, busy_share(work_ns)
    while above < 0.5:
        work_ns *= 2
        below, above = above, busy_share(work_ns)
    return round(work_ns / 2 * 2 ** ((0.5 - below) / (above - below)))


def resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()


def measure_graph(it: Contender, calls: int) -> tuple[int, int]:
    """A tree, none of which can run until all is submitted. Gives its time, and the client's bytes a call."""
    leaf, plus = it.remote(same, 1), it.remote(add, 1)
    with tempfile.TemporaryDirectory() as folder:
        gate = it.remote(wait_for, 1)(f"{folder}/open")
        before, started = resident_bytes(), time.perf_counter_ns()
        root = add_in_tree([leaf(gate) for _ in range(calls // 2)], plus)
        grown = resident_bytes() - before
        Path(folder, "open").touch()
        check(it.get([root]), [calls // 2])
    return time.perf_counter_ns() - started, grown // calls


def measure_values(name: str, workers: int) -> Figures:
    with {"kaon": kaon, "ray": ray, "dask": dask}[name](workers) as it:
        found = measure_large_values(it)
        found |= {"chain": measure_chain(it), "stencil": [measure_stencil(it, workers)]}
        if not it.is_slow:
            large, each = measure_graph(it, 1_000_000)
            found |= {"graph": [large], "graph bytes": [each], "small graph": [measure_graph(it, 100_000)[0]]}
    return found


def measure_joblib(name: str, workers: int) -> Figures:
    import joblib
    from sklearn import datasets, model_selection, tree

    if name == "kaon":
        importlib.import_module("kaon.joblib")
    x, y = datasets.make_classification(300, random_state=0)
    grid = {"max_depth": range(1, 11), "min_samples_leaf": range(1, 5)}
    search = model_selection.GridSearchCV(tree.DecisionTreeClassifier(random_state=0), grid)

    def tiny() -> Any:
        return joblib.Parallel()(joblib.delayed(math.sqrt)(number) for number in range(100_000))

    def scores() -> Any:
        return search.fit(x, y).cv_results_["mean_test_score"]

    wanted = scores()
    with joblib.parallel_config(backend=name, n_jobs=workers):
        return {"tiny": timed(tiny, np.sqrt(np.arange(100_000))), "search": timed(scores, wanted)}


def measure_dask(name: str, workers: int) -> Figures:
    import pandas
    from dask import array, dataframe

    chunks = 10_000
    rows = pandas.DataFrame({"key": np.arange(chunks * 100) % 10, "x": np.arange(chunks * 100)})
    reduction = (array.arange(chunks * 1000, chunks=1000) + 1).sum()
    groups = dataframe.from_pandas(rows, chunks).groupby("key").x.sum()
    with contextlib.ExitStack() as stack:
        if name == "kaon":
            pool = stack.enter_context(importlib.import_module("kaon").Executor(workers, local=True))
            keywords = {"scheduler": importlib.import_module("kaon.dask").get, "pool": pool}
        else:
            keywords = {"scheduler": stack.enter_context(distributed_client(workers))}
        dataframe.from_pandas(rows[:1000], 100).groupby("key").x.sum().compute(**keywords)
        found = {}
        for key, work, wanted in [
            ("reduction", reduction, math.comb(chunks * 1000 + 1, 2)),
            ("groupby", groups, rows.groupby("key").x.sum()),
        ]:
            started = time.perf_counter_ns()
            answer = work.compute(**keywords)
            check(answer.sort_index() if key == "groupby" else answer, wanted)
            found[key] = [time.perf_counter_ns() - started]
    return found


def main() -> None:
    name, workers, suite = sys.argv[1:]
    measure = {"values": measure_values, "joblib": measure_joblib, "dask": measure_dask}[suite]
    print(json.dumps(measure(name, int(workers))))


if __name__ == "__main__":
    main()
