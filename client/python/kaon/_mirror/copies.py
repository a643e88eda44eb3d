"""Divides the objects in the caller's slots into copies.

An object that two slots can reach is in one copy, to which the other refers, so it is one object in an
executor too. The value of a global gets a copy of its own where it can, so that a change to one global
replaces no other.
"""

import itertools
import pickle
from collections.abc import Callable
from typing import Any

from kaon._mirror import copying, names, snapshot
from kaon._mirror.manifest import Blob, Kind, Pickled, Reference, Share, pack
from kaon._mirror.snapshot import ATOM_IDS, Nature, Snapshot
from kaon._native import digest

_SCALAR_BYTES = 256


class Node:
    """Something that a call may need. It is hashed by its identity."""

    needs: list["Node"]


# A reference, and the node that makes it good.
Link = tuple[Reference, Node | None]


# Takes objects of one type by their ids, and rules out most of those that are not linked to by name.
MaybeNamed = Callable[[type, dict[int, Any]], set[int]]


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


class Copier:
    def __init__(self, share: Share, named: Callable[[Any], Link | None], maybe_named: MaybeNamed) -> None:
        """`named` links to what is not copied: definitions, and what belongs to modules."""
        self._share, self._named, self._maybe_named = share, named, maybe_named
        self._numbers = itertools.count(1)
        self._round = 0
        # The copy that has each object, and its place there, by its id.
        self._owners: dict[int, tuple[Copy, int]] = {}
        self._globals: dict[int, str] = {}
        # Such as `MISSING = "missing"`, which may be compared by their identity.
        self._constants: set[int] = set()
        # The objects of the copies that are being made, and the globals that were found to overlap with
        # those.
        self._claimed: set[int] = set()
        self._inseparable: set[int] = set()
        self.shared_bytes = 0

    def begin_round(self) -> None:
        """Each copy is checked once in a round."""
        self._round += 1
        variables = list(vars(names.main()).items())
        self._globals = {id(value): name for name, value in variables}
        self._constants = {
            id(it)
            for name, it in variables
            if (type(it) is str or type(it) is float) and str(name).isupper() and _is_scalar(it)
        }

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
        dumped = copying.dump(skeleton, copying.Linker(self._named, {}, (), False))
        needs += dumped.needs
        return Pickled(pack(dumped.body, self._share, blobs), dumped.references)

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
            except (copying.Overlap, RecursionError):
                self._inseparable.add(id(root))
        return None

    def _copy(self, root: object) -> Copy:
        links: dict[int, Link | None] = {id(root): None}
        own: set[int] = {id(root)}
        # While they are alive, no id above is used again.
        met: list[object] = []
        before = self._owners.get(id(root))

        def link_of(value: object) -> Link | None:
            if id(value) not in links:
                met.append(value)
                links[id(value)] = self._link_within(value, before and before[0], own)
            return links[id(value)]

        def boundary(kind: type, values: dict[int, Any]) -> list[int]:
            known = (self._claimed, self._owners.keys(), self._globals.keys())
            suspects = self._maybe_named(kind, values).union(*(values.keys() & it for it in known))
            claim(kind, values.keys() - suspects)
            found = []
            for key in [it for it in values if it in suspects] if suspects else ():
                if link_of(values[key]):
                    found.append(key)
                else:
                    claim(kind, {key})
            return found

        def claim(kind: type, keys: set[int]) -> None:
            links.update(dict.fromkeys(keys))
            if kind is not tuple and snapshot.nature_of(kind) is not Nature.FIXED:
                own.update(keys)
                self._claimed.update(keys)

        self._claimed.add(id(root))
        try:
            taken = Snapshot(root, boundary, self._constants)
            links.update(dict.fromkeys(map(id, taken.attribute_dicts)))
            copy = Copy(root, taken, next(self._numbers))
            has_builtin_link = any(links[id(it)] and id(type(it)) in copying.BUILTIN_IDS for it in met)
            is_simple = taken.is_transparent and not taken.has_sought and not has_builtin_link
            linker = copying.Linker(link_of, links, self._constants, is_simple)
            dumped = copying.dump_members(copy.members, linker, self._globals.get(id(root)))
        finally:
            self._claimed -= own
        body, references, copy.needs, _, copy.is_self_contained = dumped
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
            return _link_scalar(value) if key in self._constants else None
        if key in self._claimed and key not in own:
            raise copying.Overlap
        if named := self._named(value):
            return named
        owner = self._owners.get(key)
        if owner is not None and owner[0] is before:
            return None
        if owner is not None and (owned := self._owned(value)):
            return owned
        copy = self._try_copy(value) if key in self._globals and not _is_scalar(value) else None
        return None if copy is None else _link_to(copy, 0)


def _is_scalar(value: Any) -> bool:
    if type(value) is str or type(value) is bytes:
        return len(value) <= _SCALAR_BYTES
    return id(type(value)) in ATOM_IDS or (type(value) is tuple and not value)


def _link_scalar(value: object) -> Link:
    return (Kind.SCALAR, pickle.dumps(value), None), None


def _link_to(copy: Copy, place: int) -> Link:
    return (Kind.COPY, copy.number, place), copy
