"""Actors: instances that live in executors of their own."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from kaon import _arguments, _routes
from kaon._native import Target

if TYPE_CHECKING:
    from kaon._future import Future

# In an actor's executor: the instance.
_instance: Any = None


def construct(make: Callable[..., object], /, *args: Any, **kwargs: Any) -> None:
    """An actor's first call."""
    global _instance
    _instance = make(*args, **kwargs)


class Method:
    """The function of any further call. It names the class, so that the globals which that uses go along."""

    # An executor may use one copy for every call.
    is_kaon_handle = True

    def __init__(self, kind: object, name: str) -> None:
        self.kind, self.name = kind, name

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return getattr(_instance, self.name)(*args, **kwargs)


class Actor:
    """A handle to an instance that `Executor.actor` has made.

    Each public method of the instance, and calling the handle itself, starts a call and gives its future. One
    caller's calls run in order. The handle can be passed to a call of the same pool, or captured by it.
    """

    is_kaon_handle = True

    def __init__(self, route: _routes.Route, target: Target, kind: object, name: str) -> None:
        self._route, self._target, self._kind, self._name = route, target, kind, name
        self._is_detached = False

    def __getattr__(self, name: str) -> Callable[..., "Future[Any]"]:
        if name.startswith("_"):
            raise AttributeError(f"an actor's handle has only its public methods, and not {name}")
        return vars(self).setdefault(name, self._method(name))  # type: ignore[no-any-return]

    def __call__(self, /, *args: Any, **kwargs: Any) -> "Future[Any]":
        return self._method("__call__")(*args, **kwargs)

    def __repr__(self) -> str:
        return f"<kaon.Actor {self._name}>"

    def __reduce__(self) -> tuple[Any, ...]:
        references = _arguments.current()
        if references is not None:
            references.actors.append(self._target)
        elif self._route.is_nested and not self._is_detached:
            # Nobody can tell when the copy in a call's value is unpickled, or how often.
            self._target.detach()
            self._is_detached = True
        return _find, (self._route.pool_id, self._target.actor_id, self._name)

    def _method(self, name: str) -> Callable[..., "Future[Any]"]:
        """It refers to the actor but not to this handle, so the two form no cycle."""
        method = _BoundMethod(
            self._route.method(Method(self._kind, name), f"{self._name}.{name}", self._target)
        )
        method.actor, method.name = Actor(self._route, self._target, self._kind, self._name), name
        return method


class _BoundMethod(functools.partial["Future[Any]"]):
    """An actor's method, which can be passed to a call as its actor can."""

    is_kaon_handle = True
    actor: Actor
    name: str

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (self.actor, self.name)


def _find(pool_id: int, actor_id: int, name: str) -> Actor:
    route = _routes.find(pool_id)
    return Actor(route, route.find_actor(actor_id), None, name)
