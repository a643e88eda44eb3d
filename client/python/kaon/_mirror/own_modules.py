"""The caller's own modules: those that come neither with Python nor from an installed package."""

import importlib
import os
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from kaon._mirror import names, sources
from kaon._mirror.manifest import Blob, OwnModule, Share, pack
from kaon._native import digest


def _spec_of(name: str, module: object) -> ModuleSpec:
    attributes = names.module_dict(module) if isinstance(module, ModuleType) else {}
    spec = ModuleSpec(name, None, origin=attributes.get("__file__"))
    if "__path__" in attributes:
        spec.submodule_search_locations = list(attributes["__path__"] or ())
    return spec


def is_own_spec(spec: ModuleSpec | None) -> bool:
    if spec is None or spec.origin in ("built-in", "frozen"):
        return False
    paths = [spec.origin] if isinstance(spec.origin, str) else list(spec.submodule_search_locations or ())
    return any(sources.is_own(spec.name, os.path.abspath(path)) for path in paths)


class OwnModules:
    """Remembers each as it was when it was first needed, until the caller reloads it."""

    def __init__(self, share: Share) -> None:
        self._share = share
        self._is_own: dict[str, tuple[object, bool]] = {}
        self._read: dict[str, tuple[object, OwnModule]] = {}
        # Calls that are on their way may need an earlier version.
        self._blobs: list[Blob] = []

    def is_own(self, name: str) -> bool:
        module, known = sys.modules.get(name), self._is_own.get(name)
        if known is None or known[0] is not module:
            if not names.is_importable(name):
                return False
            known = self._is_own[name] = (module, is_own_spec(_spec_of(name, module)))
        return known[1]

    def imported(self) -> dict[str, ModuleType]:
        """In the order in which their imports ended."""
        return {name: module for name, module in list(sys.modules.items()) if self.is_own(name)}

    def table(self) -> dict[str, OwnModule]:
        table = {name: self._of_imported(name, module) for name, module in self.imported().items()}
        # pytest, for one, puts modules under packages that don't exist.
        for name in list(table):
            while (name := name.rpartition(".")[0]) and name not in table:
                if getattr(sys.modules.get(name), "__file__", None) is None:
                    table[name] = OwnModule(None, 0, b"", [], True, 0)
        return table

    def find(self, name: str) -> OwnModule | None:
        """Also one that the caller has not imported. It imports nothing."""
        if self.is_own(name):
            return self._of_imported(name, sys.modules[name])
        spec = _find_spec(name)
        if spec is None or not is_own_spec(spec):
            return None
        content = b""
        if spec.origin is not None:
            with open(spec.origin, "rb") as opened:
                content = opened.read()
        return self._describe(spec, content, False, 0)

    def _of_imported(self, name: str, module: ModuleType) -> OwnModule:
        attributes, known = names.module_dict(module), self._read.get(name)
        if known is None or known[0] is not attributes.get("__spec__"):
            content, reloads = sources.content(name, attributes) or b"", known[1].reloads + 1 if known else 0
            own = self._describe(_spec_of(name, module), content, True, reloads)
            known = self._read[name] = (attributes.get("__spec__"), own)
        return known[1]

    def _describe(self, spec: ModuleSpec, content: bytes, is_imported: bool, reloads: int) -> OwnModule:
        file = (
            os.path.abspath(spec.origin)
            if isinstance(spec.origin, str) and not os.path.isdir(spec.origin)
            else None
        )
        locations = spec.submodule_search_locations
        folders = None if locations is None else [os.path.abspath(it) for it in locations]
        return OwnModule(
            file, digest(content), pack(content, self._share, self._blobs), folders, is_imported, reloads
        )


def is_installed(name: str) -> bool:
    """Whether the caller could import it."""
    return sys.modules.get(name) is not None or _find_spec(name) is not None


def _find_spec(name: str) -> ModuleSpec | None:
    parent, path = name.rpartition(".")[0], None
    if parent:
        spec = _spec_of(parent, sys.modules[parent]) if parent in sys.modules else _find_spec(parent)
        if spec is None or spec.submodule_search_locations is None:
            return None
        path = list(spec.submodule_search_locations)
    importlib.invalidate_caches()
    finder: Any
    for finder in list(sys.meta_path):
        try:
            if (found := finder.find_spec(name, path)) is not None:
                return found  # type: ignore[no-any-return]
        except Exception:
            # A namespace package can't be found until its parent has been imported.
            folders = [
                it
                for it in (os.path.join(it, name.rpartition(".")[2]) for it in path or ())
                if os.path.isdir(it)
            ]
            if folders:
                found = ModuleSpec(name, None)
                found.submodule_search_locations = folders
                return found
    return None
