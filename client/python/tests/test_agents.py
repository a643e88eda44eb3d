"""What executors find on their agents."""

import importlib
import os
import sys

import kaon
import pytest


@pytest.fixture
def package_that_agent_a_lacks(tmp_path, monkeypatch):
    (folder := tmp_path / "site-packages").mkdir()
    (folder / "rare.py").write_text(
        "import os\n"
        "if os.getenv('KAON_AGENT', 'b') != 'b': raise ModuleNotFoundError('no rare', name='rare')\n"
        "def agent(_): return os.environ['KAON_AGENT']"
    )
    monkeypatch.syspath_prepend(folder)
    yield importlib.import_module("rare")
    del sys.modules["rare"]


def test_an_agent_that_lacks_a_package_is_left_out(cluster, package_that_agent_a_lacks, capsys, gate):
    with kaon.Executor(access=cluster.access) as pool:
        assert pool._max_workers == 2
        held = gate.hold(pool)
        pool.submit(abs, 0).result()
        gate.open()
        held.result()
        assert set(pool.map(package_that_agent_a_lacks.agent, range(300))) == {"b"}
    [message] = capsys.readouterr().err.splitlines()
    assert "agent a" in message and "no module named 'rare'" in message


def test_an_agent_that_lacks_what_the_initializer_needs_is_left_out(
    cluster, package_that_agent_a_lacks, capsys
):
    with kaon.Executor(
        access=cluster.access, initializer=package_that_agent_a_lacks.agent, initargs=[0]
    ) as pool:
        assert set(pool.map(os.getenv, ["KAON_AGENT"] * 300)) == {"b"}
    assert len(capsys.readouterr().err.splitlines()) <= 1


def test_a_package_that_every_agent_lacks_fails_its_calls_alone(package_that_agent_a_lacks, pool):
    for future in [pool.submit(package_that_agent_a_lacks.agent, n) for n in range(20)]:
        assert isinstance(future.exception(), ModuleNotFoundError)
    assert pool.submit(abs, -1).result() == 1


@pytest.mark.parametrize(("cpus", "inherited", "wanted"), [(0.5, None, "1"), (2, None, "2"), (1, "7", "7")])
def test_threads_are_limited_to_an_executors_cpus(cpus, inherited, wanted, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.delenv("OPENBLAS_NUM_THREADS", raising=False)
    if inherited:
        monkeypatch.setenv("OPENBLAS_NUM_THREADS", inherited)
    with kaon.Executor(2, cpus=cpus) as pool:
        assert pool.submit(os.getenv, "OPENBLAS_NUM_THREADS").result() == wanted
