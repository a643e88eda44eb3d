"""The code of the caller's own modules, as the caller imported it. Their files may have changed since."""

import contextlib
import functools
import importlib.util
import os
import sys
import time
from types import CodeType, FunctionType
from typing import Any

from kaon._mirror import usage

_LIBRARY = os.path.dirname(os.__file__) + os.sep
_INSTALLED = (f"{os.sep}site-packages{os.sep}", f"{os.sep}dist-packages{os.sep}")

# By the name of each module: its spec, which a reload replaces, and its content.
_known: dict[str, tuple[object, bytes | None]] = {}


def is_own(name: str, path: str) -> bool:
    """Whether a module comes neither with Python nor from an installed package."""
    top = name.partition(".")[0]
    if top == "kaon" or path.startswith(_LIBRARY) or any(part in path for part in _INSTALLED):
        return False
    folder, found, _ = path.rpartition(os.sep + top)
    try:
        os.stat(path)
    except OSError as error:
        if isinstance(error, NotADirectoryError):
            # It is in an archive.
            return False
    return not (found and _has_installed(folder, top))


def content(name: str, attributes: dict[str, Any]) -> bytes | None:
    """An imported module's source or bytecode, or None if both are gone. It is empty unless the module is
    own."""
    known = _known.get(name)
    if known is None or known[0] is not attributes.get("__spec__"):
        file = attributes.get("__file__")
        is_wanted = isinstance(file, str) and is_own(name, os.path.abspath(file))
        known = _known[name] = (
            attributes.get("__spec__"),
            _read(str(file), attributes) if is_wanted else b"",
        )
    return known[1]


def set_content(name: str, spec: object, content: bytes) -> None:
    """For an executor, whose own modules are the caller's whatever its files hold."""
    _known[name] = (spec, content)


@functools.lru_cache(1024)
def _has_installed(folder: str, top: str) -> bool:
    """Whether a package is in a folder because of `pip install --target`."""
    with contextlib.suppress(OSError):
        for entry in (it for it in os.listdir(folder) if it.endswith(".dist-info")):
            with contextlib.suppress(OSError), open(f"{folder}/{entry}/RECORD", errors="replace") as lines:
                if any(line.startswith((f"{top}/", f"{top}.")) for line in lines):
                    return True
    return False


def _read(file: str, attributes: dict[str, Any]) -> bytes | None:
    try:
        with open(file, "rb") as opened:
            source, status = opened.read(), os.fstat(opened.fileno())
    except IsADirectoryError:
        return b""
    except OSError:
        return _imported_bytecode(file, None, attributes)
    if not file.endswith(".py") or status.st_ctime < _started_at():
        return source
    return _imported_bytecode(file, status, attributes) or (source if _matches(source, attributes) else None)


def _imported_bytecode(file: str, source: os.stat_result | None, attributes: dict[str, Any]) -> bytes | None:
    """An import brings the cache up to date, so a cache that is out of date holds what was imported."""
    if sys.dont_write_bytecode or type(attributes.get("__loader__")).__name__ != "SourceFileLoader":
        return None
    try:
        with open(cache := importlib.util.cache_from_source(file), "rb") as opened:
            bytecode = opened.read()
    except OSError:
        return None
    stamp = (
        b""
        if source is None
        else b"".join(
            (it & 0xFFFFFFFF).to_bytes(4, "little") for it in (int(source.st_mtime), source.st_size)
        )
    )
    is_usable = bytecode.startswith(importlib.util.MAGIC_NUMBER + bytes(4)) and os.access(
        os.path.dirname(cache), os.W_OK
    )
    return bytecode if is_usable and bytecode[8:16] != stamp else None


def _matches(source: bytes, attributes: dict[str, Any]) -> bool:
    """Whether a module's functions and constants are those of this source."""
    if type(attributes.get("__loader__")).__name__ != "SourceFileLoader":
        return True
    import ast

    try:
        tree = ast.parse(source)
        whole = compile(tree, attributes["__file__"], "exec", dont_inherit=True)
    except (SyntaxError, ValueError):
        return False
    values = list(attributes.values())
    values += (it for kind in values[:] if issubclass(type(kind), type) for it in vars(kind).values())
    live = (it.__code__ for it in values if type(it) is FunctionType)
    compiled: set[CodeType] = set(usage.with_nested(whole))
    if any(code.co_filename == whole.co_filename and code not in compiled for code in live):
        return False
    assigned = [it.id for it in ast.walk(tree) if isinstance(it, ast.Name) and isinstance(it.ctx, ast.Store)]
    for statement in tree.body:
        match statement:
            case ast.Assign([ast.Name(name)], ast.Constant(value)) if assigned.count(name) == 1:
                if type(found := attributes.get(name)) is not type(value) or found != value:
                    return False
    return True


@functools.cache
def _started_at() -> float:
    """A little before this process did."""
    try:
        with open("/proc/self/stat", "rb") as status:
            ticks = int(status.read().rpartition(b")")[2].split()[19])
    except OSError:
        return 0.0
    return time.time() - time.clock_gettime(time.CLOCK_BOOTTIME) + ticks / os.sysconf("SC_CLK_TCK") - 0.02
