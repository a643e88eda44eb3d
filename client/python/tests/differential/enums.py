"""Enums keep their members' identity."""

import datetime
import enum
import http
import re

from pools import Pool, show, show_all


class Unit(enum.Enum):
    KM = ("km", 1000)
    M = ("m", 1)
    METRE = ("m", 1)

    def __init__(self, label, metres):
        self.label, self.metres = label, metres

    @property
    def loud(self):
        return self.label.upper()

    @classmethod
    def _missing_(cls, value):
        return cls.M


class Numbered(enum.Enum):
    def __new__(cls, description):
        member = object.__new__(cls)
        member._value_, member.description = len(cls.__members__), description
        return member

    FIRST = "the first"
    SECOND = "the second"


class Level(enum.IntEnum):
    LOW = enum.auto()
    HIGH = enum.auto()


class Colour(str, enum.Enum):
    RED = "red"


class Rights(enum.Flag):
    READ = enum.auto()
    WRITE = enum.auto()
    RUN = enum.auto()


class Bits(enum.IntFlag):
    ONE = 1


class Day(datetime.date, enum.Enum):
    EPOCH = 1970, 1, 1


class Operation(enum.Enum):
    def apply(self, x):
        return TABLE[self](x)

    NEGATE = 1


Animal = enum.Enum("Animal", "ANT BEE")
TABLE = {Operation.NEGATE: lambda x: -x}
BOTH = Rights.READ | Rights.WRITE
LIMITS = {Level.LOW: Unit.M, Level.HIGH: Unit.KM}
STATUS, FLAGS = http.HTTPStatus.OK, re.I | re.M


def members():
    return (
        Unit.KM.metres,
        Unit.METRE is Unit.M,
        Unit("?"),
        Unit["KM"].loud,
        list(Unit),
        list(Unit.__members__),
    )


def values():
    return Numbered(1).description, Level.HIGH + 1, Colour("red") == "red", Day.EPOCH.year, Animal(2)


def flags():
    return BOTH is Rights.READ | Rights.WRITE, ~BOTH, Rights.READ in BOTH, Bits(5), STATUS, FLAGS


def tables(level=Level.HIGH):
    return LIMITS[level] is Unit.KM, Operation.NEGATE.apply(2)


def reassigns():
    Level.LOW = 5


def combines():
    return Rights.READ | Rights.RUN


def same(value):
    return value


show_all(members, values, flags, tables, reassigns)
show_all(tables)
with Pool() as pool:
    values = [Unit.KM, Numbered.SECOND, Level.LOW, Colour.RED, BOTH, Bits(9), Day.EPOCH, Animal.ANT, Unit]
    print([back is it for back, it in zip(pool.map(same, values), values, strict=True)])
    print(pool.submit(combines).result() is Rights.READ | Rights.RUN)
    show(pool, flags)
    show(pool, Operation.NEGATE.apply, 3)
    show(pool, Level, 2)
