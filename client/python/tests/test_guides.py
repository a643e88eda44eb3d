"""The Python in the README and the guides."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]


GUIDES = [f"docs/guides/{name}.md" for name in ("migrating", "values", "joblib-and-dask")]


@pytest.mark.parametrize("page", ["README.md", "docs/tutorial.md", *GUIDES])
def test_the_examples_of_a_page_run(page: str, tmp_path: Path) -> None:
    if "joblib" in page:
        pytest.importorskip("sklearn")
        pytest.importorskip("dask")
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    assert blocks
    env = os.environ | {"XDG_STATE_HOME": str(tmp_path), "KAON_ACCESS": "", "KAON_NO_LOCAL": ""}
    for block in blocks:
        (tmp_path / "example.py").write_text(block)
        subprocess.run([sys.executable, "example.py"], cwd=tmp_path, env=env, check=True, timeout=110)
