import kaon
import pytest


@pytest.fixture
def client():
    with kaon.Client(local=True, local_cpus=2) as client:
        yield client


def test_a_graph_skips_what_depends_on_a_failure_and_a_retry_resumes_there(client, tmp_path):
    make = kaon.Step("make", "[ {n} != 2 ] || [ -e mended ]", shell=True, cwd=tmp_path, param={"n": [1, 2]})
    show = kaon.Step("show", ["echo", "{n}"], after_each=make)
    job = client.submit_graph([kaon.Step("end", ["true"], after=["show"]), show, make], name="flow")
    later = client.submit(["true"], after=job)
    assert not job.wait()
    assert not later.wait()
    assert sorted((it.step, it.index, it.state, it.stdout) for it in job.results() if it.step != "make") == [
        ("end", 0, "skipped", ""),
        ("show", 0, "succeeded", "1\n"),
        ("show", 1, "skipped", ""),
    ]
    (tmp_path / "mended").touch()
    job.retry()
    assert later.wait()
    steps = job.steps()
    assert list(steps) == ["make", "show", "end"]
    assert client.job("flow/show").status().after == [{"job": steps["make"].id, "by_index": True}]


def test_a_graph_comes_from_a_file_or_from_the_agents(client, tmp_path):
    (tmp_path / "job.toml").write_text("name = 'filed'\n[[step]]\nname = 'a'\ncommand = ['echo', 'hi']\n")
    job = client.submit_graph(tmp_path / "job.toml")
    assert ([it.stdout for it in job.results()], job.status().name) == (["hi\n"], "filed")
    (result,) = client.submit(["true"], each_agent=True).results()
    assert result.step == result.agent


def test_a_bad_graph_is_refused_whole(client):
    with pytest.raises(ValueError, match="cycle: a → a"):
        client.submit_graph([kaon.Step("fine", ["true"]), kaon.Step("a", ["true"], after="a")])
    with pytest.raises(TypeError, match="timeot"):
        kaon.Step("a", ["true"], timeot=1)
    assert client.jobs() == []


def test_each_agent_names_those_that_it_leaves_out(cluster, capsys):
    with kaon.Client(cluster.access) as client:
        client.drain("b", wait=True)
        assert [result.agent for result in client.submit(["true"], each_agent=True).results()] == ["a"]
    assert "agent b is left out, because it is draining" in capsys.readouterr().err
