"""An executor's half of the mirror.

It assigns a slot only if the caller's version differs from the last that it assigned, so what calls have
changed otherwise stands.
"""

import builtins
import contextlib
import functools
import importlib
import linecache
import pickle
import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterable
from types import FunctionType, ModuleType
from typing import Any

from kaon import _payload
from kaon._mirror import classes, definitions, logs, names, registries, tokens, usage
from kaon._mirror.importer import Importer
from kaon._mirror.manifest import (
    ABSENT,
    Ask,
    Fetch,
    Holder,
    Kind,
    Manifest,
    Payload,
    Pickled,
    Question,
    Record,
    Reference,
    unpack,
)
from kaon._mirror.snapshot import Snapshot
from kaon._mirror.unavailable import Unavailable
from kaon._mirror.values import ResultPickler

_MAX_CLASSES = 256


class _Slots:
    """The slots of one holder."""

    def __init__(
        self, assign: Callable[[str, Any], object], remove: Callable[[str], object] = lambda _: None
    ) -> None:
        self.assign, self.remove = assign, remove
        # What was last assigned to each: its reference, its value, and the copy or definition that has
        # the value, which lives as long as this refers to it.
        self.installed: dict[str, tuple[Reference, object, object]] = {}
        # Those that the initializer has set or changed.
        self.pinned: set[str] = set()


class _Definition(_Slots):
    def __init__(self, value: Any, skeleton_parts: list[object]) -> None:
        shape = definitions.shape_of_type(type(value))
        assert shape is not None
        super().__init__(functools.partial(shape.assign, value), functools.partial(shape.remove, value))
        self.value, self.shape, self._skeleton_parts = value, shape, skeleton_parts
        self.payload: Payload | None = None


class _Copy:
    def __init__(self, members: list[Any], parts: list[object]) -> None:
        self.members, self._parts = members, parts


class Replica:
    """The definitions, copies and slots that this executor has installed."""

    def __init__(self, fetch: Fetch, ask: Ask, importer: Importer) -> None:
        self.fetch, self.importer, self._ask = fetch, importer, ask
        self._lock = threading.RLock()
        # It grows whenever anything is installed.
        self.version = 0
        self.definitions: weakref.WeakValueDictionary[int, _Definition] = weakref.WeakValueDictionary()
        self.copies: weakref.WeakValueDictionary[int, _Copy] = weakref.WeakValueDictionary()
        # Keeps the latest classes alive, with what calls have changed in them, even if no global names them.
        self.classes: deque[_Definition] = deque(maxlen=_MAX_CLASSES)
        # The same for the definitions that were installed because a value held them.
        self._asked: deque[object] = deque(maxlen=_MAX_CLASSES)
        self.pool_values: dict[str, Any] = {}
        self.main = self._make_main()
        self.holders = {
            Holder.MAIN: _Slots(self._assign_global, lambda name: self.main.pop(name, None)),
            Holder.SOURCES: _Slots(_add_source),
            Holder.LOGGERS: _Slots(_unless_unavailable(logs.apply)),
            Holder.REGISTRIES: _Slots(_unless_unavailable(registries.update)),
            Holder.POOL: _Slots(self.pool_values.__setitem__),
        }

    def install(self, manifest: Manifest) -> object:
        """Returns what has to live while its call runs."""
        with self._lock:
            if manifest.own_modules is not None and self.importer.update(manifest.own_modules):
                self._forget_imported()
            return _Installation(self, manifest).run()

    def ask_for_definition(self, token: int) -> None:
        if (blob := self._ask(Question.DEFINITION, str(token))) is not None:
            self._asked.append(self.install(pickle.loads(self.fetch(blob))))

    def initialize(self, initializer: Callable[..., object], arguments: tuple[Any, ...]) -> None:
        """Runs the initializer. The slots that it sets or changes are the executor's from then on."""
        everything: list[_Slots] = [self.holders[Holder.MAIN], *self.definitions.values()]
        before = [(slots, self._values(slots)) for slots in everything]
        watches = {
            id(value): Snapshot(value, _definitions_among).watch
            for slots in everything
            for reference, value, _ in slots.installed.values()
            if reference[0] is Kind.COPY
        }
        initializer(*arguments)
        changed = {key for key, watch in watches.items() if not watch.holds()}
        for slots, old in before:
            new = self._values(slots)
            differing = (
                name for name in old.keys() | new.keys() if old.get(name, self) is not new.get(name, self)
            )
            slots.pinned.update(differing, (name for name, value in old.items() if id(value) in changed))
        if isinstance(initializer, FunctionType) and initializer.__globals__ is self.main:
            self.holders[Holder.MAIN].pinned |= usage.of_code(initializer.__code__).stores & self.main.keys()

    def _values(self, slots: _Slots) -> dict[str, Any]:
        if not isinstance(slots, _Definition):
            return dict(self.main)
        return (
            dict(slots.value.globals)
            if slots.shape is definitions.NAMESPACE
            else slots.shape.attributes(slots.value)
        )

    def _assign_global(self, name: str, value: object) -> None:
        ResultPickler.callers_names.add(name)
        self.main[name] = value

    def _forget_imported(self) -> None:
        """A module has been reloaded, so its names lead to other objects."""
        self.version += 1
        installed = self.holders[Holder.MAIN].installed
        for name, (reference, value, _) in list(installed.items()):
            if reference[0] is Kind.IMPORTED:
                installed[name] = (ABSENT, value, None)

    def _make_main(self) -> dict[str, Any]:
        def find(module: ModuleType, name: str) -> object:
            """For a global that no code of the script names, such as the class in a pickle that a call
            loads."""
            is_known = name.startswith("__") or name in self.holders[Holder.MAIN].installed
            if not is_known and (blob := self._ask(Question.GLOBAL, name)) is not None:
                self.install(pickle.loads(self.fetch(blob)))
            if name not in vars(module):
                raise AttributeError(f"module '__main__' has no attribute {name!r}")
            return vars(module)[name]

        main = type("module", (ModuleType,), {"__getattr__": find, "__module__": "builtins"})("__main__")
        main.__builtins__ = builtins
        sys.modules["__main__"] = main
        return vars(main)  # type: ignore[no-any-return]


