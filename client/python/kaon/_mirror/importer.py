"""Imports in an executor. A module of the caller's own is the caller's version, whatever the agent has."""

import contextlib
import functools
import importlib.util
import linecache
import marshal
import os
import pickle
import sys
from collections.abc import Callable, Sequence
from importlib import machinery
from importlib.machinery import ModuleSpec
from types import CodeType, ModuleType
from typing import Any

from kaon._mirror import logs, own_modules, registries, sources
from kaon._mirror.manifest import Ask, Fetch, OwnModule, Payload, Question, unpack
from kaon._native import digest

Muted = Callable[[], contextlib.AbstractContextManager[None]]


class Importer:
    """A finder, for the front of `sys.meta_path`."""

    def __init__(self, fetch: Fetch, ask: Ask, muted: Muted) -> None:
        self._fetch, self._ask, self._muted = fetch, ask, muted
        self._table: dict[str, OwnModule] = {}
        self._table_payload: Payload | None = None
        self._imported: dict[str, OwnModule] = {}
        self._hooks: dict[str, list[Callable[[], None]]] = {}
        self._finding: set[str] = set()

    def after_import(self, name: str, hook: Callable[[], None]) -> None:
        """Imports nothing, so a setting costs nothing until a call needs its module."""
        if name in sys.modules:
            hook()
        else:
            self._hooks.setdefault(name, []).append(hook)

    def update(self, table: Payload) -> bool:
        """Reloads what the caller has reloaded, and returns whether there was any."""
        if table == self._table_payload:
            return False
        self._table, self._table_payload = pickle.loads(unpack(table, self._fetch)), table
        stale = [name for name, own in self._table.items() if _is_stale(self._imported.get(name), own)]
        for name in stale:
            if name in sys.modules:
                importlib.reload(sys.modules[name])
        return bool(stale)

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name in self._finding:
            return None
        self._finding.add(name)
        try:
            local = self._find_locally(name, path, target)
            own = self._table.get(name) or (
                self._ask(Question.MODULE, name) if self._may_be_own(name, local) else None
            )
        finally:
            self._finding.discard(name)
        if own is not None:
            return self._own_spec(name, own, local)
        if local is not None and local.loader is not None and name in self._hooks:
            local.loader = _Wrapped(local, functools.partial(self._run_with_hooks, name))  # type: ignore[assignment]
        return local

    def _find_locally(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None
    ) -> ModuleSpec | None:
        finders = (it for it in sys.meta_path if it is not self and hasattr(it, "find_spec"))
        return next(filter(None, (finder.find_spec(name, path, target) for finder in finders)), None)

    def _may_be_own(self, name: str, local: ModuleSpec | None) -> bool:
        if parent := name.rpartition(".")[0]:
            return parent in self._imported
        return name not in sys.stdlib_module_names if local is None else own_modules.is_own_spec(local)

    def _own_spec(self, name: str, own: OwnModule, local: ModuleSpec | None) -> ModuleSpec:
        # `send` puts a copy among the files that it may read.
        nearby = [local.origin] if local is not None and local.has_location and local.origin else []
        found = ((it, _read(it)) for it in dict.fromkeys([*nearby, own.file]) if it is not None)
        file, content = next(
            (it for it in found if it[1] is not None and digest(it[1]) == own.digest), (None, None)
        )
        loader: Any = None if file is None else _loader_of(file)(name, file)
        if content is None:
            content = bytes(unpack(own.content, self._fetch))
            if own.file is not None and own.file.endswith(".py"):
                file, loader = own.file, _SentSource(name, own.file, content)
            elif own.file is not None:
                file = _write_temporary(own.file, content)
                loader = _loader_of(file)(name, file)
        spec = ModuleSpec(name, loader, origin=file)
        spec.has_location = file is not None
        if own.locations is not None:
            is_nearby = local is not None and (file is None or file in nearby)
            folders = list(local.submodule_search_locations or ()) if local is not None and is_nearby else []
            spec.submodule_search_locations = folders or own.locations
        if loader is not None:
            spec.loader = _Wrapped(spec, functools.partial(self._run_own, own))  # type: ignore[assignment]
        self._imported[name] = own
        sources.set_content(name, spec, content)
        return spec

    def _run_own(self, own: OwnModule, run: Callable[[], None], module: ModuleType) -> None:
        with contextlib.ExitStack() as stack:
            if own.is_imported:
                # The caller has seen what it prints and logs.
                stack.enter_context(self._muted())
                stack.enter_context(logs.keeping_levels())
            run()
        registries.remember(module)

    def _run_with_hooks(self, name: str, run: Callable[[], None], _module: ModuleType) -> None:
        run()
        for hook in self._hooks.pop(name, ()):
            hook()


def _is_stale(imported: OwnModule | None, own: OwnModule) -> bool:
    return imported is not None and (imported.digest, imported.reloads) != (own.digest, own.reloads)


def _read(file: str) -> bytes | None:
    with contextlib.suppress(OSError), open(file, "rb") as opened:
        return opened.read()
    return None


def _loader_of(file: str) -> Any:
    if file.endswith(tuple(machinery.EXTENSION_SUFFIXES)):
        return machinery.ExtensionFileLoader
    return machinery.SourcelessFileLoader if file.endswith(".pyc") else _LocalSource


def _write_temporary(name: str, content: bytes) -> str:
    import shutil
    import tempfile
    from multiprocessing.util import Finalize

    folder = tempfile.mkdtemp(prefix="kaon-module-")
    # An executor may skip `atexit` functions.
    Finalize(None, shutil.rmtree, (folder,), {"ignore_errors": True}, exitpriority=0)
    with open(file := os.path.join(folder, os.path.basename(name)), "wb") as opened:
        opened.write(content)
    return file


class _LocalSource(machinery.SourceFileLoader):
    def get_code(self, fullname: str) -> CodeType | None:
        """Python knows cached bytecode by its source's size and time in whole seconds, which old code may
        share."""
        with contextlib.suppress(OSError):
            if (
                os.stat(importlib.util.cache_from_source(self.path)).st_mtime_ns
                < os.stat(self.path).st_ctime_ns
            ):
                return self.source_to_code(self.get_data(self.path), self.path)
        return super().get_code(fullname)


class _SentSource(machinery.SourceFileLoader):
    """It may be bytecode, if the caller's file has changed since its import."""

    def __init__(self, name: str, file: str, content: bytes) -> None:
        super().__init__(name, file)
        self._content = content

    def get_code(self, fullname: str) -> CodeType:
        if self._content.startswith(importlib.util.MAGIC_NUMBER):
            return marshal.loads(self._content[16:])  # type: ignore[no-any-return]
        text = importlib.util.decode_source(self._content)
        linecache.cache[self.path] = (len(text), None, [f"{it}\n" for it in text.split("\n")], self.path)
        return self.source_to_code(self._content, self.path)


class _Wrapped:
    """Takes a loader's place until the module runs."""

    def __init__(self, spec: ModuleSpec, around: Callable[[Callable[[], None], ModuleType], None]) -> None:
        self._spec, self._around = spec, around
        self._loader: Any = spec.loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        self._spec.loader = module.__loader__ = self._loader
        self._around(lambda: self._loader.exec_module(module), module)
