"""All that a pool's calls have needed from the caller, and the way from a call to what it needs."""

import sys
import weakref
from collections.abc import Callable, Iterable
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any, TypeVar

from kaon._mirror import classes, definitions, names, registries, snapshot, usage
from kaon._mirror.copies import Copier, Link, Node
from kaon._mirror.definitions import Namespace
from kaon._mirror.manifest import Kind, Share
from kaon._mirror.nodes import (
    AllGlobals,
    Code,
    Definition,
    Global,
    Loggers,
    Module,
    MutableNode,
    OwnCode,
    Registry,
    Source,
)
from kaon._mirror.own_modules import OwnModules

N = TypeVar("N", bound=Node)

_STREAMS = ("stdout", "stderr", "stdin", "__stdout__", "__stderr__", "__stdin__")


class Graph:
    """One thread uses it at a time."""

    def __init__(self, share: Share) -> None:
        self.share = share
        self.main = vars(names.main())
        self.copier = Copier(share, self._link_by_name, self._maybe_named)
        self.own_modules = OwnModules(share)
        self.own_code, self.loggers = OwnCode(), Loggers()
        # An executor may hold on to what is in these. A class that has no name stays until `drop_unused`.
        self._classes: dict[int, Definition] = {}
        self._globals: dict[str, Global] = {}
        # A key holds only the ids of objects that its node keeps alive.
        self._nodes: weakref.WeakValueDictionary[object, Any] = weakref.WeakValueDictionary()
        self._class_dicts: weakref.WeakValueDictionary[int, Definition] = weakref.WeakValueDictionary()
        self._index = names.ModuleIndex()
        self._is_indexed = False

    def collect(self, roots: Iterable[Node]) -> list[Node]:
        """All that the roots need, as it is now. Outside of cycles, each comes after what it needs."""
        self._is_indexed = False
        self.copier.begin_round()
        found: list[Node] = []
        seen: set[Node] = set()
        stack: list[tuple[Node | None, Any]] = [(None, iter(roots))]
        while stack:
            node = next((it for it in stack[-1][1] if it not in seen), None)
            if node is not None:
                seen.add(node)
                if isinstance(node, MutableNode):
                    node.refresh(self)
                stack.append((node, iter(node.needs)))
            elif (done := stack.pop()[0]) is not None:
                found.append(done)
        return found

    def drop_unused(self) -> None:
        """Lets go of the objects that globals no longer hold."""
        self._classes = {key: it for key, it in self._classes.items() if names.declared(it.value)}
        for variable in self._globals.values():
            if not variable.is_unchanged():
                variable.forget()
        seen: set[Node] = set()
        stack: list[Node] = [*self._globals.values(), *self._classes.values(), self.own_code, self.loggers]
        while stack:
            if (node := stack.pop()) not in seen:
                seen.add(node)
                stack += node.needs
        self.copier.keep_only(seen)

    def definition(self, value: Any) -> Definition:
        shape = definitions.shape_of_type(type(value))
        assert shape is not None
        key = ("definition", id(value.globals if shape is definitions.NAMESPACE else value))
        node = self._node(key, lambda: Definition(value, shape))
        if shape is definitions.CLASS:
            self._classes[id(value)] = self._class_dicts[id(classes.real_dict(value))] = node
        return node

    def global_(self, namespace: dict[str, Any], name: str) -> Global:
        if namespace is self.main:
            return self._globals.get(name) or self._globals.setdefault(name, Global(namespace, name))
        return self._node(("global", id(namespace), name), lambda: Global(namespace, name))

    def all_globals(self, namespace: dict[str, Any], only_classes: bool) -> AllGlobals:
        return self._node(("all", id(namespace), only_classes), lambda: AllGlobals(namespace, only_classes))

    def code(self, function: FunctionType) -> Code:
        code, namespace = function.__code__, function.__globals__
        return self._node(("code", id(code), id(namespace)), lambda: Code(code, namespace))

    def source(self, code: CodeType) -> Source:
        return self._node(("source", code.co_filename), lambda: Source(code))

    def registry(self, module: str, path: str, container: object) -> Registry:
        return self._node(("registry", id(container)), lambda: Registry(f"{module}:{path}", container))

    def module(self, name: str) -> list[Node]:
        """What it takes to import a module as the caller has it."""
        return [self.own_code] if self.own_modules.is_own(name) else []

    def whole_module(self, module: ModuleType) -> list[Node]:
        """What code needs that has the module itself."""
        name = names.module_dict(module).get("__name__")
        if module is names.main() or not self.is_imported(module):
            return [self.all_globals(names.module_dict(module), False)]
        return [self._node(("module", name), lambda: Module(str(name))), *self.module(str(name))]

    def is_imported(self, module: ModuleType) -> bool:
        name = names.module_dict(module).get("__name__")
        return module is names.main() or names.is_importable(name)

    def annotated(self, namespace: dict[str, Any], attributes: dict[str, Any]) -> list[Node]:
        """The globals that a definition's annotations name in strings."""
        annotations = attributes.get("__annotations__")
        if not isinstance(annotations, dict) or Namespace(namespace).module_name() not in (None, "__main__"):
            return []
        return [self.global_(namespace, it) for it in usage.of_annotation(list(annotations.values()))]

    def _node(self, key: object, make: Callable[[], N]) -> N:
        node: N | None = self._nodes.get(key)
        if node is None:
            node = self._nodes[key] = make()
        return node

    def _group(self, nodes: list[Node]) -> Node | None:
        if len(nodes) <= 1:
            return nodes[0] if nodes else None
        group = Node()
        group.needs = nodes
        return group

    def _maybe_named(self, kind: type, values: dict[int, Any]) -> set[int]:
        if definitions.shape_of_type(kind) is not None or issubclass(kind, ModuleType):
            return set(values)
        found = self._current_index().among(values) | (
            values.keys() & {id(getattr(sys, it, None)) for it in _STREAMS}
        )
        if kind is dict:
            found.update(key for key, it in values.items() if "__name__" in it or "__module__" in it)
        return found

    def _current_index(self) -> names.ModuleIndex:
        if not self._is_indexed:
            self._is_indexed = True
            self._index.update()
        return self._index

    def _link_by_name(self, value: Any) -> Link | None:
        """Links to anything that is not to be copied."""
        kind = type(value)
        if kind is tuple or id(kind) in snapshot.ATOM_IDS:
            return None
        if definitions.shape_of_type(kind) is not None:
            return self._link_definition(value)
        if issubclass(kind, ModuleType):
            return self._link_module(value)
        if kind is dict and (link := self._link_dict(value)):
            return link
        if kind is BuiltinFunctionType or kind is CodeType:
            return None
        stream = (
            next((it for it in _STREAMS if getattr(sys, it, None) is value), None)
            if kind.__dictoffset__
            else None
        )
        name = ("sys", stream) if stream else self._name_in_module(value)
        if name is None:
            return None
        needs = self.module(name[0])
        if needs and registries.is_small_container(value):
            needs.append(self.registry(*name, value))
        elif needs and (attributes := registries.attributes_of(value)) is not None:
            needs.append(self.registry(name[0], f"{name[1]}.__dict__", attributes))
        return (Kind.IMPORTED, *name), self._group(needs)

    def _name_in_module(self, value: object) -> names.Name | None:
        if str(type(value).__module__).startswith("kaon._mirror"):
            return None
        return self._current_index().name_of(value)

    def _link_definition(self, value: Any) -> Link | None:
        if definitions.shape_of(value) is None:
            name = names.declared(value) if isinstance(value, type | FunctionType) else None
            return name and ((Kind.IMPORTED, *name), self._group(self.module(name[0])))
        # A library may offer a function or a class under another name than its own.
        is_elsewhere = isinstance(value, type | FunctionType) and names.is_importable(value.__module__)
        if is_elsewhere and (name := self._name_in_module(value)):
            return (Kind.IMPORTED, *name), self._group(self.module(name[0]))
        node = self.definition(value)
        return (Kind.DEFINITION, node.token, None), node

    def _link_module(self, module: ModuleType) -> Link:
        needs, attributes = self.whole_module(module), names.module_dict(module)
        if self.is_imported(module):
            name = "__main__" if module is names.main() else attributes["__name__"]
            return (Kind.IMPORTED, name, ""), self._group(needs)
        namespace = self.definition(Namespace(attributes))
        return (Kind.NAMESPACE_MODULE, namespace.token, None), self._group([namespace, *needs])

    def _link_dict(self, value: dict[Any, Any]) -> Link | None:
        if "__module__" in value and (owner := self._class_dicts.get(id(value))):
            return (Kind.CLASS_DICT, owner.token, None), owner
        module = Namespace(value).module_name() if "__name__" in value else None
        if module is None:
            return None
        return (Kind.IMPORTED, module, "__dict__"), self._group(self.whole_module(sys.modules[module]))
