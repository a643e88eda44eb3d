"""Dataclasses, named tuples and attrs."""

import collections
import dataclasses
import pickle
import typing
from dataclasses import KW_ONLY, InitVar, dataclass, field

import attrs
from pools import Pool, show_all


@dataclass(slots=True)
class Hit:
    score: int
    tags: list[str] = field(default_factory=list)


@dataclass(frozen=True, slots=True, order=True)
class Point:
    x: int = 0
    y: int = field(default=1, repr=False, metadata={"unit": "m"})


@dataclass
class Job:
    made: typing.ClassVar[int] = 0
    name: str
    _: KW_ONLY
    scale: InitVar[int] = 2
    size: int = field(init=False)
    origin: Point = Point()
    after: "Job | None" = None

    def __post_init__(self, scale):
        Job.made += 1
        self.size = scale * len(self.name)


Made = dataclasses.make_dataclass("Made", [("a", int, 1)], namespace={"__module__": "__main__"})
Made.__module__ = "__main__"
Row = collections.namedtuple("Row", "a b", defaults=[2])


class Typed(typing.NamedTuple):
    a: int
    b: str = "b"

    def twice(self):
        return self.a * 2


@attrs.define
class Checked:
    number: int = attrs.field(validator=attrs.validators.gt(0), converter=int)
    items: list = attrs.Factory(list)


@attrs.frozen
class Other:
    number: int = 5


NAMES = {Point(1): "one", Point(2): "two"}
ROW = Row(1)


def helpers():
    job = Job("ab", after=Job("c"))
    return dataclasses.asdict(job), dataclasses.replace(Hit(1), score=2), Job.made, Made()


def fields():
    return [
        (it.name, it.default is dataclasses.MISSING, dict(it.metadata)) for it in dataclasses.fields(Point)
    ]


def hints():
    return typing.get_type_hints(Job)["after"], typing.get_type_hints(Typed)


def frozen():
    Point().x = 1


def keys():
    return NAMES[Point(2)], sorted([Point(3), Point(1)]), pickle.loads(pickle.dumps(Hit(3)))


def tuples():
    return ROW._replace(a=5), Row._make([3, 4])._asdict(), Typed(2).twice(), Typed._field_defaults


def validates():
    return Checked("2"), Other(), attrs.asdict(attrs.evolve(Checked(1), number=3))


def refuses():
    Checked(1).number = 0


def same(value):
    return value


show_all(helpers, helpers, fields, hints, frozen, keys, tuples, validates, refuses)
with Pool() as pool:
    values = [Hit(1, ["a"]), Point(1, 2), Job("x"), Made(3), ROW, Typed(1), Checked(1), Other()]
    print(list(pool.map(same, values * 3)) == values * 3)
