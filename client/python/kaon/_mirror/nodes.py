"""What a call can need from the caller. Each node knows what else it needs, and when it has changed."""

import abc
import builtins
import contextlib
import linecache
import pickle
import sys
from concurrent import futures
from types import CellType, CodeType, FunctionType, ModuleType
from typing import TYPE_CHECKING, Any

from kaon._mirror import classes, definitions, logs, names, registries, sources, tokens, usage
from kaon._mirror.copies import Node
from kaon._mirror.definitions import Namespace, Shape
from kaon._mirror.manifest import ABSENT, Blob, Holder, Payload, Pickled, Record, Reference, pack
from kaon._native import Watch

if TYPE_CHECKING:
    from kaon._mirror.graph import Graph

_NO_WATCH = Watch()


class MutableNode(Node):
    """A node that is read again when it has changed."""

    def __init__(self) -> None:
        self.needs = []
        self.watch = _NO_WATCH
        self.slots: list[tuple[Holder | int, str, Reference]] = []
        self.blobs: list[Blob] = []
        self._is_read = False

    def refresh(self, graph: "Graph") -> None:
        if not (self._is_read and self.is_unchanged() and graph.copier.are_current(self.needs)):
            self.forget()
            self.read(graph)
            self._is_read = True

    def forget(self) -> None:
        self._is_read, self.needs, self.slots, self.watch = False, [], [], _NO_WATCH

    def is_unchanged(self) -> bool:
        return self.watch.holds()

    def read(self, graph: "Graph") -> None:
        raise NotImplementedError

    def refer(self, graph: "Graph", value: object) -> Reference:
        reference, node = graph.copier.link(value)
        if node is not None:
            self.needs.append(node)
        return reference

    def refer_if_whole(self, graph: "Graph", value: object) -> Reference | None:
        """As `refer`, but gives None if part of the value can't be pickled or is shared with the caller."""
        reference, node = graph.copier.link(value)
        if node is None or not graph.copier.is_self_contained(node):
            return None
        self.needs.append(node)
        return reference


class Global(MutableNode):
    """One global variable."""

    def __init__(self, namespace: dict[str, Any], name: str) -> None:
        super().__init__()
        self._namespace, self._name = namespace, name

    def read(self, graph: "Graph") -> None:
        namespace, name = self._namespace, self._name
        self.watch = Watch(items=[(namespace, name)])
        holder: Holder | int = Holder.MAIN
        if namespace is not graph.main:
            self.needs.append(definition := graph.definition(Namespace(namespace)))
            holder = definition.token
        value = namespace.get(name, _added_builtin(name, self))
        self.slots = [(holder, name, ABSENT if value is self else self.refer(graph, value))]
        if name == "__annotations__" and isinstance(value, dict):
            self.needs += (graph.global_(namespace, it) for it in usage.of_annotation(list(value.values())))


def _added_builtin(name: str, default: object) -> object:
    """What the script or `gettext.install` has put among the builtins goes as a global."""
    value = vars(builtins).get(name, default)
    is_standard = getattr(value, "__module__", None) in ("builtins", "io", "_io", "_sitebuiltins")
    return (
        default if is_standard or name.startswith("__") or name in ("Ellipsis", "NotImplemented") else value
    )


class AllGlobals(MutableNode):
    """For code that can look up any global, or with `only_classes`, any subclass."""

    def __init__(self, namespace: dict[str, Any], only_classes: bool) -> None:
        super().__init__()
        self.namespace, self.only_classes = namespace, only_classes

    def read(self, graph: "Graph") -> None:
        self.watch = Watch([self.namespace])
        # IPython keeps every cell's text and value among the globals.
        hidden = getattr(getattr(self.namespace.get("get_ipython"), "__self__", None), "user_ns_hidden", ())
        for name, value in list(self.namespace.items()):
            is_system = name in hidden or (
                name.startswith("__") and name not in ("__all__", "__annotations__")
            )
            if isinstance(value, type) if self.only_classes else not (is_system or _holds_futures(value)):
                self.needs.append(graph.global_(self.namespace, name))


def _holds_futures(value: object) -> bool:
    """Such a container grows with every call, and is of no use to any."""
    if type(value) not in (list, set, dict) or not isinstance(value, list | set | dict):
        return False
    first = next(iter(value.items() if isinstance(value, dict) else value), ())
    return any(isinstance(it, futures.Future) for it in (first if type(first) is tuple else (first,)))


