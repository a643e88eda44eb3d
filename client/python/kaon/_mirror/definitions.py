"""The kinds of definition. Each is made empty and then given its attributes, so they may form cycles."""

import builtins
import contextlib
import enum
import functools
import gc
import sys
import typing
import weakref
from collections.abc import Callable
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

from kaon._mirror import caches, classes, libraries, names

Skeleton = tuple[Callable[..., Any], tuple[Any, ...]]

_STARS = {"TypeVarTuple": "*", "ParamSpec": "**"}

CachedFunction: Any = type(functools.cache(abs))


class Namespace:
    """The globals of functions."""

    def __init__(self, globals: dict[str, Any], module: ModuleType | None = None) -> None:
        self.globals = globals
        self.module = module

    def module_name(self) -> str | None:
        """The module whose globals these are, if an executor has that."""
        if self.globals is vars(names.main()):
            return "__main__"
        name = self.globals.get("__name__")
        is_imported = (
            names.is_importable(name) and getattr(sys.modules[str(name)], "__dict__", None) is self.globals
        )
        return name if is_imported else None


def namespace_of_module(name: str) -> Namespace:
    return Namespace(vars(names.find(name)))


class Shape:
    """How one kind of definition is taken apart and put together. This one has its attributes in
    `__dict__`."""

    def skeleton(self, value: Any) -> Skeleton:
        raise NotImplementedError

    def attributes(self, value: Any) -> dict[str, Any]:
        return dict(classes.instance_dict(value) or {})

    def extras(self, value: Any) -> dict[str, Any]:
        """Attributes that it works without, and that go only if they can be copied whole."""
        return {}

    def holders(self, value: Any) -> list[object]:
        """The objects that change when its attributes do."""
        return [classes.instance_dict(value)]

    def checks(self, value: Any) -> list[Callable[[], bool]]:
        """For changes that no holder shows. Each returns whether all is as it is now."""
        return []

    def assign(self, value: Any, name: str, attribute: Any) -> None:
        classes.set_instance_state(value, {name: attribute})

    def remove(self, value: Any, name: str) -> None:
        (classes.instance_dict(value) or {}).pop(name, None)


class _Function(Shape):
    _FIELDS = ("__name__", "__qualname__", "__module__", "__doc__", "__defaults__", "__kwdefaults__")
    # Sets the entries of `__dict__` apart from those.
    _OWN = "."
    # The `dispatch` of a `singledispatch` function has this, so that a new registry empties its cache.
    _REGISTRY = "dispatch registry"

    def skeleton(self, value: FunctionType) -> Skeleton:
        return _make_function, (value.__code__, Namespace(value.__globals__), value.__closure__)

    def attributes(self, value: FunctionType) -> dict[str, Any]:
        found = {name: getattr(value, name) for name in self._FIELDS}
        if annotate := getattr(value, "__annotate__", None):
            found["__annotate__"] = annotate
        elif value.__annotations__:
            found["__annotations__"] = value.__annotations__
        if parameters := getattr(value, "__type_params__", None):
            found["__type_params__"] = parameters
        if value.__globals__ is vars(functools) and value.__code__.co_name == "dispatch":
            found[self._REGISTRY] = _free_variable(value, "registry")
        return found | {self._OWN + name: it for name, it in list(vars(value).items())}

    def holders(self, value: FunctionType) -> list[object]:
        return [value, vars(value)]

    def assign(self, value: FunctionType, name: str, attribute: Any) -> None:
        if name.startswith(self._OWN):
            vars(value)[name[1:]] = attribute
        elif name == self._REGISTRY:
            if isinstance(cache := _free_variable(value, "dispatch_cache"), weakref.WeakKeyDictionary):
                cache.clear()
        else:
            setattr(value, name, attribute)

    def remove(self, value: FunctionType, name: str) -> None:
        vars(value).pop(name[1:], None)


class _Cell(Shape):
    def skeleton(self, value: CellType) -> Skeleton:
        return _make_cell, ()

    def attributes(self, value: CellType) -> dict[str, Any]:
        try:
            return {"cell_contents": value.cell_contents}
        except ValueError:
            return {}

    def holders(self, value: CellType) -> list[object]:
        return [value]

    def assign(self, value: CellType, name: str, attribute: Any) -> None:
        value.cell_contents = attribute

    def remove(self, value: CellType, name: str) -> None:
        del value.cell_contents


