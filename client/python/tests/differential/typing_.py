"""The constructs of `typing`, with annotations that are strings."""

from __future__ import annotations

import dataclasses
import typing
from decimal import Decimal
from typing import Annotated, Generic, Literal, NewType, ParamSpec, Protocol, TypedDict, TypeVar

from pools import Pool, show_all

if typing.TYPE_CHECKING:
    from nowhere import Nothing

T = TypeVar("T", bound="Box", covariant=True)
S = TypeVar("S", int, str)
P = ParamSpec("P")
UserId = NewType("UserId", int)
Tree = typing.Union[int, typing.List["Tree"]]  # noqa: UP006, UP007
Mode = Literal["fast", "slow"]


class Box(Generic[S]):
    def __init__(self, item: S):
        self.item = item


class IntBox(Box[int]):
    pass


class Movie(TypedDict, total=False):
    title: str
    price: Decimal


@typing.runtime_checkable
class Closes(Protocol):
    def close(self) -> None: ...


class File(Closes):
    def __init__(self):
        self.is_open = True


class OnlyInHints:
    pass


@dataclasses.dataclass
class Order:
    user: UserId
    note: Annotated[OnlyInHints | None, "why"] = None
    count: typing.ClassVar[int] = 0


def annotated(mode: Mode, tree: Tree) -> Box[str]:
    pass


def unresolved(value: Nothing = 1) -> int:
    return value


def generics():
    return (
        Box[int](1).__orig_class__,
        IntBox.__orig_bases__,
        Box.__parameters__[0] is S,
        repr((T.__bound__, P.args)),
    )


def dictionaries():
    return Movie(title="a"), sorted(Movie.__optional_keys__), typing.get_type_hints(Movie)


def protocols():
    return isinstance(File(), Closes), isinstance(1, Closes), File().is_open


def instantiates():
    return Closes()


def hints():
    return typing.get_type_hints(Order, include_extras=True), repr(typing.get_type_hints(annotated))


def new_types():
    return UserId(3), UserId.__supertype__, UserId


def same(value):
    return value


show_all(generics, dictionaries, protocols, instantiates, hints, new_types, unresolved)
with Pool() as pool:
    values = [T, S, P, UserId, Box[int], list[Box], Box | None, Movie]
    print([back == it for back, it in zip(pool.map(same, values), values, strict=True)])
