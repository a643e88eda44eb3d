"""Pickles objects of the script as a fork would copy them. What can't be pickled becomes `Unavailable`."""

import contextlib
import copyreg
import operator
import pickle
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Container, Mapping
from types import SimpleNamespace
from typing import Any, NamedTuple

from kaon import _payload
from kaon._mirror import classes, definitions, flat, inherited, names, reducers, snapshot
from kaon._mirror.manifest import Reference
from kaon._mirror.snapshot import ATOM_IDS, Mutability
from kaon._mirror.unavailable import Unavailable

# Another thread may change an object while it is pickled.
_ATTEMPTS = 5
# `pickle` calls `reducer_override` for all other types.
BUILTIN_IDS = ATOM_IDS | {id(it) for it in (list, dict, set, frozenset, tuple, bytearray)}
# An instance of a subclass of these can be made empty, and filled later.
_REFILLABLE = (object, SimpleNamespace, list, dict, set)


class Linker(NamedTuple):
    """Gives the reference for an object that is not to be in the pickle, and what that needs."""

    link_of: Callable[[object], tuple[Reference, Any] | None]
    # The answers of `link_of` that are known already, by the ids of the objects.
    known: Mapping[int, tuple[Reference, Any] | None]
    # The ids of the only numbers and strings that may have a link.
    constants: Container[int]
    # Whether it links to none of the types in `BUILTIN_IDS`, so that it needn't be asked about every object.
    is_simple: bool


class Overlap(Exception):
    """An object is part of a copy that is still being made."""


class Dumped(NamedTuple):
    body: bytes
    references: tuple[Reference, ...]
    needs: list[Any]
    # Whether no object in it had to be replaced by `Unavailable`.
    is_whole: bool
    # Whether it is whole, and shares no descriptor with the caller.
    is_self_contained: bool


def dump_members(members: list[Any], linker: Linker, name: str | None) -> Dumped:
    """A pickle of the list. The first holds the others."""
    cause = ""
    for _ in range(_ATTEMPTS):
        try:
            return _dump_members(members, linker)
        except Overlap:
            raise
        except Exception as error:
            cause = f"{name or 'an object'} can't be pickled: {error}"
            if type(error) is not RuntimeError:
                break
    body = _payload.dump([reducers.Call(Unavailable, cause)] * len(members), "an object")
    return Dumped(body, (), [], False, False)


def _dump_members(members: list[Any], linker: Linker) -> Dumped:
    dumped = None
    kinds = {key for key, kind in {id(it): it for it in map(type, members)}.items() if _has_shell(kind)}
    shells = [it for it in members if id(type(it)) in kinds]
    if not flat.is_needed(shells):
        with contextlib.suppress(RecursionError):
            dumped = dump(members, linker)
    if dumped is None:
        dumped = dump(
            reducers.Call(operator.getitem, [flat.contents(shells), members], 1), linker, shells=shells
        )
    # A fork calls no `__getstate__`, so the script's own serve only where an object can't go without them.
    if not dumped.is_whole:
        with contextlib.suppress(RecursionError):
            if dump(members[:1], linker, uses_hooks=True).is_whole:
                return dump(members, linker, uses_hooks=True)
    return dumped


def dump(
    value: object, linker: Linker, uses_hooks: bool = False, shells: list[object] | None = None
) -> Dumped:
    dumper = _payload.Dumper(
        _Pickler if linker.is_simple and not (shells or uses_hooks) else _PersistentIdPickler
    )
    pickler = dumper.pickler
    pickler.start(value, linker, uses_hooks, shells or [])
    with inherited.spawning() as shared:
        body = b"".join(dumper.pieces(value, "an object of the script"))
    is_whole = pickler.is_whole
    return Dumped(body, tuple(pickler.places), list(pickler.needs), is_whole, is_whole and not shared)


