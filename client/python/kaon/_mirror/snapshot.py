"""Tells cheaply whether an object has changed in place.

Containers and plain instances are *transparent*: they are unchanged while they refer to the same objects,
which the native half checks. Any other object that can change is *opaque*, and is pickled to a hash.
"""

import collections
import enum
import functools
import gc
import io
import pickle
import types
from collections.abc import Callable
from typing import Any

from kaon._mirror import classes, definitions, inherited, names, reducers
from kaon._native import Watch, digest

MOST_TYPES = 4096
ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes})
ATOM_IDS = frozenset(map(id, ATOMS))
PICKLING_HOOKS = ("__reduce__", "__reduce_ex__", "__getstate__", "__getnewargs__", "__getnewargs_ex__")

_TRANSPARENT_BASES = frozenset(
    {
        *(object, dict, list, set, frozenset, tuple, property, classmethod, staticmethod, functools.partial),
        *(collections.deque, collections.OrderedDict, collections.defaultdict),
        *(types.SimpleNamespace, types.MethodType, types.MappingProxyType, types.CellType),
    }
)
_FIXED_MODULES = frozenset(
    {"typing", "annotationlib", "pathlib", "fractions", "uuid", "ipaddress", "pyarrow"}
)
_FIXED_NAMES = frozenset(
    {"SchemaValidator", "SchemaSerializer", "ufunc", "slice", "ellipsis", "_tuplegetter"}
)


class Nature(enum.Enum):
    # It can't change, and its identity means nothing.
    FIXED = enum.auto()
    # It stands for something outside of it.
    HANDLE = enum.auto()
    TRANSPARENT = enum.auto()
    OPAQUE = enum.auto()


_natures: dict[int, tuple[Nature, type]] = {}


def nature_of(kind: type) -> Nature:
    known = _natures.get(id(kind))
    if known is None:
        if len(_natures) > MOST_TYPES:
            _natures.clear()
        known = _natures[id(kind)] = (_find_nature(kind), kind)
    return known[0]


def hook_owners(kind: type) -> list[type]:
    """Those of its bases, written in Python, that have a say in how it is pickled."""
    python = (base for base in kind.__mro__ if not names.is_native(base))
    return [base for base in python if any(hook in base.__dict__ for hook in PICKLING_HOOKS)]


def _find_nature(kind: type) -> Nature:
    if kind is types.CellType:
        return Nature.TRANSPARENT
    if definitions.shape_of_type(kind) or issubclass(kind, types.ModuleType):
        return Nature.FIXED
    if inherited.handle_reducer(kind):
        return Nature.HANDLE
    if str(kind.__module__).partition(".")[0] in _FIXED_MODULES or kind.__name__ in _FIXED_NAMES:
        return Nature.FIXED
    base = classes.native_base(kind)
    if kind is types.BuiltinMethodType or base in _TRANSPARENT_BASES:
        is_weak = kind.__module__ in ("weakref", "_weakrefset")
        foreign = [
            it for it in hook_owners(kind) if it.__module__ != "collections" and not definitions.shape_of(it)
        ]
        return Nature.OPAQUE if foreign or is_weak else Nature.TRANSPARENT
    is_value = base.__hash__ not in (None, object.__hash__) and not inherited.value_reducer(kind)
    if is_value and kind is not base and kind.__dictoffset__ and base in ATOMS:
        return Nature.TRANSPARENT
    return Nature.FIXED if is_value or base.__name__.endswith("_descriptor") else Nature.OPAQUE


