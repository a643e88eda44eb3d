"""Batches, blocks, files in both directions, warm starts, and jobs that follow any end."""

import subprocess
import sys
from pathlib import Path

import kaon
import pytest


@pytest.fixture
def client(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with kaon.Client() as client:
        yield client


def in_order(job):
    return sorted(job.results(), key=lambda it: it.index)


def test_a_batch_has_a_list_as_its_input(client):
    results = in_order(client.submit(["printf", "<%s>"], inputs=["a b", "c", "d"], batch=2))
    assert [(it.input, it.stdout) for it in results] == [(["a b", "c"], "<a b><c>"), (["d"], "<d>")]


def test_blocks_of_a_file_are_the_tasks_stdin(client):
    rows = "".join(f"{n}\n" for n in range(5000))
    Path("table").write_text(f"head\n{rows}")
    job = client.submit(["cat"], lines="table", pipe=True, block=4096, header_lines=1)
    blocks = [it.stdout for it in in_order(job)]
    assert len(blocks) > 4
    assert "".join(block.removeprefix("head\n") for block in blocks) == rows
    assert all(block.startswith("head\n") for block in blocks)


def test_each_task_gets_its_file_and_returns_one(client):
    for name in "ab":
        Path(name).write_text(name * 3)
    job = client.submit("tr a-z A-Z < {} > {}.up", shell=True, inputs=["a", "b"], send="{}", returns="{}.up")
    assert job.wait()
    assert not Path("a.up").exists()
    assert sorted(job.fetch("out")) == [Path("out/a.up"), Path("out/b.up")]
    assert Path("out/b.up").read_text() == "BBB"


def test_fetch_gets_what_there_is_and_raises_for_a_task_that_failed(client):
    job = client.submit("touch {index}; [ {index} = 0 ]", shell=True, count=2, returns="{index}")
    assert not job.wait()
    with pytest.raises(kaon.JobError, match="the files of 1 tasks are missing"):
        job.fetch()
    assert Path("0").exists()


def test_tasks_start_warm_or_say_why_not(client, capsys):
    Path("plain.py").write_text("import json, sys\nprint(json.dumps(sys.argv))\n")
    warm = in_order(client.submit([sys.executable, "plain.py"], inputs=["a", "b"], warm=True))
    assert [(it.stdout, it.cold_start) for it in warm] == [(f'["plain.py", "{it}"]\n', None) for it in "ab"]
    Path("threads.py").write_text("import threading, time\nthreading._start_new_thread(time.sleep, (9,))\n")
    Path("main.py").write_text("import threads\n")
    results = in_order(client.submit([sys.executable, "main.py"], count=3, warm=True))
    assert [it.state for it in results] == ["succeeded"] * 3
    assert capsys.readouterr().err.count("start cold") == 1


def test_after_any_follows_a_failure(client):
    failing = client.submit(["false"])
    assert client.submit(["true"], after_any=failing).wait()
    first = kaon.Step("first", ["false"])
    graph = client.submit_graph([first, kaon.Step("clean", ["touch", "cleaned"], after_any=first)])
    assert not graph.wait()
    assert Path("cleaned").exists()


def test_warm_tasks_draw_their_own_numbers_from_numpy(client):
    pytest.importorskip("numpy")
    Path("draw.py").write_text(
        "import numpy as np\nfrom numpy.random import random\n"
        "print(random(), np.random.default_rng().random(), (np.eye(300) @ np.eye(300)).sum())\n"
    )
    results = in_order(client.submit([sys.executable, "draw.py"], count=6, warm=True))
    assert {it.cold_start for it in results} == {None}
    assert [len(set(column)) for column in zip(*(it.stdout.split() for it in results), strict=True)] == [
        6,
        6,
        1,
    ]
    Path("seeded.py").write_text("import numpy\nnumpy.random.seed(1)\n")
    Path("use.py").write_text("import seeded, numpy\nprint(numpy.random.random())\n")
    cold = subprocess.check_output([sys.executable, "use.py"], text=True)
    assert {it.stdout for it in client.submit([sys.executable, "use.py"], count=3, warm=True).results()} == {
        cold
    }
