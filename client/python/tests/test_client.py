"""Command jobs."""

import json
import subprocess

import kaon
import pytest
from conftest import KAON, wait_until


@pytest.fixture
def client():
    with kaon.Client() as client:
        yield client


def test_a_result_has_the_fields_of_the_commands_json(client):
    [result] = client.submit(["sh", "-c", "echo $0; exit 3"], inputs=["a b"]).results()
    ran = subprocess.run(
        [KAON, "run", "--json", "--lines", "-", "--", "sh", "-c", "echo $0; exit 3"],
        input=b"a b",
        capture_output=True,
    )
    for field, value in json.loads(ran.stdout).items():
        assert getattr(result, field) == value or field.endswith(("_us", "_bytes", "job")), field


def test_jobs_on_a_cluster_outlive_their_client(cluster):
    with kaon.Client(cluster.access) as client:
        first = client.submit(["echo", "{index}"], count=300).id
        client.submit("echo $X{index}", shell=True, array=range(1, 6, 2), env={"X": 7}, name="odd")
    with kaon.Client(cluster.access) as client:
        assert sorted(result.stdout for result in client.job("odd").results()) == ["71\n", "73\n", "75\n"]
        assert client.job(first).wait() and client.job("last").id != first
        assert sorted(int(output.data) for output in client.job(first).logs()) == list(range(300))
        assert [(it.name, it.counts["succeeded"]) for it in client.jobs()] == [(None, 300), ("odd", 3)]


def test_a_job_can_be_watched_retried_and_forgotten(client, tmp_path):
    script = f"[ $KAON_ATTEMPT = 2 ] || exit 3; echo again; until [ -e {tmp_path}/go ]; do sleep 0.01; done"
    job = client.submit(script, shell=True)
    assert not job.wait()
    job.retry(timeout="1h")
    assert next(job.logs(follow=True)) == (0, "stdout", b"again\n")
    expected = [(job.id, 0, "running", 2, job.tasks()[0].agent)]
    assert [task[:5] for task in client.tasks()] == [task[:5] for task in job.tasks([0])] == expected
    with pytest.raises(kaon.JobError, match="has not ended"):
        job.forget()
    (tmp_path / "go").touch()
    assert [(result.state, result.attempts) for result in job.results()] == [("succeeded", 2)]
    job.forget()
    with pytest.raises(kaon.JobError, match="no job"):
        job.status()


def test_a_job_that_an_embedded_cluster_can_never_run_is_refused(client):
    with pytest.raises(kaon.JobError, match="asks for 999 cpus"):
        client.submit(["true"], cpus=999).wait()


def test_inputs_arrive_as_they_are(client, tmp_path):
    inputs = ["", "$(x)\n'", b"\xff", tmp_path, 7]
    results = sorted(
        client.submit(["printf", "%s"], inputs=inputs).results(), key=lambda result: result.index
    )
    assert [result.stdout_bytes for result in results] == [b"", b"$(x)\n'", b"\xff", bytes(tmp_path), b"7"]
    (tmp_path / "lines").write_bytes(b"\xef\xbb\xbfa\r\n\r\nb\r\n")
    assert {result.input for result in client.submit(["true"], lines=tmp_path / "lines").results()} == {
        "a",
        "b",
    }


def test_large_output_is_whole_up_to_the_limit(client):
    job = client.submit(["head", "/dev/zero", "-c"], inputs=[2**24, 2**24 + 1])
    assert {(len(it.stdout), it.index, it.stdout_truncated) for it in job.results()} == {
        (2**24, 0, False),
        (2**24, 1, True),
    }


def test_every_task_has_a_result_when_a_job_gives_up(client, tmp_path):
    job = client.submit(["false"], count=3000, max_failures=1, jobs=1)
    assert [result.state for result in job.results()] == ["failed"] + ["skipped"] * 2999
    job = client.submit(f"touch {tmp_path}/started; sleep 600", shell=True)
    wait_until((tmp_path / "started").exists)
    with pytest.raises(TimeoutError):
        job.wait(0.01)
    job.cancel()
    assert [result.state for result in job.results()] == ["canceled"]


def test_bad_input_is_refused_before_anything_runs(client):
    for command, flags, kind, words in [
        ("echo hi", {}, TypeError, "shell=True"),
        ([], {}, ValueError, "empty"),
        (["echo"], {"inputs": "abc"}, TypeError, "list"),
        (["echo"], {"inputs": ["a", "b\0"]}, ValueError, "NUL"),
        (["echo"], {"count": 1, "array": "1-2"}, ValueError, "give one"),
        (["echo"], {"lines": "/no/file"}, ValueError, "/no/file"),
        (["echo"], {"name": "last"}, ValueError, "name"),
    ]:
        with pytest.raises(kind, match=words):
            client.submit(command, **flags)


def test_results_have_their_stages_and_tasks_their_conditions(cluster):
    with kaon.Client(access=cluster.access) as client:
        [result] = client.submit('test -n "$KAON_CPUS"', shell=True, exclusive=True, on="rack!=x").results()
        assert result.state == "succeeded"
        assert list(result.stages_us)[::6] == ["submitted", "reported"]
        assert result.stages_us["exited"] - result.stages_us["spawned"] == result.run_us
        with pytest.raises(ValueError, match="rack=a"):
            client.submit(["true"], on=["rack"])


def test_a_drained_agent_runs_nothing_until_it_is_undrained():
    with kaon.Client(local=True) as client:
        assert client.submit(["true"]).wait()
        [agent] = client.agents()
        client.drain(agent.name, wait=True)
        job = client.submit(["true"])
        assert [each.state for each in client.agents()] == ["draining"]
        assert "draining" in job.status().note
        client.undrain(agent.name)
        assert job.wait()
        with pytest.raises(kaon.KaonError, match="no agent is named nobody"):
            client.drain("nobody")