class Snapshot:
    """The objects that can be reached from a root, as they are now.

    `is_boundary` is asked about each, and returns whether it is someone else's to watch.
    """

    def __init__(self, root: object, is_boundary: Callable[[object], bool] = lambda _: False) -> None:
        # Those whose identity matters, from the root on.
        self.members: list[object] = []
        self._watched: list[object] = []
        self._opaque: list[object] = []
        self._boundary: set[int] = set()
        self._walk(root, is_boundary)
        self.is_transparent = not self._opaque
        self.is_fixed = not self._opaque and not self._watched
        checks = [_Fingerprint(self._opaque, self._boundary).holds] if self._opaque else []
        self.watch = Watch(self._watched, checks=checks)

    def _walk(self, root: object, is_boundary: Callable[[object], bool]) -> None:
        seen, level = {id(root)}, [root]
        while level:
            holders: list[Any] = []
            for value in level:
                if value is not root and is_boundary(value):
                    self._boundary.add(id(value))
                else:
                    self._visit(value, holders, seen)
            level = []
            for value in gc.get_referents(*holders):
                if id(type(value)) not in ATOM_IDS and id(value) not in seen:
                    seen.add(id(value))
                    level.append(value)

    def _visit(self, value: Any, holders: list[object], seen: set[int]) -> None:
        kind = type(value)
        nature = nature_of(kind)
        if kind is tuple or kind is frozenset:
            holders.append(value)
        elif kind is types.FunctionType and names.declared(value) is None:
            # It isn't a boundary, so it goes by value.
            holders.append([value.__closure__, *definitions.FUNCTION.attributes(value).values()])
            self._watched += definitions.FUNCTION.holders(value)
        elif kind is types.BuiltinMethodType or kind is types.MethodType:
            holders += [] if names.of_method(value) else [value]
        elif nature is Nature.TRANSPARENT:
            self.members.append(value)
            own = classes.instance_dict(value) if kind.__dictoffset__ else None
            parts = [value] if own is None or id(own) in seen else [value, own]
            seen.add(id(own))
            holders += parts
            self._watched += parts
        elif nature is not Nature.FIXED:
            self.members.append(value)
            if nature is Nature.OPAQUE and not inherited.shared_memory(value):
                self._opaque.append(value)


class _Fingerprint:
    def __init__(self, values: list[object], boundary: set[int]) -> None:
        self._values, self._boundary = values, boundary
        # The items of arrays of objects, by a hash of their addresses, and whether none of them can change.
        self._items: dict[int, tuple[object, bool]] = {}
        self._first = self._take()
        self._is_taken = True

    _is_taken = False

    def holds(self) -> bool:
        return self._take() == self._first

    def _take(self) -> object:
        if len(self._values) == 1 and (found := self.of_array(self._values[0])):
            return found
        file = io.BytesIO()
        buffers: list[int] = []
        pickler = _FingerprintPickler(file, 5, buffer_callback=lambda it: buffers.append(digest(it)))
        pickler.fingerprint = self
        try:
            pickler.dump(self._values)
        except Exception:
            return None
        return digest(file.getbuffer()), buffers

    def is_boundary(self, value: object) -> bool:
        return id(value) in self._boundary

    def of_array(self, array: Any) -> tuple[object, ...] | None:
        """Reads its bytes once and copies none, even where NumPy's own pickle would."""
        if type(array).__name__ != "ndarray" or type(array).__module__ != "numpy" or array.dtype.kind == "T":
            return None
        content = _digest_array(array)
        if array.dtype.hasobject:
            if content not in self._items and not self._is_taken:
                self._items[content] = (array.copy(), ATOMS.issuperset(map(type, array.flat)))
            if not self._items.get(content, (None, False))[1]:
                return None
        return array.shape, array.dtype.str, array.dtype.names, array.flags.writeable, content


def _digest_array(array: Any) -> int:
    if array.flags.forc:
        return digest(array)
    # In pieces that stay in the cache.
    step = max(1, len(array) * (256 << 10) // array.nbytes)
    return hash(tuple(digest(array[at : at + step].copy()) for at in range(0, len(array), step)))


class _FingerprintPickler(pickle.Pickler):
    fingerprint: _Fingerprint

    def reducer_override(self, value: Any) -> Any:
        if value is _mark:
            return NotImplemented
        kind = type(value)
        if kind is types.FunctionType or issubclass(kind, type) or self.fingerprint.is_boundary(value):
            return _mark, (id(value),)
        nature = nature_of(kind)
        if nature is Nature.HANDLE or issubclass(kind, types.ModuleType | enum.Enum):
            return _mark, (id(value),)
        if found := self.fingerprint.of_array(value):
            return _mark, found
        if kind.__name__ in ("ChunkedArray", "SchemaValidator", "SchemaSerializer"):
            return _mark, (id(value),)
        if kind.__name__.startswith("Arrow") and hasattr(value, "_pa_array"):
            # Arrow's arrays never change, and pandas would copy them to pickle them.
            return _mark, (value._pa_array,)
        try:
            reducer = reducers.of_type(kind) or inherited.value_reducer(kind)
            reduction = reducer(value) if reducer else value.__reduce_ex__(5)
        except Exception:
            return _mark, (id(value),)
        if not isinstance(reduction, tuple):
            return _mark, (id(value),)
        # Nothing loads this, so it may hold the parts in any form. That saves pickle's checks of them.
        return (_mark, (reduction[0], reduction[1]), *reduction[2:5])


def _mark(*_: object) -> None:
    """Never called."""
