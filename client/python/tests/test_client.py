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


@pytest.mark.parametrize("direct", [False, True])
def test_jobs_run_side_by_side_and_keep_their_results(cluster, direct):
    with kaon.Client(cluster.access) as client:
        first = client.submit(["echo", "{index}"], count=300, direct=direct)
        second = client.submit(
            "echo $X{index}", shell=True, array=range(1, 6, 2), env={"X": "n"}, direct=direct
        )
    assert sorted(result.stdout for result in second.results()) == ["n1\n", "n3\n", "n5\n"]
    assert first.wait() and sorted(int(result.stdout) for result in first.results()) == list(range(300))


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
        (["echo"], {"lines": "/no/file"}, FileNotFoundError, "/no/file"),
    ]:
        with pytest.raises(kind, match=words):
            client.submit(command, **flags)
