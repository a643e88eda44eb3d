"""The objects in the caller's slots, pickled as a fork would copy them.

An object that two slots can reach is in one copy, to which the other refers, so it is one object in an executor too.
The value of a global gets a copy of its own where it can, so that a change to one global replaces no other.
"""

import copyreg
import itertools
import pickle
from collections.abc import Callable
from types import FunctionType
from typing import Any, NamedTuple

from kaon import _payload
from kaon._mirror import classes, definitions, inherited, names, reducers, snapshot
from kaon._mirror.manifest import Blob, Kind, Pickled, Reference, Share, pack
from kaon._mirror.snapshot import ATOM_IDS, Nature, Snapshot
from kaon._mirror.unavailable import Unavailable
from kaon._native import digest

_SCALAR_BYTES = 256


class Node:
    """Something that a call may need. It is hashed by its identity."""

    needs: list["Node"]


# A reference, and the node that makes it good.
Link = tuple[Reference, Node | None]


class Copy(Node):
    def __init__(self, root: object, taken: Snapshot, number: int) -> None:
        self.root, self.number = root, number
        self.members = [root, *(it for it in taken.members if it is not root)]
        self.watch = taken.watch
        self.needs = []
        self.pickled = Pickled(b"", ())
        self.blobs: list[Blob] = []
        self.digest = 0
        # Whether nothing in it is unavailable, or shared with the caller.
        self.is_self_contained = True
        self.is_stale = False
        self.checked_in = 0


class _Overlap(Exception):
    """An object is part of a copy that is still being made."""


class Copier:
    def __init__(self, share: Share, named: Callable[[Any], Link | None]) -> None:
        """`named` links to what is not copied: definitions, and what belongs to modules."""
        self._share, self._named = share, named
        self._numbers = itertools.count(1)
        self._round = 0
        # The copy that has each object, and its place there, by its id.
        self._owners: dict[int, tuple[Copy, int]] = {}
        self._globals: dict[int, str] = {}
        # The objects of the copies that are being made, and the globals that were found to overlap with those.
        self._claimed: set[int] = set()
        self._inseparable: set[int] = set()
        self.shared_bytes = 0

    def begin_round(self) -> None:
        """Each copy is checked once in a round."""
        self._round += 1
        self._globals = {id(value): name for name, value in list(vars(names.main()).items())}

    def keep_only(self, copies: set[Node]) -> None:
        self._owners = {key: owner for key, owner in self._owners.items() if owner[0] in copies}

    def link(self, value: object) -> Link:
        if _is_scalar(value):
            return _link_scalar(value)
        try:
            return self._named(value) or self._owned(value) or _link_to(self._copy(value), 0)
        finally:
            self._inseparable.clear()

    def is_current(self, copy: Copy) -> bool:
        if copy.checked_in != self._round and not copy.is_stale:
            copy.checked_in = self._round
            copy.is_stale = not (self.are_current(copy.needs) and copy.watch.holds())
        return not copy.is_stale

    def are_current(self, nodes: list[Node]) -> bool:
        return all(self.is_current(node) for node in nodes if isinstance(node, Copy))

    def is_self_contained(self, node: Node) -> bool:
        return not isinstance(node, Copy) or (
            node.is_self_contained and all(map(self.is_self_contained, node.needs))
        )

    def dump_skeleton(self, skeleton: object, needs: list[Node], blobs: list[Blob]) -> Pickled:
        body, references, *_ = _dump(skeleton, self._named, needs, are_hooks_skipped=True)
        return Pickled(pack(body, self._share, blobs), references)

    def _owned(self, value: object) -> Link | None:
        owner = self._owners.get(id(value))
        if owner is not None and not self.is_current(owner[0]) and id(owner[0].root) not in self._claimed:
            # Its owner gets the first chance to have it again.
            self._try_copy(owner[0].root)
            owner = self._owners.get(id(value))
        return _link_to(*owner) if owner is not None and not owner[0].is_stale else None

    def _try_copy(self, root: object) -> Copy | None:
        if id(root) not in self._inseparable:
            try:
                return self._copy(root)
            except (_Overlap, RecursionError):
                self._inseparable.add(id(root))
        return None

    def _copy(self, root: object) -> Copy:
        links: dict[int, Link | None] = {id(root): None}
        own: set[int] = {id(root)}
        # While they are alive, no id above is used again.
        met: list[object] = []
        before = self._owners.get(id(root))

        def link_of(value: object) -> Link | None:
            if id(type(value)) in ATOM_IDS and id(value) not in self._globals:
                return None
            if id(value) not in links:
                met.append(value)
                links[id(value)] = self._link_within(value, before and before[0], own)
            return links[id(value)]

        def is_boundary(value: object) -> bool:
            if link_of(value) is not None:
                return True
            if type(value) is not tuple and snapshot.nature_of(type(value)) is not Nature.FIXED:
                own.add(id(value))
                self._claimed.add(id(value))
            return False

        self._claimed.add(id(root))
        try:
            copy = Copy(root, Snapshot(root, is_boundary), next(self._numbers))
            body, references, _, copy.is_self_contained = _dump_somehow(
                copy, link_of, self._globals.get(id(root))
            )
        finally:
            self._claimed -= own
        copy.digest, copy.checked_in = digest(body), self._round
        if (
            before
            and before[1] == 0
            and (before[0].digest, before[0].pickled.references) == (copy.digest, references)
        ):
            copy.number, copy.pickled, copy.blobs = before[0].number, before[0].pickled, before[0].blobs
        else:
            copy.pickled = Pickled(pack(body, self._share, copy.blobs), references)
            self.shared_bytes += len(body) + 100 * len(copy.members)
        self._owners.update(
            zip(map(id, copy.members), zip(itertools.repeat(copy), itertools.count()), strict=False)
        )
        return copy

    def _link_within(self, value: object, before: Copy | None, own: set[int]) -> Link | None:
        """How a copy refers to an object in it, unless it is to have the object itself."""
        key = id(value)
        if id(type(value)) in ATOM_IDS:
            # A constant such as `MISSING = "missing"` may be compared by its identity.
            return _link_scalar(value) if self._globals.get(key, "").isupper() and _is_scalar(value) else None
        if key in self._claimed and key not in own:
            raise _Overlap
        if named := self._named(value):
            return named
        owner = self._owners.get(key)
        if owner is not None and owner[0] is before:
            return None
        if owner is not None and (owned := self._owned(value)):
            return owned
        copy = self._try_copy(value) if key in self._globals and not _is_scalar(value) else None
        return copy and _link_to(copy, 0)


