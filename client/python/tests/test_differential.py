"""With one worker, a script prints the same on kaon as on `ProcessPoolExecutor` with `fork`."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import generated
import pytest

FOLDER = Path(__file__).with_name("differential")
SCRIPTS = sorted(path.stem for path in FOLDER.glob("*.py") if path.stem != "pools")
# KAON_SCRIPT_SEEDS=100..500 tries others.
SEEDS = range(*map(int, os.environ.get("KAON_SCRIPT_SEEDS", "0..12").split("..")))


def compare(folder, *arguments, stdin=None, **variables):
    def run(pool):
        (folder / pool).mkdir()
        return subprocess.run(
            [sys.executable, "-B", *arguments],
            cwd=folder / pool,
            env=os.environ | {"POOL": pool, "PYTHONPATH": f"{FOLDER}:{folder}", **variables},
            input=stdin,
            capture_output=True,
            text=True,
            timeout=100,
        )

    with ThreadPoolExecutor() as threads:
        wanted, found = threads.map(run, ["standard", "kaon"])
    assert wanted.stdout and "Traceback" not in wanted.stderr, wanted.stderr
    assert found.stdout.splitlines() == wanted.stdout.splitlines(), found.stderr
    assert found.returncode == wanted.returncode and "Traceback" not in found.stderr, found.stderr


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_script_prints_the_same(name, tmp_path):
    if name == "syntax_3_14" and sys.version_info < (3, 14):
        pytest.skip("it needs Python 3.14")
    if name == "data_science":
        pytest.importorskip("sklearn")
    compare(tmp_path, FOLDER / f"{name}.py", "an-argument")


@pytest.mark.parametrize("seed", SEEDS)
def test_a_generated_script_prints_the_same(seed, tmp_path):
    (tmp_path / "script.py").write_text(generated.script(seed))
    compare(tmp_path, tmp_path / "script.py")


PROGRAM = """
import sys, warnings
from pools import show_all
class Thing:
    size = 2
def flags():
    assert False
    return Thing().size, sys.flags.optimize, sys.flags.dev_mode, sys._xoptions, __package__, sys.argv[1:]
def warns():
    warnings.warn("no", stacklevel=1)
def hashes():
    return hash("a"), list({"a", "b", "c", "d"})
show_all(flags, warns, hashes)
"""


@pytest.mark.parametrize(
    "arguments",
    [
        ["-c", PROGRAM, "x"],
        ["-", "x"],
        ["-O", "-Werror::UserWarning", "-Xutf8", "-Xmine=1", "-m", "package.program"],
    ],
    ids=["a command", "stdin", "a module, with flags"],
)
def test_each_way_to_start_python_prints_the_same(arguments, tmp_path):
    (tmp_path / "package").mkdir()
    (tmp_path / "package/program.py").write_text(PROGRAM)
    compare(tmp_path, *arguments, stdin=PROGRAM, PYTHONHASHSEED="5")