class Code(MutableNode):
    """The code of a function. It needs the globals that it names."""

    def __init__(self, code: CodeType, namespace: dict[str, Any]) -> None:
        super().__init__()
        self._code, self._namespace = code, namespace
        self.usage = usage.of_code(code)

    def read(self, graph: "Graph") -> None:
        namespace, used = self._namespace, self.usage
        module = Namespace(namespace).module_name()
        if module not in (None, "__main__"):
            self.needs += graph.module(module)
            return
        self.needs.append(graph.source(self._code))
        self.needs += (graph.global_(namespace, name) for name in used.globals if name != "__builtins__")
        if used.is_dynamic:
            self.needs.append(graph.all_globals(namespace, False))
        elif "__subclasses__" in used.names:
            self.needs.append(graph.all_globals(graph.main, True))
        if any(name.partition(".")[0] not in sys.stdlib_module_names for name in used.imports):
            self.needs.append(graph.own_code)


class Source(MutableNode):
    """The text of a script or a cell, for tracebacks."""

    def __init__(self, code: CodeType) -> None:
        super().__init__()
        self._code = code

    def read(self, graph: "Graph") -> None:
        file = self._code.co_filename
        lines = linecache.getlines(file)
        if not lines and file != "<string>":
            lines = getattr(linecache, "_getlines_from_code", lambda _: [])(self._code)
        if lines:
            self.slots = [(Holder.SOURCES, file, self.refer(graph, "".join(lines)))]


class Module(Node):
    """An imported package, whose submodules code may reach as attributes."""

    def __init__(self, name: str) -> None:
        self.name, self.needs = name, []


class Definition(MutableNode):
    """A function, a class or the like that can't be imported, and the current `Record` of it."""

    def __init__(self, value: Any, shape: Shape) -> None:
        super().__init__()
        self.value, self.shape = value, shape
        self.token = tokens.new() if isinstance(value, CellType) else tokens.of(value)
        self.reduction = (tokens.get, (self.token,))
        self.payload: Payload = b""
        self._record: Record | None = None
        self._skeleton: Pickled | None = None
        self._skeleton_needs: list[Node] = []
        self._skeleton_blobs: list[Blob] = []
        self._first_code = value.__code__ if shape is definitions.FUNCTION else None
        self._abc_version: object = None

    def is_unchanged(self) -> bool:
        has_new_abcs = self.shape is definitions.CLASS and self._abc_version != abc.get_cache_token()
        return not has_new_abcs and self.watch.holds()

    def read(self, graph: "Graph") -> None:
        value, self._abc_version = self.value, abc.get_cache_token()
        if declared := names.declared(value):
            # It is then found by its name too, as `pickle` in a call expects.
            module = vars(sys.modules[declared[0]])
            self.needs.append(graph.global_(module, declared[1].partition(".")[0]))
        if self._skeleton is None:
            skeleton = self.shape.skeleton(value)
            self._skeleton = graph.copier.dump_skeleton(skeleton, self._skeleton_needs, self._skeleton_blobs)
        self.needs += self._skeleton_needs
        # Asking for some attributes makes them, which must not count as a change.
        self.shape.attributes(value)
        self.watch = Watch(self.shape.holders(value), checks=self.shape.checks(value))
        attributes, namespace = self.shape.attributes(value), graph.main
        if isinstance(value, FunctionType):
            namespace = value.__globals__
            self.needs.append(graph.code(value))
            if value.__code__ is not self._first_code:
                attributes["__code__"] = value.__code__
        self.needs += graph.annotated(namespace, attributes)
        if self.shape is definitions.CLASS and "__required_keys__" in attributes:
            # A TypedDict has its own way to keep annotations.
            with contextlib.suppress(Exception):
                self.needs += graph.annotated(namespace, {"__annotations__": value.__annotations__})
        record = Record(self._skeleton, {name: self.refer(graph, it) for name, it in attributes.items()})
        for name, extra in self.shape.extras(value).items():
            if reference := self.refer_if_whole(graph, extra):
                record.attributes[name] = reference
        if record != self._record:
            self._record, self.blobs = record, list(self._skeleton_blobs)
            self.payload = pack(pickle.dumps(record), graph.share, self.blobs)


