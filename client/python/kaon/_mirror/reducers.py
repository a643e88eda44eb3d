"""Pickles the parts of functions and classes that `pickle` can't."""

import functools
import gc
import marshal
import sys
import types
import weakref
from collections.abc import Callable
from typing import Any

from kaon._mirror import classes, names

Reduction = tuple[Any, ...]
Reducer = Callable[[Any], Any]

_UNNAMED_TYPES = {id(kind): name for name, kind in vars(types).items() if isinstance(kind, type)}


def of_type(kind: type) -> Reducer | None:
    if issubclass(kind, property | classmethod | staticmethod):
        return _property if issubclass(kind, property) else _method_wrapper
    return _REDUCERS.get(id(kind)) or _BY_NAME.get(f"{kind.__module__}.{kind.__name__}")


def unnamed_type(kind: type) -> Reduction | None:
    """For such as the type of functions, which is not in `builtins`."""
    name = _UNNAMED_TYPES.get(id(kind))
    return None if name is None or names.declared(kind) else (names.find, ("types", name))


def with_state(make: Callable[..., object], arguments: tuple[Any, ...], value: object) -> Reduction:
    return make, arguments, classes.instance_state(value) or None, None, None, classes.set_instance_state


def _code(code: types.CodeType) -> Reduction:
    return marshal.loads, (_marshaled(code, code.co_filename),)


@functools.lru_cache(4096)
def _marshaled(code: types.CodeType, _file: str) -> bytes:
    """Marshal's bytes depend on reference counts, so the first ones are kept. Code is equal whatever its
    file."""
    return marshal.dumps(code)


def _method(method: types.MethodType) -> Reduction:
    if name := names.of_method(method):
        return names.find, name
    return types.MethodType, (method.__func__, method.__self__)


def _builtin(function: types.BuiltinMethodType) -> Any:
    name = names.of_method(function)
    return (names.find, name) if name else NotImplemented


def _property(value: property) -> Reduction:
    parts = (type(value), value.fget, value.fset, value.fdel, value.__doc__)
    return with_state(_make_property, parts, value)


def _make_property(kind: type[property], *parts: Any) -> property:
    value = property.__new__(kind)
    property.__init__(value, *parts)
    return value


def _method_wrapper(value: Any) -> Reduction:
    return with_state(_make_method_wrapper, (type(value), value.__func__), value)


def _make_method_wrapper(kind: type, function: object) -> object:
    base = classes.native_base(kind)
    value = base.__new__(kind)
    base.__init__(value, function)
    return value


def _cached_property(value: "functools.cached_property[Any]") -> Reduction:
    """Before Python 3.12 it has a lock."""
    return type(value), (value.func,), {name: it for name, it in vars(value).items() if name != "lock"}


def _forward_reference(value: Any) -> Reduction:
    """What it has been evaluated to is only a cache."""
    state = classes.instance_state(value)
    if "__forward_evaluated__" in state:
        state |= {"__forward_evaluated__": False, "__forward_value__": None}
    if isinstance(namespace := state.get("__globals__"), dict) and namespace is vars(names.main()):
        state["__globals__"] = Call(vars, Call(names.main))
    return classes.make_instance, (type(value), ()), state, None, None, classes.set_instance_state


class Call:
    """It is unpickled as its result."""

    def __init__(self, function: Callable[..., object], *arguments: object) -> None:
        self._reduction = (function, arguments)

    def __reduce__(self) -> Reduction:
        return self._reduction


def _weak_container(value: Any) -> Reduction:
    items = list(value) if isinstance(value, weakref.WeakSet) else list(value.items())
    return type(value), (), items, None, None, _fill_weak_container


def _fill_weak_container(value: Any, items: list[Any]) -> None:
    value.update(items)
    # What keeps them alive in the caller may not have come along.
    value._inherited_items = items


def _dataclass_marker(value: object) -> Any:
    name = next((name for name, it in vars(sys.modules["dataclasses"]).items() if it is value), None)
    return NotImplemented if name is None else (names.find, ("dataclasses", name))


def _descriptor(value: Any) -> Reduction:
    return _find_descriptor, (value.__objclass__, value.__name__)


def _find_descriptor(kind: type, name: str) -> object:
    return kind.__dict__[name]


_BY_TYPE: dict[object, Reducer] = {
    types.CodeType: _code,
    types.MethodType: _method,
    types.BuiltinMethodType: _builtin,
    types.MappingProxyType: lambda value: (types.MappingProxyType, tuple(gc.get_referents(value))),
    types.GetSetDescriptorType: _descriptor,
    types.ClassMethodDescriptorType: _descriptor,
    type({}.keys()): lambda keys: (dict.keys, (dict.fromkeys(keys),)),
    type({}.values()): lambda values: (dict.values, (dict(enumerate(values)),)),
    type({}.items()): lambda items: (dict.items, (dict(items),)),
    functools.cached_property: _cached_property,
    weakref.WeakKeyDictionary: _weak_container,
    weakref.WeakValueDictionary: _weak_container,
    weakref.WeakSet: _weak_container,
}
_REDUCERS = {id(kind): reducer for kind, reducer in _BY_TYPE.items()}
# To import their modules would delay every executor's start.
_BY_NAME: dict[str, Reducer] = {
    "annotationlib.ForwardRef": _forward_reference,
    "typing.ForwardRef": _forward_reference,
    "dataclasses._FIELD_BASE": _dataclass_marker,
    "dataclasses._HAS_DEFAULT_FACTORY_CLASS": _dataclass_marker,
    "dataclasses._MISSING_TYPE": _dataclass_marker,
}
