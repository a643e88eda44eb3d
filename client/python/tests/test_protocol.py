"""docs/reference/protocol.md is enough to write a client from."""

import os
import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[3]


def test_the_example_client_runs_tasks_on_a_real_cluster(cluster, tmp_path):
    flatc = [os.environ.get("FLATC", "flatc"), "--python", "--gen-object-api", "--gen-onefile"]
    subprocess.run([*flatc, "-o", tmp_path, ROOT / "schema/kaon.fbs"], check=True)
    example = [sys.executable, ROOT / "examples/direct_client.py", cluster.access, "3"]
    # Together they write more than a lease's window.
    command = ["sh", "-c", "echo task $KAON_INDEX >&2; head -c 300000 /dev/zero"]
    ran = subprocess.run([*example, *command], env={"PYTHONPATH": tmp_path}, capture_output=True)
    assert (ran.stderr, ran.stdout, ran.returncode) == (b"task 0\ntask 1\ntask 2\n", bytes(900_000), 0)


def test_the_document_describes_every_message():
    [body] = re.findall(r"union Body \{(.*?)\}", (ROOT / "schema/kaon.fbs").read_text(), re.DOTALL)
    described = re.findall(r"^\| `(\w+)` \|", (ROOT / "docs/reference/protocol.md").read_text(), re.MULTILINE)
    assert set(re.findall(r"\w+", body)) - set(described) == set()