class _Class(Shape):
    _SUBSCRIPTIONS = "subscripted models"

    def skeleton(self, value: type) -> Skeleton:
        return classes.make, classes.skeleton(value)

    def attributes(self, value: type) -> dict[str, Any]:
        return classes.attributes(value)

    def holders(self, value: type) -> list[object]:
        return [classes.real_dict(value)]

    def extras(self, value: type) -> dict[str, Any]:
        found = libraries.subscriptions(value) if libraries.is_generic_model(value) else []
        return {self._SUBSCRIPTIONS: found} if found else {}

    def checks(self, value: type) -> list[Callable[[], bool]]:
        if not libraries.is_generic_model(value):
            return []
        subclasses: list[type] = type.__subclasses__(value)
        return [lambda: type.__subclasses__(value) == subclasses]

    def assign(self, value: type, name: str, attribute: Any) -> None:
        if name != self._SUBSCRIPTIONS:
            classes.assign(value, name, attribute)
        elif type(attribute) is list:
            # It relies on a private function of pydantic, and models work without it.
            with contextlib.suppress(Exception):
                libraries.register_subscriptions(value, attribute)

    def remove(self, value: type, name: str) -> None:
        classes.remove(value, name)


class _EnumMember(Shape):
    def skeleton(self, value: enum.Enum) -> Skeleton:
        base = classes.native_base(type(value))
        if base is object:
            content: Any = ()
        elif hasattr(base, "__getnewargs__"):
            content = base.__getnewargs__(value)
        else:
            content = (list(value),) if base is frozenset else base.__reduce__(value)[1]  # type: ignore[call-overload]
        return classes.make_instance, (type(value), content)

    def attributes(self, value: enum.Enum) -> dict[str, Any]:
        return classes.instance_state(value)


class _Namespace(Shape):
    """Its attributes are globals, which travel only if they are needed."""

    def skeleton(self, value: Namespace) -> Skeleton:
        return _make_namespace, (str(value.globals.get("__name__")),)

    def attributes(self, value: Namespace) -> dict[str, Any]:
        return {}

    def holders(self, value: Namespace) -> list[object]:
        return []

    def assign(self, value: Namespace, name: str, attribute: Any) -> None:
        value.globals[name] = attribute

    def remove(self, value: Namespace, name: str) -> None:
        value.globals.pop(name, None)


class _CachedFunction(Shape):
    _ENTRIES = "cached results"
    _CLEARS = "times cleared"

    def skeleton(self, value: Any) -> Skeleton:
        return caches.make, (value.__wrapped__, value.cache_parameters())

    def attributes(self, value: Any) -> dict[str, Any]:
        clears = caches.count_clears(value)
        return super().attributes(value) | ({self._CLEARS: clears} if clears else {})

    def holders(self, value: Any) -> list[object]:
        return [vars(value), caches.table(value)]

    def checks(self, value: Any) -> list[Callable[[], bool]]:
        if caches.table(value):
            return []
        clears = caches.count_clears(value)
        return [lambda: caches.count_clears(value) == clears]

    def extras(self, value: Any) -> dict[str, Any]:
        # With the count, equal entries are filled in again after a clearing.
        entries = caches.entries(value)
        return {self._ENTRIES: [caches.count_clears(value), entries]} if entries else {}

    def assign(self, value: Any, name: str, attribute: Any) -> None:
        if name == self._CLEARS:
            value.cache_clear()
        elif name != self._ENTRIES:
            super().assign(value, name, attribute)
        elif type(attribute) is list:
            with contextlib.suppress(Exception):
                caches.fill(value, attribute[1])

    def remove(self, value: Any, name: str) -> None:
        if name == self._ENTRIES:
            value.cache_clear()
        super().remove(value, name)


class _NewType(Shape):
    def skeleton(self, value: Any) -> Skeleton:
        return classes.make_instance, (type(value), ())


class _TypeVariable(Shape):
    def skeleton(self, value: Any) -> Skeleton:
        options = {
            name: True for name in ("covariant", "contravariant", "infer_variance") if _dunder(value, name)
        }
        options |= {"bound": bound} if (bound := _dunder(value, "bound")) not in (None, type(None)) else {}
        if sys.version_info >= (3, 13) and value.has_default():
            options["default"] = value.__default__
        constraints = _dunder(value, "constraints") or ()
        return _make_type_variable, (type(value), value.__name__, value.__module__, constraints, options)