def _is_scalar(value: Any) -> bool:
    if type(value) is str or type(value) is bytes:
        return len(value) <= _SCALAR_BYTES
    return id(type(value)) in ATOM_IDS or (type(value) is tuple and not value)


def _link_scalar(value: object) -> Link:
    return (Kind.SCALAR, pickle.dumps(value), None), None


def _link_to(copy: Copy, place: int) -> Link:
    return (Kind.COPY, copy.number, place), copy


class _Dumped(NamedTuple):
    body: bytes
    references: tuple[Reference, ...]
    is_whole: bool
    is_self_contained: bool


def _dump_somehow(copy: Copy, link_of: Callable[[object], Link | None], name: str | None) -> _Dumped:
    """A fork calls no `__getstate__`, so the script's own are used only where an object can't go without them."""
    try:
        dumped = _dump(copy.members, link_of, copy.needs, are_hooks_skipped=True)
        if not dumped.is_whole and _dump(copy.members[:1], link_of, [], are_hooks_skipped=False).is_whole:
            return _dump(copy.members, link_of, copy.needs, are_hooks_skipped=False)
        return dumped
    except _Overlap:
        raise
    except Exception as error:
        cause = f"{name or 'an object'} can't be pickled: {error}"
        return _Dumped(_payload.dump([_Stub(cause)] * len(copy.members), "an object"), (), False, False)


class _Stub:
    def __init__(self, cause: str) -> None:
        self._cause = cause

    def __reduce__(self) -> tuple[Any, ...]:
        return Unavailable, (self._cause,)