class OwnCode(MutableNode):
    """The caller's own modules, and what has been registered with them."""

    def __init__(self) -> None:
        super().__init__()
        self.payload: Payload | None = None
        # The modules that derive a class from one in another own module, in the order of their imports, and
        # whether an own module calls `__subclasses__`, for which an executor must import those.
        self.deriving_modules: list[str] = []
        self.lists_subclasses = False
        self._body = b""
        self._sizes = (0, 0)

    def is_unchanged(self) -> bool:
        return self._sizes == (len(sys.modules), len(vars(names.main()))) and self.watch.holds()

    def read(self, graph: "Graph") -> None:
        self._sizes = (len(sys.modules), len(graph.main))
        modules = graph.own_modules.imported()
        if (body := pickle.dumps(graph.own_modules.table())) != self._body:
            self._body, self.blobs = body, []
            self.payload = pack(body, graph.share, self.blobs)
        order = {name: at for at, name in enumerate(modules)} | {"__main__": len(modules)}
        self._read_subclasses(graph, modules)
        empty = []
        for at, (name, module) in enumerate(modules.items()):
            for path, container in registries.in_module(module):
                if registries.has_entry_from(container, lambda it, at=at: order.get(str(it), -1) > at):  # type: ignore[misc]
                    self.needs.append(graph.registry(name, path, container))
                elif not container:
                    empty.append(container)
        self.watch = Watch(empty, [(names.module_dict(it), "__spec__") for it in modules.values()])

    def _read_subclasses(self, graph: "Graph", modules: dict[str, ModuleType]) -> None:
        def derived_classes(namespace: dict[str, Any]) -> list[str]:
            home = namespace.get("__name__")
            return [
                name
                for name, value in list(namespace.items())
                if issubclass(type(value), type)
                and value.__module__ == home
                and any(it.__module__ != home and it.__module__ in modules for it in value.__mro__)
            ]

        namespaces = {name: names.module_dict(module) for name, module in modules.items()}
        self.deriving_modules = [name for name, it in namespaces.items() if derived_classes(it)]
        contents = (sources.content(name, it) or b"" for name, it in namespaces.items())
        self.lists_subclasses = any(b"__subclasses__" in it for it in contents)
        if self.lists_subclasses:
            self.needs += (graph.global_(graph.main, name) for name in derived_classes(graph.main))


class Registry(MutableNode):
    """A container in an own module, whose contents go to executors. See `registries`."""

    def __init__(self, name: str, container: object) -> None:
        super().__init__()
        self.container, self._name = container, name

    def read(self, graph: "Graph") -> None:
        self.watch = Watch([self.container])
        # An object that holds more than settings, such as a model, is left as the executor's import made it.
        if self._name.endswith(".__dict__") and not registries.is_plain(self.container):
            return
        if reference := self.refer_if_whole(graph, registries.contents(self.container)):
            self.slots = [(Holder.REGISTRIES, self._name, reference)]


class Loggers(MutableNode):
    """The settings of the caller's loggers."""

    def __init__(self) -> None:
        super().__init__()
        self._settings: dict[str, object] = {}

    def read(self, graph: "Graph") -> None:
        def is_portable(value: Any) -> bool:
            """Whether it can run in an executor without importing an installed package there."""
            module = str((value if isinstance(value, type | FunctionType) else type(value)).__module__)
            return module == "logging" or not names.is_importable(module) or graph.own_modules.is_own(module)

        found, self.watch = logs.capture(is_portable)
        for name, settings in found.items():
            if settings != self._settings.get(name) and (
                name in self._settings or not logs.is_default(settings)
            ):
                self._settings[name] = settings
        self.slots = [(Holder.LOGGERS, name, self.refer(graph, it)) for name, it in self._settings.items()]


class Constant(MutableNode):
    """A value that the pool itself sends, such as the initializer and its arguments."""

    def __init__(self, name: str, value: object) -> None:
        super().__init__()
        self._name, self._value = name, value

    def read(self, graph: "Graph") -> None:
        self.slots = [(Holder.POOL, self._name, self.refer(graph, self._value))]


def submodules(package: str, attributes: set[str], absent: list[tuple[dict[str, Any], object]]) -> list[str]:
    """Those that the caller has imported, and that code with these attributes could reach."""
    module, found = sys.modules.get(package), []
    if isinstance(module, ModuleType) and "__path__" in (own := classes.instance_dict(module) or {}):
        prefix = f"{package}."
        if "getattr" in attributes:
            attributes = attributes | {it[len(prefix) :] for it in list(sys.modules) if it.startswith(prefix)}
        for attribute in sorted(attributes):
            if prefix + attribute in sys.modules and attribute in own:
                found += [prefix + attribute, *submodules(prefix + attribute, attributes - {"getattr"}, [])]
            elif attribute not in own:
                absent.append((own, attribute))
    return found
