"""Divides the objects in the caller's slots into copies.

An object that two slots can reach is in one copy, to which the other refers, so it is one object in an
executor too. The value of a global gets a copy of its own where it can, so that a change to one global
replaces no other.
"""

import gc
import itertools
import pickle
import sys
from collections.abc import Callable
from typing import Any

from kaon._mirror import copying, names, snapshot
from kaon._mirror.manifest import Blob, Kind, Pickled, Reference, Share, pack
from kaon._mirror.snapshot import ATOM_IDS, Mutability, Snapshot
from kaon._native import digest

_SCALAR_BYTES = 256


class Node:
    """Something that a call may need. It is hashed by its identity."""

    needs: list["Node"]


# A reference, and the node that a manifest must include so that an executor can resolve the reference.
Link = tuple[Reference, Node | None]


# Takes objects of one type by their ids, and rules out most of those that are not linked to by name.
MaybeNamed = Callable[[type, dict[int, Any]], set[int]]


class Copy(Node):
    """One version of an object and of the objects in it, pickled as a list. A reference indexes that list."""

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
    """Makes copies, and knows which copy has each object."""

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
        # The ids of the objects in the copies that are being made.
        self._claimed: set[int] = set()
        # The ids of globals that hold one of those objects, and so can't have a copy of their own.
        self._overlapping: set[int] = set()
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
        } | _named_nans().keys()

    def keep_only(self, copies: set[Node]) -> None:
        self._owners = {key: owner for key, owner in self._owners.items() if owner[0] in copies}

    def link(self, value: object) -> Link:
        """How a slot refers to a value. This makes a copy unless a current one has the value."""
        if _is_scalar(value):
            return _link_scalar(value)
        try:
            return self._named(value) or self._owned(value) or _link_to(self._copy(value), 0)
        finally:
            self._overlapping.clear()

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
        """A link into the current copy that has the value, if there is one."""
        owner = self._owners.get(id(value))
        if owner is not None and not self.is_current(owner[0]) and id(owner[0].root) not in self._claimed:
            # The copy that had it is out of date. Renew that one first, so that the value stays in it.
            self._try_copy(owner[0].root)
            owner = self._owners.get(id(value))
        return _link_to(*owner) if owner is not None and not owner[0].is_stale else None

    def _try_copy(self, root: object) -> Copy | None:
        if id(root) not in self._overlapping:
            try:
                return self._copy(root)
            except (copying.Overlap, RecursionError):
                self._overlapping.add(id(root))
        return None

    def _copy(self, root: object) -> Copy:
        """Walks from the root, stops at what belongs elsewhere, and pickles the rest."""
        # For each object that the walk meets, by its id: a link, or None if it goes into this copy.
        links: dict[int, Link | None] = {id(root): None}
        own: set[int] = {id(root)}
        # Keeps the objects alive, so that Python reuses none of the ids above.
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
            if kind is not tuple and snapshot.mutability_of(kind) is not Mutability.FIXED:
                own.update(keys)
                self._claimed.update(keys)

        self._claimed.add(id(root))
        try:
            taken = Snapshot(root, boundary, self._constants)
            links.update(dict.fromkeys(map(id, taken.attribute_dicts)))
            copy = Copy(root, taken, next(self._numbers))
            has_builtin_link = any(links[id(it)] and id(type(it)) in copying.BUILTIN_IDS for it in met)
            of_modules = _module_constants(taken)
            links.update((key, of_modules[key]) for key in of_modules.keys() - self._constants)
            is_simple = taken.is_transparent and not (taken.has_constant or has_builtin_link or of_modules)
            linker = copying.Linker(link_of, links, self._constants | of_modules.keys(), is_simple)
            dumped = copying.dump_members(copy.members, linker, self._globals.get(id(root)))
        finally:
            self._claimed -= own
        body, references, copy.needs, _, copy.is_self_contained = dumped
        copy.digest, copy.checked_in = digest(body), self._round
        # A copy whose pickle is unchanged keeps its number, so executors keep what calls did to it.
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


def _module_constants(taken: Snapshot) -> dict[int, Link]:
    """Links to the strings that instances hold and that their classes' modules define, by their ids.

    A module may compare such a constant by its identity, as `argparse` does with `SUPPRESS`.
    """
    kinds = {id(kind): kind for kind in map(type, taken.members)}.values()
    modules = {base.__module__ for kind in kinds for base in kind.__mro__ if not names.is_native(base)}
    found: dict[int, Link] = {
        id(value): ((Kind.MODULE_CONSTANT, (module, name), value), None)
        for module in sorted(filter(names.is_importable, modules))
        for name, value in list(getattr(names.find(module), "__dict__", {}).items())
        if type(value) is str and len(value) > 1 and str(name).isupper() and _is_scalar(value)
    }
    if not found:
        return {}
    held = map(id, gc.get_referents(*taken.members, *taken.attribute_dicts))
    return {key: found[key] for key in found.keys() & held}


def _is_scalar(value: Any) -> bool:
    if type(value) is str or type(value) is bytes:
        return len(value) <= _SCALAR_BYTES
    return id(type(value)) in ATOM_IDS or (type(value) is tuple and not value)


def _named_nans() -> dict[int, str]:
    """The modules that offer a `nan`, by its id. A container finds a NaN only by its identity."""
    modules = (name for name in ("math", "numpy") if name in sys.modules)
    return {id(nan): name for name in modules if (nan := names.module_dict(sys.modules[name]).get("nan"))}


def _link_scalar(value: object) -> Link:
    if type(value) is float and (module := _named_nans().get(id(value))):
        return (Kind.IMPORTED, module, "nan"), None
    return (Kind.SCALAR, pickle.dumps(value), None), None


def _link_to(copy: Copy, place: int) -> Link:
    return (Kind.COPY, copy.number, place), copy