class _TypeAlias(Shape):
    """An alias evaluates its value when that is first wanted, so it may refer to itself."""

    def skeleton(self, value: Any) -> Skeleton:
        return _make_type_alias, (value.__name__, value.__module__, value.__type_params__)

    def attributes(self, value: Any) -> dict[str, Any]:
        try:
            return {"value": value.__value__}
        except NameError:
            return {}

    def assign(self, value: Any, name: str, attribute: Any) -> None:
        [evaluate] = (it for it in gc.get_referents(value) if isinstance(it, FunctionType))
        evaluate.__globals__["_value"] = attribute


FUNCTION, CELL, CLASS, ENUM_MEMBER, NAMESPACE = _Function(), _Cell(), _Class(), _EnumMember(), _Namespace()
_BY_TYPE: dict[object, Shape] = {
    FunctionType: FUNCTION,
    CellType: CELL,
    Namespace: NAMESPACE,
    CachedFunction: _CachedFunction(),
    typing.NewType: _NewType(),
    **{getattr(typing, name, None): _TypeVariable() for name in ("TypeVar", "ParamSpec", "TypeVarTuple")},
    getattr(typing, "TypeAliasType", None): _TypeAlias(),
}
_BY_TYPE_ID = {id(kind): shape for kind, shape in _BY_TYPE.items()}


def shape_of_type(kind: type) -> Shape | None:
    """The shape of those of its instances that are definitions."""
    if issubclass(kind, type):
        return CLASS
    return ENUM_MEMBER if isinstance(kind, enum.EnumMeta) else _BY_TYPE_ID.get(id(kind))


def shape_of(value: Any) -> Shape | None:
    """Its shape, if it is a definition."""
    shape = shape_of_type(type(value))
    if shape is None or shape is CELL:
        return shape
    if shape is NAMESPACE:
        return shape if value.module_name() is None else None
    if shape is ENUM_MEMBER:
        return shape if shape_of(type(value)) else None
    if shape is CLASS and names.is_native(value):
        return None
    return None if names.has_importable_name(value) else shape


def _free_variable(function: FunctionType, name: str) -> object:
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    with contextlib.suppress(KeyError, ValueError):
        return cells[name].cell_contents
    return None


def _dunder(value: object, name: str) -> Any:
    with contextlib.suppress(AttributeError, NameError):
        return getattr(value, f"__{name}__")
    return None


def _make_function(code: CodeType, namespace: Namespace, cells: tuple[CellType, ...] | None) -> FunctionType:
    return FunctionType(code, namespace.globals, None, None, cells)


def _make_cell() -> CellType:
    return CellType()


def _make_namespace(name: str) -> Namespace:
    module = ModuleType(name)
    vars(module)["__builtins__"] = builtins
    return Namespace(vars(module), module)


def _make_type_variable(
    kind: Any, name: str, module: str, constraints: tuple[Any, ...], options: dict[str, Any]
) -> object:
    variable = kind(name, *constraints, **options)
    variable.__module__ = module
    return variable


def _make_type_alias(name: str, module: str | None, parameters: tuple[Any, ...]) -> object:
    """Only the `type` statement makes a lazy one, and that makes parameters of its own."""

    def evaluate(*own: Any) -> object:
        value, exchanged = namespace["_value"], dict(zip(parameters, own, strict=True))
        if isinstance(value, typing.TypeVar):
            return exchanged.get(value, value)
        used = [exchanged.get(it, it) for it in getattr(value, "__parameters__", ()) if own]
        return (
            value[tuple(next(iter(it)) if _STARS.get(type(it).__name__) == "*" else it for it in used)]
            if used
            else value
        )

    declared = []
    for at, it in enumerate(parameters):
        bound = f": _given[{at}].__bound__" if isinstance(it, typing.TypeVar) and it.__bound__ else ""
        default = f" = _given[{at}].__default__" if getattr(it, "has_default", bool)() else ""
        declared.append(f"{_STARS.get(type(it).__name__, '')}{it.__name__}{bound}{default}")
    namespace: dict[str, Any] = {"__name__": module, "_given": parameters, "_evaluate": evaluate}
    brackets = f"[{', '.join(declared)}]" if declared else ""
    exec(f"type {name}{brackets} = _evaluate({', '.join(it.__name__ for it in parameters)})", namespace)
    return namespace[name]