class _Pickler(pickle.Pickler):
    def start(self, top: object, linker: Linker, uses_hooks: bool, shells: list[object]) -> None:
        self._top, self._uses_hooks = top, uses_hooks
        self._link_of, self._known, self._constants, _ = linker
        self._shells = {id(it): reducers.Call(classes.make_inherited, type(it), ()) for it in shells}
        # By the id of a type: whether its instances are copied raw, which means attribute by attribute,
        # without a call of `__reduce__`, `__getstate__` or `__init__`.
        self._raw: dict[int, bool] = {}
        # The ids of those raw types for which `pickle` does the same by itself, and faster.
        self._ordinary: set[int] = set()
        self.places: dict[Reference, int] = {}
        self.needs: dict[object, None] = {}
        self.is_whole = True

    def _place(self, value: object) -> int | None:
        key = id(value)
        link = (
            self._known[key] if key in self._known else None if value is self._top else self._link_of(value)
        )
        if link is None:
            return None
        if link[1] is not None:
            self.needs[link[1]] = None
        return self.places.setdefault(link[0], len(self.places))

    def reducer_override(self, value: Any) -> Any:
        if value is _payload.linked:
            return NotImplemented
        if self._known.get(id(value), True) is not None and (place := self._place(value)) is not None:
            return _payload.linked, (place,)
        if id(type(value)) in self._ordinary:
            return NotImplemented
        try:
            reduction = self._reduce(value)
        except (Overlap, RecursionError):
            raise
        except Exception as error:
            reduction = Unavailable, (str(error),)
        if type(reduction) is tuple and reduction[0] is Unavailable:
            self.is_whole = False
        return reduction

    def _reduce(self, value: Any) -> Any:
        kind = type(value)
        if self._raw.get(id(kind)):
            return _reduce_without_hooks(value)
        if kind is reducers.Call:
            return NotImplemented
        if kind is definitions.Namespace:
            return definitions.namespace_of_module, (value.module_name(),)
        if issubclass(kind, type):
            if (unnamed := reducers.unnamed_type(value)) or names.declared(value):
                return unnamed or NotImplemented
            raise TypeError(f"cannot pickle {value}")
        mutability = snapshot.mutability_of(kind)
        reducer = (
            inherited.value_reducer(kind)
            or reducers.of_type(kind)
            or (
                inherited.handle_reducer(kind)
                if mutability is Mutability.HANDLE
                else inherited.shared_memory(value)
            )
        )
        if reducer is not None:
            return reducer(value)
        if id(kind) not in self._raw:
            self._raw[id(kind)] = _is_copied_raw(kind, self._uses_hooks)
            if self._raw[id(kind)] and _is_ordinary(kind):
                self._ordinary.add(id(kind))
        if self._raw[id(kind)]:
            return _reduce_without_hooks(value)
        reducer = copyreg.dispatch_table.get(kind)
        reduction = reducer(value) if reducer else kind.__reduce_ex__(value, 5)  # type: ignore[call-arg]
        if isinstance(reduction, str) and mutability is not Mutability.FIXED and _is_of_script(kind):
            return _reduce_without_hooks(value)
        return reduction


class _PersistentIdPickler(_Pickler):
    """Slower, since `pickle` asks it about every object, even lists, dicts and strings."""

    def persistent_id(self, value: Any) -> object:
        """A place among the references, or the call that makes a shell, which the pickle's memo makes only
        once."""
        if id(type(value)) in ATOM_IDS and id(value) not in self._constants:
            return None
        return self._shells.get(id(value)) or self._place(value)


def _is_copied_raw(kind: type, uses_hooks: bool) -> bool:
    if names.is_native(kind) or snapshot.mutability_of(kind) is not Mutability.TRANSPARENT:
        return False
    has_hooks = any(it is kind for it in copyreg.dispatch_table) or bool(snapshot.hook_owners(kind))
    return not has_hooks or (not uses_hooks and _is_of_script(kind))


def _is_ordinary(kind: type) -> bool:
    special = {
        *snapshot.PICKLING_HOOKS,
        "__new__",
        "__setstate__",
        "__getattr__",
        "__getattribute__",
        "__setattr__",
        "__del__",
    }
    is_registered = (
        any(it is kind for it in copyreg.dispatch_table) or type(kind).__hash__ is not type.__hash__
    )
    bases = kind.__mro__[:-1]
    if not any("__slots__" in vars(it) for it in bases):
        # Only slots are set through it.
        special.remove("__setattr__")
    return not is_registered and all(not names.is_native(it) and special.isdisjoint(vars(it)) for it in bases)


def _has_shell(kind: type) -> bool:
    """Whether an instance can be made empty and filled later, as `flat` does."""
    if kind is list or kind is dict or kind is set or kind is SimpleNamespace:
        return True
    is_plain = reducers.of_type(kind) is None and inherited.value_reducer(kind) is None
    return is_plain and _is_copied_raw(kind, False) and classes.native_base(kind) in _REFILLABLE


def _is_of_script(kind: type) -> bool:
    return definitions.shape_of(kind) is not None


def _reduce_without_hooks(value: Any) -> tuple[Any, ...]:
    base = classes.native_base(type(value))
    if base in _REFILLABLE:
        state = (base.copy(value) if base in (list, dict, set) else None, classes.instance_state(value))
        return classes.make_inherited, (type(value), ()), state, None, None, _fill_instance
    if base in (tuple, frozenset, int, float, str, bytes):
        content = base.__getnewargs__(value) if base is not frozenset else (list(frozenset.__iter__(value)),)
        return reducers.with_state(classes.make_inherited, (type(value), content), value)
    if base in (OrderedDict, defaultdict, deque):
        # Their own pickles would call the subclass's `__init__` and `__setitem__`.
        items = list(
            deque.__iter__(value)
            if base is deque
            else (OrderedDict if base is OrderedDict else dict).items(value)
        )
        option = value.maxlen if base is deque else value.default_factory if base is defaultdict else None
        parts = (items, option, classes.instance_state(value))
        return classes.make_inherited, (type(value), ()), parts, None, None, _fill_collection
    return value.__reduce_ex__(5)  # type: ignore[no-any-return]


def _fill_collection(value: Any, parts: tuple[list[Any], Any, dict[str, Any]]) -> None:
    items, option, attributes = parts
    if isinstance(value, deque):
        deque.__init__(value, items, option)
    elif isinstance(value, defaultdict):
        defaultdict.__init__(value, option, items)
    else:
        for key, item in items:
            OrderedDict.__setitem__(value, key, item)
    classes.set_instance_state(value, attributes)


def _fill_instance(value: Any, state: tuple[Any, dict[str, Any]]) -> None:
    content, attributes = state
    if content is not None:
        type(content).__init__(value, content)
    classes.set_instance_state(value, attributes)
