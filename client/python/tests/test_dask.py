"""The Dask scheduler."""

import os
import time
from concurrent.futures import ThreadPoolExecutor

import kaon
import numpy as np
import pytest
from conftest import is_alive, stored_bytes, wait_until

dask = pytest.importorskip("dask")
get = pytest.importorskip("kaon.dask").get
Mixin = pytest.importorskip("dask.utils_test").GetFunctionTestMixin


class TestDasksOwnTests(Mixin):
    get = staticmethod(get)


def test_collections_give_the_same_on_a_cluster(cluster):
    array, bag, frames, pandas = map(
        pytest.importorskip, ["dask.array", "dask.bag", "dask.dataframe", "pandas"]
    )
    x = array.random.default_rng(0).random((600, 600), chunks=150)
    frame = frames.from_pandas(pandas.DataFrame({"key": np.arange(9000) % 7, "x": np.arange(9000)}), 6)
    work = [
        (x @ x.T - x.mean(axis=0)).rechunk((600, 50)).std(),
        frame.shuffle("key").groupby("key").x.sum().to_frame().x.sum(),
        frame.merge(frame[frame.x < 20], on="key").x_x.sum(),
        bag.from_sequence(range(100), 10).groupby(lambda n: n % 3).map(lambda it: max(it[1])).sum(),
    ]
    with kaon.Executor(access=cluster.access) as pool:
        for each in work:
            assert each.compute(scheduler=get, pool=pool) == each.compute(scheduler="sync")
    wait_until(lambda: not any(stored_bytes(agent.pid) for agent in cluster.agents))
    assert dask.config.get("dataframe.shuffle.method") == "tasks"


def test_intermediates_never_reach_the_caller(pool):
    class OnlyOnAgents:
        def __init__(self, caller):
            self.caller = caller

        def __setstate__(self, state):
            assert os.getpid() != state["caller"]

    graph = {"made": (OnlyOnAgents, os.getpid()), "pair": [(bytes, 10**6), "made"], "size": (len, "pair")}
    assert get(graph, "size", pool=pool) == 2


def test_an_error_is_raised_at_once_and_stops_the_rest(pool, tmp_path):
    def sleep():
        (tmp_path / "new").write_text(str(os.getpid()))
        (tmp_path / "new").rename(tmp_path / "pid")
        time.sleep(1000)

    def fail():
        wait_until((tmp_path / "pid").exists)
        raise LookupError("no such thing")

    with pytest.raises(LookupError, match="no such thing"):
        get({"a": (sleep,), "b": (fail,), "both": (max, "a", "b")}, "both", pool=pool)
    wait_until(lambda: not is_alive((tmp_path / "pid").read_text()))


def test_bad_graphs_and_pools_are_refused():
    with pytest.raises(RuntimeError, match="Cycle"):
        get({"a": (abs, "b"), "b": (abs, "a")}, "a")
    with pytest.raises(TypeError, match="pool must be a kaon.Executor"):
        get({"a": 1}, "a", pool=ThreadPoolExecutor())
    with pytest.raises(KeyError, match="'b' is not a key"):
        get({"a": 1}, ["a", "b"])


def test_graphs_that_need_the_callers_memory_or_disk_are_refused(pool, tmp_path):
    array, bag, frames, pandas = map(
        pytest.importorskip, ["dask.array", "dask.bag", "dask.dataframe", "pandas"]
    )
    frame = frames.from_pandas(pandas.DataFrame({"key": range(90)}), 3)
    for shuffled in [
        frame.shuffle("key", shuffle_method="disk"),
        bag.from_sequence(range(9), 3).groupby(abs, shuffle="disk"),
    ]:
        with pytest.raises(ValueError, match="shuffles through local files"):
            shuffled.compute(scheduler=get, pool=pool)
    for size, chunks in [(4, 2), (4, 4), (10**6, 10**5)]:
        with pytest.raises(ValueError, match="store can't change a NumPy array"):
            array.store(array.ones(size, chunks=chunks) + 1, np.zeros(size), scheduler=get, pool=pool)

    class Files:
        def __setitem__(self, where, chunk):
            (tmp_path / str(where[0].start)).write_text(str(chunk.sum()))

    array.store(array.from_array(np.arange(4), chunks=2), Files(), scheduler=get, pool=pool, lock=False)
    assert [(tmp_path / name).read_text() for name in "02"] == ["1", "5"]
