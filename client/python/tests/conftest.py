"""The tests run against the installed package, and the `kaon` command that came with it."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import kaon
import pytest

KAON = str(Path(sys.executable).with_name("kaon"))

# A shell starts a background job with SIGINT ignored, and the scripts would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


def wait_until(check):
    while not check():
        time.sleep(0.005)


@pytest.fixture(autouse=True)
def no_configured_cluster(monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", "/nonexistent")
    monkeypatch.delenv("KAON_ACCESS", raising=False)
    monkeypatch.delenv("KAON_NO_LOCAL", raising=False)


@pytest.fixture
def pool():
    with kaon.Executor(2) as pool:
        yield pool


@pytest.fixture
def single():
    with kaon.Executor(1) as pool:
        yield pool


class Gate:
    """A call that runs until the test lets it end."""

    def __init__(self, folder):
        self.started, self.opened = folder / "started", folder / "opened"

    def hold(self, pool):
        def block(started, opened):
            started.touch()
            while not opened.exists():
                time.sleep(0.005)
            return "passed"

        future = pool.submit(block, self.started, self.opened)
        wait_until(self.started.exists)
        return future

    def open(self):
        self.opened.touch()


@pytest.fixture
def gate(tmp_path):
    gate = Gate(tmp_path)
    yield gate
    gate.open()


@pytest.fixture
def script(tmp_path):
    """Starts Python source as a program in a folder of its own."""
    started = []

    def start(source):
        (tmp_path / "main.py").write_text(textwrap.dedent(source))
        command = [sys.executable, "-u", tmp_path / "main.py"]
        started.append(
            subprocess.Popen(command, cwd="/", stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
        )
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.communicate()


@pytest.fixture
def run_script(script):
    def run(source):
        process = script(source)
        stdout, stderr = process.communicate()
        assert process.returncode == 0, stderr
        return stdout, stderr

    return run


class Cluster:
    """A master and two agents of one cpu. Its access file leads over TLS."""

    def __init__(self, folder):
        self.access, state = folder / "remote.toml", folder / "state"
        self.state = state
        common = ["--state-dir", state, "--listen", "127.0.0.1:0", "--http", "127.0.0.1:0"]
        self.master = subprocess.Popen([KAON, "master", *common])
        wait_until((state / "access.toml").exists)
        lines = (state / "access.toml").read_text().splitlines(keepends=True)
        self.access.write_text("".join(line for line in lines if not line.startswith("local_uid")))
        self._agent = [KAON, "agent", *common, "--access", state / "agent.toml", "--cpus", "1", "--name"]
        self.agents = [subprocess.Popen([*self._agent, name]) for name in "ab"]

    def add_agent(self, name, *flags):
        self.agents.append(subprocess.Popen([*self._agent, name, *flags]))
        wait_until(lambda: self.agents_up() == len(self.agents))
        return self.agents[-1]

    def agents_up(self):
        listed = subprocess.check_output([KAON, "agents", "--json", "--access", self.access])
        return sum(json.loads(line)["state"] == "up" for line in listed.splitlines())


@pytest.fixture
def cluster(tmp_path):
    cluster = Cluster(tmp_path)
    try:
        wait_until(lambda: cluster.agents_up() == 2)
        yield cluster
    finally:
        for process in [*cluster.agents, cluster.master]:
            process.kill()
            process.wait()


def is_alive(pid):
    return os.path.exists(f"/proc/{pid}")


def stored_bytes(agent_pid):
    """The memory of an agent's store of values, with its spare files."""
    sizes = {}
    for path in Path(f"/proc/{agent_pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            if "kaon-value" in os.readlink(path):
                found = path.stat()
                sizes[found.st_ino] = found.st_size
    return sum(sizes.values())
