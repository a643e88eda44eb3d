"""The joblib backend."""

import os
import re
import subprocess
import sys
import time
from pathlib import Path

import kaon
import numpy as np
import pytest
from conftest import is_alive, wait_until

joblib = pytest.importorskip("joblib")
pytest.importorskip("kaon.joblib")
Parallel, delayed = joblib.Parallel, joblib.delayed


@pytest.mark.timeout(600)
def test_joblibs_own_tests_pass(tmp_path):
    suite = Path(joblib.__file__).with_name("test") / "test_parallel.py"
    # Some of them run scripts that name the backend.
    (tmp_path / "sitecustomize.py").write_text(
        "import os\nif 'KAON_AGENT' not in os.environ:\n    import kaon.joblib\n"
    )
    ran = subprocess.run(
        [sys.executable, "-B", "-m", "pytest", "-q", "-p", "no:cacheprovider", "-p", "joblib_suite", suite],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": f"{Path(__file__).parent}:{tmp_path}"},
        capture_output=True,
        text=True,
    )
    assert ran.returncode == 0, ran.stdout[-6000:]
    assert int(re.search(r"(\d+) passed", ran.stdout)[1]) >= 80


def test_a_grid_search_finds_the_same_on_a_cluster(cluster):
    datasets, selection, trees = (
        pytest.importorskip(f"sklearn.{name}") for name in ("datasets", "model_selection", "tree")
    )
    x, y = datasets.make_classification(3000, random_state=0)
    search = selection.GridSearchCV(
        trees.DecisionTreeClassifier(random_state=0), {"max_depth": [1, 2, 4]}, cv=3
    )
    wanted = list(search.fit(x, y).cv_results_["mean_test_score"])
    with kaon.Executor(access=cluster.access) as pool, joblib.parallel_config(backend="kaon", pool=pool):
        assert joblib.effective_n_jobs(-1) == 2
        assert list(search.fit(x, y).cv_results_["mean_test_score"]) == wanted
        assert set(Parallel()(delayed(os.getenv)("KAON_AGENT") for _ in range(9))) <= {"a", "b"}


def test_executors_stay_warm_and_follow_the_environment(monkeypatch):
    def run(function, *arguments):
        return set(Parallel(2, backend="kaon")(delayed(function)(*arguments) for _ in range(20)))

    pids = run(os.getpid) | run(os.getpid) | run(os.getpid)
    assert len(pids) <= 2 and os.getpid() not in pids
    monkeypatch.setenv("COLOR", "red")
    assert run(os.getenv, "COLOR") == {"red"}
    wait_until(lambda: not any(map(is_alive, pids)))


def test_an_error_stops_the_batches_that_run(tmp_path):
    def work(number):
        if number == 0:
            (tmp_path / "new").write_text(str(os.getpid()))
            (tmp_path / "new").rename(tmp_path / "pid")
            time.sleep(1000)
        wait_until((tmp_path / "pid").exists)
        raise KeyError(number)

    with pytest.raises(KeyError):
        Parallel(2, backend="kaon")(delayed(work)(number) for number in range(2))
    wait_until(lambda: not is_alive((tmp_path / "pid").read_text()))


def test_a_call_uses_its_own_pool(single):
    def outer():
        import kaon.joblib  # noqa: F401

        return sum(Parallel(backend="kaon")(delayed(abs)(-n) for n in range(100)))

    assert single.submit(outer).result() == 4950


def test_writes_to_a_memmap_reach_its_file_and_other_large_arrays_are_read_only(tmp_path):
    def write(holder, at):
        holder["array"][at] = at + 1

    def run(array, **keywords):
        Parallel(2, backend="kaon", **keywords)(delayed(write)({"array": array}, at) for at in range(4))

    output = np.memmap(tmp_path / "output", int, "w+", shape=4)
    run(output)
    assert list(output) == [1, 2, 3, 4]
    with pytest.raises(ValueError, match="read-only"):
        run(np.zeros(1_000_000))
    run(np.zeros(1_000_000), max_nbytes=None)


def test_settings_that_a_given_pool_cannot_take_are_refused(pool):
    for settings in [{"initializer": int}, {"inner_max_num_threads": 1}]:
        with (
            pytest.raises(ValueError, match="can't change a pool that exists"),
            joblib.parallel_config(backend="kaon", pool=pool, **settings),
        ):
            Parallel()([delayed(int)()])