def _dump(
    value: object, link_of: Callable[[object], Link | None], needs: list[Node], are_hooks_skipped: bool
) -> _Dumped:
    writer = _payload.Writer()
    pickler = _Pickler(writer.file, 5, buffer_callback=writer.buffers.append)
    pickler.start(value, link_of, are_hooks_skipped)
    with inherited.spawning() as shared:
        pickler.dump(value)
    needs += pickler.needs
    body = writer.body("an object of the script")
    return _Dumped(body, tuple(pickler.places), pickler.is_whole, pickler.is_whole and not shared)


class _Pickler(pickle.Pickler):
    def start(self, top: object, link_of: Callable[[object], Link | None], are_hooks_skipped: bool) -> None:
        self._top, self._link_of, self._are_hooks_skipped = top, link_of, are_hooks_skipped
        self.places: dict[Reference, int] = {}
        self.needs: dict[Node, None] = {}
        self.is_whole = True

    def persistent_id(self, value: Any) -> int | None:
        kind = type(value)
        if kind is int or kind is bool or value is None or kind is bytes or value is self._top:
            return None
        link = self._link_of(value)
        if link is None:
            return None
        if link[1] is not None:
            self.needs[link[1]] = None
        return self.places.setdefault(link[0], len(self.places))

    def reducer_override(self, value: Any) -> Any:
        try:
            reduction = self._reduce(value)
        except _Overlap:
            raise
        except Exception as error:
            reduction = Unavailable, (str(error),)
        if type(reduction) is tuple and reduction[0] is Unavailable:
            self.is_whole = False
        return reduction

    def _reduce(self, value: Any) -> Any:
        kind = type(value)
        if kind is definitions.Namespace:
            return definitions.namespace_of_module, (value.module_name(),)
        if issubclass(kind, type):
            if (unnamed := reducers.unnamed_type(value)) or names.declared(value):
                return unnamed or NotImplemented
            raise TypeError(f"cannot pickle {value}")
        nature = snapshot.nature_of(kind)
        reducer = (
            reducers.of_type(kind)
            or inherited.value_reducer(kind)
            or (inherited.handle_reducer(kind) if nature is Nature.HANDLE else inherited.shared_memory(value))
        )
        if reducer is not None:
            return reducer(value)
        reducer = copyreg.dispatch_table.get(kind)
        if nature is Nature.TRANSPARENT and not names.is_native(kind):
            has_hooks = reducer is not None or bool(snapshot.hook_owners(kind))
            if not has_hooks or (self._are_hooks_skipped and _is_of_script(kind)):
                return _reduce_without_hooks(value)
        reduction = reducer(value) if reducer else kind.__reduce_ex__(value, 5)  # type: ignore[call-arg, arg-type]
        if isinstance(reduction, str) and nature is not Nature.FIXED and _is_of_script(kind):
            return _reduce_without_hooks(value)
        return reduction


def _is_of_script(kind: type) -> bool:
    return definitions.shape_of(kind) is not None


def _reduce_without_hooks(value: Any) -> tuple[Any, ...]:
    base = classes.native_base(type(value))
    if base in (object, list, dict, set):
        state = (None if base is object else base.copy(value), classes.instance_state(value))
        return _make_instance, (type(value), ()), state, None, None, _fill_instance
    if base in (tuple, frozenset, int, float, str, bytes):
        content = base.__getnewargs__(value) if base is not frozenset else (list(frozenset.__iter__(value)),)
        return reducers.with_state(_make_instance, (type(value), content), value)
    return value.__reduce_ex__(5)  # type: ignore[no-any-return]


def _fill_instance(value: Any, state: tuple[Any, dict[str, Any]]) -> None:
    content, attributes = state
    if content is not None:
        type(content).__init__(value, content)
    classes.set_instance_state(value, attributes)


def _make_instance(kind: type, content: tuple[Any, ...]) -> object:
    value = classes.make_instance(kind, content)
    if isinstance(getattr(kind, "__del__", None), FunctionType):
        import ctypes

        # A forked worker never finalizes what it inherited. That could remove the caller's files, for one.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))
    return value
