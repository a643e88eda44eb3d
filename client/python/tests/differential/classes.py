"""The data model."""

import abc
import collections.abc
import contextlib
import copyreg
import ctypes
import functools
import inspect

from pools import Pool, show, show_all

EVENTS = []


class Meta(type):
    registry = {}

    def __new__(mcs, name, bases, namespace, *, tag):
        EVENTS.append(("new", name))
        kind = super().__new__(mcs, name, bases, namespace)
        mcs.registry[tag] = kind
        return kind

    def __init__(cls, *args, tag):
        EVENTS.append(("init", tag))

    def __setattr__(cls, name, value):
        raise TypeError("frozen")

    def __len__(cls):
        return 7

    @property
    def label(cls):
        return cls.__name__.lower()


class Tagged(metaclass=Meta, tag="t"):
    label = "own"


class Field:
    def __set_name__(self, owner, name):
        EVENTS.append(("name", name))
        self.name = f"_{name}"

    def __get__(self, instance, owner):
        return self if instance is None else getattr(instance, self.name, "unset")

    def __set__(self, instance, value):
        setattr(instance, self.name, value * 2)


class Plugin:
    """A base."""

    plugins = []
    level = 1

    def __init_subclass__(cls, /, key, **options):
        super().__init_subclass__(**options)
        cls.key = key
        Plugin.plugins.append(cls)

    def run(self):
        return "base"


class Csv(Plugin, key="csv"):
    size = Field()
    level = 1

    def run(self):
        return "csv " + super().run()


class Json(Plugin, key="json"):
    def run(self):
        return "json " + super().run()


class Both(Csv, Json, key="both"):
    class Inner:
        def where(self):
            return __class__.__qualname__


class Slotted:
    __slots__ = ("__hidden", "__weakref__", "x")

    def __init__(self, x):
        self.x, self.__hidden = x, -x

    def hidden(self):
        return self.__hidden


class Wider(Slotted):
    __slots__ = "y"


class Shape(abc.ABC):
    @property
    @abc.abstractmethod
    def area(self): ...

    @classmethod
    def make(cls):
        return cls()


class Square(Shape):
    made = 0

    @functools.cached_property
    def area(self):
        Square.made += 1
        return 4


@Shape.register
class Virtual:
    pass


@collections.abc.Sequence.register
class Listlike:
    def __len__(self):
        return 1

    def __getitem__(self, at):
        return [5][at]


Shape.register(range)


@functools.total_ordering
class Version:
    __match_args__ = ("number",)

    def __init__(self, number):
        self.number = number

    def __eq__(self, other):
        return self.number == other.number

    def __lt__(self, other):
        return self.number < other.number

    def __class_getitem__(cls, item):
        return cls.__name__, item


Version.FIRST = Version(1)


class Text(str):
    def __new__(cls, first, second):
        made = super().__new__(cls, first + second)
        made.first = first
        return made


class Attributes(dict):
    __getattr__ = dict.__getitem__

    def __setitem__(self, key, value):
        super().__setitem__(key, value + 1)


class Pair(ctypes.Structure):
    _fields_ = [("a", ctypes.c_int), ("b", ctypes.c_double), ("c", ctypes.c_short * 3)]


class Reduced:
    def __init__(self, how):
        self.how = how


class Stateful:
    def __getstate__(self):
        return {"trips": getattr(self, "trips", 0) + 1}


copyreg.pickle(Reduced, lambda it: (Reduced, (it.how + " by copyreg",)))
TEXT, ATTRIBUTES, SLOTTED = Text("a", "b"), Attributes(a=1), Slotted(4)


@contextlib.contextmanager
def managed():
    yield EVENTS[0]


def hooks():
    return EVENTS, Meta.registry["t"] is Tagged, len(Tagged), Tagged.label, Tagged().label


def plugins():
    return [(it.key, it().run()) for it in Plugin.plugins], Both.__mro__, Both.Inner().where()


def subclasses():
    return Plugin.__subclasses__()


def derives():
    class Late(Plugin, key="late"):
        pass

    return len(Plugin.plugins)


def descriptors():
    it = Csv()
    before, it.size = it.size, 2
    return before, it.size, list(vars(Csv)), Plugin.__doc__, Csv.__doc__


def raises_level():
    Plugin.level += 1
    return Csv.level, Json.level


def slots():
    return SLOTTED.hidden(), hasattr(Wider(1), "__dict__"), Wider.__slots__, Slotted.__slots__


def abstract():
    return Shape.make()


def virtual():
    match Listlike():
        case [only]:
            return only, isinstance(Virtual(), Shape), issubclass(range, Shape), inspect.isabstract(Shape)


def caches():
    it = Square.make()
    return it.area, it.area, Square.made


def operators():
    return Version.FIRST <= Version(2), Version.__hash__, Version[1], Pair(1, 2.5).b, ctypes.sizeof(Pair)


def builtin_bases():
    with managed() as first:
        return TEXT + "c", TEXT.first, ATTRIBUTES.a, first


def source():
    return inspect.getsource(Json.run), str(inspect.signature(Text)), Json.__module__


def same(value):
    return value


show_all(subclasses)
show_all(hooks, plugins, subclasses, derives, derives, descriptors, raises_level, raises_level, slots)
show_all(abstract, virtual, caches, caches, operators, builtin_bases, source)
with Pool() as pool:
    values = [Both(), Both.Inner(), Wider(2), Square(), Tagged(), Reduced("made"), Stateful(), Pair(1, 2)]
    back = list(pool.map(same, values))
    print([type(it) is type(value) for it, value in zip(back, values, strict=True)])
    print(back[2].hidden(), back[5].how, back[6].trips, back[7].b, len(EVENTS), len(Plugin.plugins))
    show(pool, isinstance, Csv(), Plugin)
