"""The tests drive the `chromium` on the PATH against a real cluster, from the `kaon` on the PATH."""

import json
import os
import re
import shutil
import signal
import subprocess
import time

import pytest
from pages import sign_in
from playwright.sync_api import expect, sync_playwright

FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]

expect.set_options(timeout=30_000)


def program(name):
    if path := shutil.which(name):
        return path
    (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {name} on the PATH; ./test provides it")


def wait_for(check):
    while not (found := check()):
        time.sleep(0.01)
    return found


class Cluster:
    """A master, and an agent of four cpus."""

    def __init__(self, folder):
        self.program, self.folder, self.processes = program("kaon"), folder, []

    def start(self, has_tls):
        # On loopback alone, the master speaks plain HTTP.
        self.master, log = self.spawn("master", "--http", "0.0.0.0:0" if has_tls else "127.0.0.1:0")
        self.port = int(wait_for(lambda: re.search(r"http=\S+:(\d+)\s", log.read_text()))[1])
        self.url = f"{'https' if has_tls else 'http'}://127.0.0.1:{self.port}"
        self.add_agent("node-1")

    def add_agent(self, name, *flags):
        access = ["--access", self.folder / "agent.toml", "--http", "127.0.0.1:0"]
        self.spawn("agent", *access, "--cpus", "4", "--name", name, *flags, folder=self.folder / name)
        wait_for(lambda: f'"{name}"' in self.kaon("agents", "--json"))

    def spawn(self, role, *flags, folder=None):
        log = self.folder / f"{len(self.processes)}-{role}.log"
        common = ["--state-dir", folder or self.folder, "--listen", "127.0.0.1:0"]
        with log.open("w") as file:
            self.processes.append(subprocess.Popen([self.program, role, *common, *flags], stderr=file))
        return self.processes[-1], log

    def run(self, *args):
        """Starts a `kaon run`, and doesn't wait for it."""
        self.processes.append(
            subprocess.Popen([self.program, "run", *args], env=self.env(), stdin=subprocess.DEVNULL)
        )
        return self.processes[-1]

    def env(self):
        return {**os.environ, "KAON_ACCESS": str(self.folder / "access.toml")}

    def add_user(self, name, role="user"):
        """Returns their token."""
        return re.search(r'token = "(.*)"', self.kaon("token", "create", name, "--role", role))[1]

    def token(self, file="access.toml"):
        return re.search(r'^token = "(.*)"', (self.folder / file).read_text(), re.MULTILINE)[1]

    def kaon(self, *args):
        ran = subprocess.run([self.program, *args], env=self.env(), capture_output=True, text=True)
        assert ran.returncode in (0, 1), ran.stderr
        return ran.stdout.strip()

    def submit(self, script, *flags):
        return self.kaon("submit", *flags, "--shell", "--", script)

    def finish(self, script, *flags):
        job = self.submit(script, *flags)
        self.kaon("wait", job)
        return job

    def state(self, job):
        return json.loads(self.kaon("status", job, "--json"))["state"]


@pytest.fixture
def cluster(tmp_path, request):
    cluster = Cluster(tmp_path)
    try:
        cluster.start(has_tls=getattr(request, "param", None) == "tls")
        yield cluster
    finally:
        for process in reversed(cluster.processes):
            process.send_signal(signal.SIGCONT)
            process.terminate()
            process.wait()


@pytest.fixture(scope="session")
def browser():
    path = program("chromium")
    with sync_playwright() as playwright:
        # Chromium's sandbox refuses to start as root.
        yield playwright.chromium.launch(executable_path=path, args=FLAGS, chromium_sandbox=os.geteuid() != 0)


@pytest.fixture
def visitor(browser, cluster):
    """The sign-in page. Its test fails if a script throws, breaks the policy, or sends a URL astray."""
    context = browser.new_context(ignore_https_errors=True)
    page, faults, urls = context.new_page(), [], []
    page.on("pageerror", lambda error: faults.append(error))
    page.on("console", lambda line: "Content Security Policy" in line.text and faults.append(line.text))
    page.on("request", lambda request: urls.append(request.url))
    page.goto(cluster.url)
    yield page
    urls.append(page.url)
    context.close()
    assert faults == []
    assert [url for url in urls if not url.startswith(cluster.url) or cluster.token() in url] == []


@pytest.fixture
def page(visitor, cluster):
    sign_in(visitor, cluster.token())
    return visitor