class _Installation:
    """Installs one manifest.

    It makes all definitions first and unpickles copies last, since unpickling may run the script's methods.
    """

    def __init__(self, replica: Replica, manifest: Manifest) -> None:
        self._replica, self._manifest = replica, manifest
        self._definitions: dict[int, _Definition] = {}
        self._copies: dict[int, _Copy] = {}
        # The definitions that differ from what is installed, by their tokens.
        self._records: dict[int, Record] = {}
        # The tokens of those whose copies are still to be assigned.
        self._incomplete: set[int] = set()
        self._failed: list[tuple[_Slots, str, Reference]] = []

    def run(self) -> object:
        manifest = self._manifest
        for name in manifest.submodules:
            with contextlib.suppress(Exception):
                importlib.import_module(name)
        for token, payload in manifest.definitions.items():
            known = self._replica.definitions.get(token)
            if known is not None:
                self._definitions[token] = known
            if known is None or known.payload != payload:
                self._records[token] = pickle.loads(unpack(payload, self._replica.fetch))
        self._incomplete = set(self._records)
        for token in self._in_order_of_creation():
            # The slots that refer to a definition that can't be made meet the same error.
            with contextlib.suppress(Exception):
                self._fill(self._definition(token), self._records[token].attributes.items(), are_copies=False)
        self._fill_slots(are_copies=False)
        for token in self._records:
            self._complete(token)
        self._fill_slots(are_copies=True)
        # Unpickling may have failed for want of a global that was assigned later, so try once more.
        for slots, name, reference in self._failed[:]:
            del slots.installed[name]
            self._assign(slots, name, reference)
        for token in self._records.keys() & self._definitions.keys():
            self._definitions[token].payload = manifest.definitions[token]
        if manifest.all_names is not None:
            _reorder(self._replica.main, manifest.all_names)
        return self._definitions

    def _in_order_of_creation(self) -> list[int]:
        """It decides the order of `__subclasses__`."""
        places = {name: at for at, name in enumerate(self._manifest.all_names or ())}
        named = {it[2][1]: places.get(it[1], 0) for it in self._manifest.slots if it[2][0] is Kind.DEFINITION}
        return sorted(self._records, key=lambda token: named.get(token, len(places)))

    def _fill_slots(self, are_copies: bool) -> None:
        for holder, name, reference in self._manifest.slots:
            slots = self._replica.holders[holder] if isinstance(holder, Holder) else self._definition(holder)
            self._fill(slots, [(name, reference)], are_copies)

    def _fill(self, slots: _Slots, references: Iterable[tuple[str, Reference]], are_copies: bool) -> None:
        for name, reference in references:
            if (reference[0] is Kind.COPY) is are_copies:
                self._assign(slots, name, reference)

    def _assign(self, slots: _Slots, name: str, reference: Reference) -> None:
        before = slots.installed.get(name)
        if (before is not None and before[0] == reference) or name in slots.pinned:
            return
        self._replica.version += 1
        if reference[0] is Kind.ABSENT:
            if before is not None:
                slots.remove(name)
            slots.installed[name] = (reference, None, None)
            return
        try:
            value, part = self._resolve(reference)
        except Exception as error:
            if isinstance(error, ModuleNotFoundError) and self._manifest.all_names is None:
                raise
            cause = (
                error if isinstance(error, ModuleNotFoundError) else f"{name} can't be unpickled: {error!r}"
            )
            value, part = Unavailable(cause), None
            self._failed.append((slots, name, reference))
        # Some slots refuse `Unavailable`. For example, `__defaults__` takes only a tuple.
        with contextlib.suppress(*([TypeError] if type(value) is Unavailable else [])):
            slots.assign(name, value)
        slots.installed[name] = (reference, value, part)

    def _complete(self, token: int) -> None:
        """Assigns a definition's copies, and those of the definitions that it uses."""
        if token not in self._incomplete or token not in self._definitions:
            return
        self._incomplete.remove(token)
        definition, (skeleton, attributes) = self._definitions[token], self._records[token]
        self._complete_all(skeleton.references)
        # A class that is made anew may have failed above, for a module that is missing.
        self._fill(definition, attributes.items(), are_copies=False)
        # Among these are classmethods and properties, which instances among the others may need.
        dunders = [it for it in attributes.items() if it[0].startswith("__")]
        self._fill(definition, [*dunders, *attributes.items()], are_copies=True)
        self._complete_all(attributes.values())
        if definition.shape is not definitions.NAMESPACE:
            for name in definition.installed.keys() - attributes.keys():
                self._assign(definition, name, ABSENT)
        if definition.shape is definitions.CLASS and definition.payload is None:
            _reorder(classes.real_dict(definition.value), list(attributes))

    def _complete_all(self, references: Iterable[Reference]) -> None:
        for kind, token, _ in references:
            if kind is Kind.DEFINITION:
                self._complete(token)

    def _definition(self, token: int) -> _Definition:
        definition = self._definitions.get(token)
        if definition is None:
            value, parts = tokens.find(token), list[object]()
            if value is None:
                make, arguments = self._load(self._records[token].skeleton, parts)
                value = make(*arguments)
                if definitions.shape_of_type(type(value)) is not definitions.CELL:
                    tokens.adopt(token, value)
            definition = self._definitions[token] = self._replica.definitions[token] = _Definition(
                value, parts
            )
            ResultPickler.mirrored[id(value)] = token
            weakref.finalize(definition, ResultPickler.mirrored.pop, id(value), None).atexit = False
            if definition.shape is definitions.CLASS:
                self._replica.classes.append(definition)
        return definition

    def _copy(self, number: int) -> _Copy:
        copy = self._replica.copies.get(number)
        if copy is None:
            pickled, parts = self._manifest.copies[number], list[object]()
            self._complete_all(pickled.references)
            # One of those may hold this very copy.
            copy = self._replica.copies.get(number)
            if copy is None:
                members = self._load(pickled, parts, number)
                copy = self._replica.copies.get(number) or _Copy(members, parts)
                self._replica.copies[number] = copy
        self._copies[number] = copy
        return copy

    def _load(self, pickled: Pickled, parts: list[object], number: int | None = None) -> Any:
        resolved = [self._resolve(reference) for reference in pickled.references]
        parts += (part for _, part in resolved)
        if number in self._replica.copies:
            return None
        return _payload.load_linked(
            unpack(pickled.payload, self._replica.fetch), [value for value, _ in resolved]
        )

    def _resolve(self, reference: Reference) -> tuple[Any, object]:
        kind, first, second = reference
        match kind:
            case Kind.SCALAR:
                return _scalar(first), None
            case Kind.MODULE_CONSTANT:
                held = getattr(names.find(first[0]), first[1], None)
                return (held if type(held) is str and held == second else second), None
            case Kind.IMPORTED:
                return names.find(first, second), None
            case Kind.COPY:
                copy = self._copy(first)
                return copy.members[second], copy
            case Kind.CLASS_DICT:
                return classes.real_dict(self._definition(first).value), None
            case Kind.NAMESPACE_MODULE:
                return self._definition(first).value.module, self._definition(first)
            case _:
                return self._definition(first).value, self._definition(first)


@functools.lru_cache(4096)
def _scalar(pickled: bytes) -> object:
    """Equal ones are the same object, as a constant and the defaults that name it are in the caller."""
    value = pickle.loads(pickled)
    return sys.intern(value) if type(value) is str else value


def _definitions_among(kind: type, values: dict[int, object]) -> list[int]:
    return list(values) if definitions.shape_of_type(kind) else []


def _reorder(mapping: dict[str, Any], keys: list[str]) -> None:
    present = [key for key in keys if key in mapping]
    if list(mapping)[-len(present) :] != present:
        for key in present:
            mapping[key] = mapping.pop(key)


def _add_source(file: str, text: str) -> None:
    # An entry without a time is never compared with a file.
    linecache.cache[file] = (len(text), None, [line + "\n" for line in text.split("\n")[:-1]], file)


def _unless_unavailable(assign: Callable[[str, Any], None]) -> Callable[[str, Any], None]:
    return lambda name, value: None if type(value) is Unavailable else assign(name, value)
