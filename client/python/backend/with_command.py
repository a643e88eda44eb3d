"""The build backend: maturin's, with the `kaon` command in the wheel beside the module.

KAON_PROFILE names a cargo profile other than `release` for both.
"""

import json
import os
import shutil
import subprocess
from collections.abc import Mapping
from pathlib import Path

import maturin
from maturin import get_requires_for_build_editable, get_requires_for_build_wheel

__all__ = [
    "build_editable",
    "build_wheel",
    "get_requires_for_build_editable",
    "get_requires_for_build_wheel",
]

Settings = Mapping[str, object] | None


def build_wheel(
    wheel_directory: str, config_settings: Settings = None, metadata_directory: str | None = None
) -> str:
    return str(maturin.build_wheel(wheel_directory, _add_command(config_settings), metadata_directory))


def build_editable(
    wheel_directory: str, config_settings: Settings = None, metadata_directory: str | None = None
) -> str:
    return str(maturin.build_editable(wheel_directory, _add_command(config_settings), metadata_directory))


def _add_command(settings: Settings) -> Settings:
    if shutil.which("cargo") is None:
        raise SystemExit("error: building kaon needs Rust 1.91 or later; install it with rustup")
    profile = ["--profile", os.environ.get("KAON_PROFILE", "release")]
    build = ["cargo", "build", "--locked", "--package", "kaon", "--message-format", "json-render-diagnostics"]
    lines = subprocess.run([*build, *profile], stdout=subprocess.PIPE, check=True).stdout.splitlines()
    [program] = filter(None, (json.loads(line).get("executable") for line in lines))
    scripts = Path("build/data/scripts")
    scripts.mkdir(parents=True, exist_ok=True)
    shutil.copy(program, scripts / "kaon")
    return {**(settings or {}), "maturin.build-args": [*maturin.get_maturin_pep517_args(settings), *profile]}
