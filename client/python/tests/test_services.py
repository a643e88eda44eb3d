"""Services and images."""

import hashlib
import io
import json
import subprocess
import tarfile

import kaon
import pytest
from conftest import KAON, wait_until

FAST_CHECKS = {"health_command": "true", "health_interval": 0.02}


def tar(files):
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w") as archive:
        for name, content in files.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content))
    return packed.getvalue()


def test_a_service_outlives_its_client_and_has_the_fields_of_the_commands_json(cluster):
    with kaon.Client(cluster.access) as client:
        script = "echo $WHO $PORT0; exec sleep 600"
        web = client.start_service(
            "web", script, shell=True, instances=2, ports=1, env={"WHO": 7}, **FAST_CHECKS
        )
        assert web.wait()
    with kaon.Client(cluster.access) as client:
        web = client.service("web")
        status = web.status()
        printed = subprocess.check_output(
            [KAON, "service", "status", "web", "--json", "--access", cluster.access]
        )
        assert json.loads(printed) == {**status._asdict(), "members": [it._asdict() for it in status.members]}
        lines = [(it.index, "stdout", b"7 %d\n" % it.ports[0]) for it in status.members]
        wait_until(lambda: list(web.logs()) == lines)
        assert [(it.name, it.running) for it in client.services()] == [("web", 2)]


def test_a_service_can_be_scaled_updated_stopped_and_removed(tmp_path):
    (tmp_path / "web.toml").write_text("name = 'web'\ncommand = ['false']\n")
    with kaon.Client() as client:
        web = client.start_service("web", ["sleep", 600], **FAST_CHECKS)
        web.scale(3)
        assert web.wait() and web.status().running == 3
        web.restart()
        assert web.wait() and web.status().version == 2
        web.stop()
        assert web.wait() and web.status().state == "stopped"
        assert client.start_service("web").wait() and web.status().running == 3
        assert not client.apply_service(tmp_path / "web.toml").wait() and web.status().note
        web.remove()
        with pytest.raises(kaon.JobError, match="web"):
            web.status()


def test_a_service_is_found_planned_rolled_back_and_tailed(cluster, tmp_path):
    file = tmp_path / "found.toml"
    file.write_text("name = 'found'\ncommand = ['sleep', '600']\nports = 2\n[[health]]\ncommand = 'true'\n")
    with kaon.Client(cluster.access) as client:
        web = client.start_service("found", "seq 3; exec sleep 600", shell=True, ports=2, **FAST_CHECKS)
        assert web.wait()
        wait_until(lambda: list(web.logs(tail=2)) == [(0, "stdout", b"2\n3\n")])
        [address], [member] = web.addresses(1), web.status().members
        assert (str(address), address.ports) == (f"{address.host}:{member.ports[1]}", member.ports)
        with kaon.Executor(access=cluster.access) as pool:
            assert pool.submit(kaon.service_addresses, "found", 1).result() == [address]

        plan = client.plan_service(file)
        assert (plan.action, plan.changes, web.status().version) == ("update", ["command", "health"], 1)
        with pytest.raises(kaon.JobError, match="no earlier definition"):
            web.rollback()
        assert client.apply_service(file).wait()
        web.rollback()
        assert web.wait() and "seq 3" in web.status().command
        web.remove()


def test_a_wait_that_times_out_says_why():
    with kaon.Client() as client:
        web = client.start_service("web", "exit 3", shell=True, backoff="1h")
        wait_until(lambda: any(member.message for member in web.status().members))
        with pytest.raises(TimeoutError, match="code 3"):
            web.wait(0)


@pytest.mark.parametrize(
    ("keywords", "hint"),
    [
        ({"health_tcp": True}, "no port"),
        ({"health_interval": 1}, "no check"),
        ({"backoff": "soon"}, "backoff can't be"),
        ({"instances": -1}, "instances can't be"),
        ({"volumes": ["/a:/b"]}, "no image"),
        ({"image": "app", "volumes": ["/a"]}, "SRC:DST"),
        ({"publish": 70000}, "from 1 to 65535"),
        ({"publish": [22, "8080:80", "8080:81"]}, "published twice"),
        ({"publish": "80", "network": "host"}, "no port to publish"),
    ],
)
def test_a_bad_description_is_a_value_error(keywords, hint):
    with kaon.Client() as client, pytest.raises(ValueError, match=hint):
        client.start_service("web", ["true"], **keywords)


def test_a_task_gets_its_ports():
    with kaon.Client() as client:
        [result] = client.submit("echo $PORT0 $PORT1", shell=True, ports=2).results()
    assert len(set(map(int, result.stdout.split()))) == 2


def test_images_are_imported_listed_and_removed(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    layer = tar({"greeting": b"hello"})
    rootfs = {"type": "layers", "diff_ids": [f"sha256:{hashlib.sha256(layer).hexdigest()}"]}
    config = json.dumps({"os": "linux", "rootfs": rootfs}).encode()
    listing = json.dumps([{"Config": "config.json", "Layers": ["layer.tar"]}]).encode()
    (tmp_path / "app.tar").write_bytes(
        tar({"layer.tar": layer, "config.json": config, "manifest.json": listing})
    )
    (tmp_path / "bad.tar").write_bytes(layer)
    with kaon.Client() as client:
        image = client.import_image(tmp_path / "app.tar", "app")
        assert image[:3] == ("app:latest", f"sha256:{hashlib.sha256(config).hexdigest()}", 1)
        with pytest.raises(ValueError, match="bad.tar"):
            client.import_image(tmp_path / "bad.tar", "bad")
    with kaon.Client() as client:
        assert client.images() == [image]
        client.remove_image("app")
        with pytest.raises(kaon.JobError, match="app:latest"):
            client.remove_image("app")


def test_a_service_takes_files_cores_and_a_priority(cluster, tmp_path):
    (tmp_path / "word").write_text("hello\n")
    with kaon.Client(cluster.access) as client:
        options = {"send": tmp_path / "word", "exclusive": True, "priority": 3}
        web = client.start_service("web", "cat word; exec sleep 600", shell=True, **options, **FAST_CHECKS)
        assert web.wait() and web.status().cpus == 1
        wait_until(lambda: list(web.logs()) == [(0, "stdout", b"hello\n")])


def test_exec_runs_inside_an_instance_or_a_task(cluster):
    with kaon.Client(cluster.access) as client:
        service = client.start_service("inside", ["sleep", 600], cpus=0.1, env={"WHO": 7}, **FAST_CHECKS)
        assert service.wait()
        ran = service.exec(0, "echo $WHO >&2; cat; kill -9 $$", input=b"x" * 300_000)
        assert (ran.returncode, ran.stdout, ran.stderr) == (-9, b"x" * 300_000, b"7\n")
        service.remove()
        job = client.submit(["sleep", 600], cpus=0.1)
        wait_until(lambda: any(task.rss_bytes for task in job.tasks()))
        assert job.exec(0, ["echo", 1.5]).stdout == b"1.5\n"
        with pytest.raises(kaon.JobError, match="no-such-program"):
            job.exec(0, ["no-such-program"])
        job.cancel()
