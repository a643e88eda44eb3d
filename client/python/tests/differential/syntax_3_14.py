"""Lazy annotations, type parameters and `type` aliases."""

import annotationlib
import dataclasses
import functools
import typing

import pydantic
from pools import Pool, show, show_all


@dataclasses.dataclass
class Node:
    value: int
    next: Node | None = None
    later: Later | None = None


@dataclasses.dataclass(slots=True)
class Slotted:
    next: Slotted | None = None
    unknown: Undefined = None

    def name(self):
        return super().__repr__()[:10]


class Later:
    Alias = int
    size: Alias

    def grow(self, by: Alias) -> Later:
        return self


class Movie(typing.TypedDict):
    sequel: typing.NotRequired[Movie]


class Pair(typing.NamedTuple):
    rest: Pair | None


class Model(pydantic.BaseModel):
    parent: Model | None = None


type Json = int | list[Json]
type Table[K, V = int] = dict[K, V]


class Stack[T: (int, str), *Rest, **P]:
    def push(self, item: T) -> Stack[T]:
        return self


def first[T: Later](items: list[T]) -> T:
    return items[0]


@functools.wraps(first)
def wrapper(items):
    return first(items)


def unresolved(x: Undefined = 1) -> Undefined:
    return x


def linked():
    return Node(1, Node(2)), Slotted().name(), Model(parent={}), Pair(None), unresolved()


def hints():
    return repr([typing.get_type_hints(it) for it in (Node, Later, Later.grow, Movie, Pair, first, wrapper)])


def forward():
    return list(annotationlib.get_annotations(Slotted, format=annotationlib.Format.FORWARDREF))


def fails():
    return unresolved.__annotations__


def aliases():
    return repr(
        (
            Json.__value__,
            Table[str],
            Table.__value__,
            Table.__type_params__,
            Table.__type_params__[1].__default__,
        )
    )


def parameters():
    return repr((Stack.__type_params__, first.__type_params__[0].__bound__, Stack.push.__annotations__))


def same(value):
    return value


show_all(linked, hints, forward, fails, aliases, parameters)
with Pool() as pool:
    show(pool, same, Node(1, Node(2)))
    print(pool.submit(same, Json).result() is Json)
