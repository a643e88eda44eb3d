"""Globals, however they are reached, and what they have in common."""

import builtins
import collections
import copy
import importlib
import itertools
import json
import os
import pickle
import random
import re
import struct
import sys
import timeit
import types
import weakref
import xml.dom.minidom
import xml.etree.ElementTree
from os import environ
from sys import argv, stdout
from unittest import mock

from pools import Pool, show, show_all

MISSING = object()
AUTO = "auto mode"
NAN = float("nan")
ITEMS = []
ALIAS = ITEMS
NESTED = {"items": ITEMS, "missing": MISSING}
inner = [1]
LEFT, RIGHT = {"it": inner}, [inner]
del inner
PING, PONG = [], []
PING.append(PONG)
PONG.append(PING)
COUNT = 0
DOOMED = 1
IDS = itertools.count(5)
TABLE = {"double": lambda x: 2 * x * SCALE, "pattern": re.compile("a+"), "header": struct.Struct("<I")}
SCALE = 3
ORDERED = collections.OrderedDict(a=1, b=2)
GROUPS = collections.defaultdict(lambda: ["new"])
RECENT = collections.deque([1, 2], maxlen=2)
OPTIONS = types.SimpleNamespace(level=1, view=types.MappingProxyType(NESTED))
LETTERS = iter("abc")
BYTES = bytearray(b"ab")
ONLY_BY_STRING, ONLY_BY_EVAL, ONLY_BY_MODULE, ONLY_BY_IMPORT, ONLY_BY_LIBRARY = range(5)


class Node:
    def __init__(self, name, parent=None):
        self.name, self.parent, self.children = name, parent, []
        if parent:
            parent.children.append(self)

    def __hash__(self):
        return hash(self.name) * SCALE

    default = MISSING


ROOT = Node("root")
BY_NAME = {name: Node(name, ROOT) for name in "ab"}
NODES = set(BY_NAME.values())
WEAK = weakref.WeakValueDictionary(BY_NAME)
REFERENCE = weakref.ref(ROOT)


class Vertex:
    def __init__(self, name):
        self.name, self.neighbours, self.weights = name, set(), collections.defaultdict(int)

    def __hash__(self):
        return hash(self.name)


GRAPH = [Vertex(n) for n in range(2000)]
for first, second in itertools.pairwise(GRAPH):
    first.neighbours.add(second), second.neighbours.add(first)
    first.weights[second] = 1
CHAIN = None
for _ in range(5000):
    CHAIN = {"next": CHAIN}


def graphs():
    length, link = 0, CHAIN
    while link:
        length, link = length + 1, link["next"]
    return length, GRAPH[1] in GRAPH[0].neighbours, GRAPH[5].weights[GRAPH[6]], list(vars(GRAPH[0]))


def of_the_library():
    return DECODER.decode("[1]"), ENTROPY.random() < 1, DRAWS.random(), ADDED


DECODER, ENTROPY, DRAWS, builtins.ADDED = json.JSONDecoder(), random.SystemRandom(), random.Random(1), 4


class Saved:
    size = 3


class Guarded:
    """A fork calls none of these."""

    def __new__(cls):
        print("new", flush=True)
        return super().__new__(cls)

    def __init__(self):
        self.cache = {"kept": 1}

    def __getstate__(self):
        return {}

    def __getattr__(self, name):
        return self.cache[name]


class Singleton:
    def __reduce__(self):
        return "ONLY"


GUARDED, ONLY = Guarded(), Singleton()


def defaults(x=MISSING, mode=AUTO, *, nan=NAN):
    return x is MISSING is Node.default is NESTED["missing"], mode is AUTO, nan is NAN


def appends():
    ITEMS.append(len(ITEMS))
    LEFT["it"].append(2)


def aliases():
    return ALIAS, NESTED["items"], OPTIONS.view["items"], RIGHT, PING[0] is PONG, PONG[0] is PING


def tree():
    found = BY_NAME["a"]
    return found is ROOT.children[0] is WEAK["a"], found.parent is ROOT is REFERENCE(), found in NODES


def counts():
    global COUNT
    COUNT += 1
    BYTES.append(99)
    RECENT.append(COUNT)
    ORDERED.move_to_end(next(iter(ORDERED)))
    return COUNT, next(IDS), next(LETTERS), BYTES, RECENT, list(ORDERED), GROUPS[COUNT], len(GROUPS)


def sets():
    global NEW, DOOMED
    NEW = "new"
    del DOOMED


def gets():
    try:
        return NEW, DOOMED
    except NameError as error:
        return NEW, str(error)


def table():
    return TABLE["double"](1), TABLE["pattern"].findall("aaba"), TABLE["header"].pack(1)


def nested():
    class Local:
        scale = SCALE

    return [(lambda: SCALE)() for _ in "a"], Local.scale


def by_string():
    return globals()["ONLY_BY_" + "STRING"]


def by_eval():
    return eval("ONLY_BY_EVAL + 1")


def by_module():
    return getattr(sys.modules[__name__], "ONLY_BY_" + "MODULE")


def by_import():
    import __main__

    return __main__.ONLY_BY_IMPORT


def by_library():
    timeit.timeit("x + 1", "from __main__ import ONLY_BY_LIBRARY as x", number=1)
    with mock.patch("__main__.SCALE", 7):
        return TABLE["double"](1), hasattr(importlib.import_module("__main__"), "nothing")


def loads(data):
    return pickle.loads(data).size


def pickles():
    return pickle.loads(pickle.dumps(Node("a"))).name, pickle.dumps(tree), type(copy.deepcopy(ROOT)) is Node


def submodules():
    return xml.etree.ElementTree.fromstring("<a/>").tag, xml.dom.minidom.parseString(
        "<b/>"
    ).firstChild.tagName


def of_modules():
    print("to stdout", file=stdout, flush=True)
    return environ is os.environ, argv is sys.argv


def guarded():
    return GUARDED.kept


def is_only(value):
    return value is ONLY, value


def identity():
    return __name__, os.path.basename(__file__), __doc__


def discovers():
    return [name for name, value in globals().items() if isinstance(value, type) and name != "__loader__"]


with Pool() as pool:
    show(pool, loads, pickle.dumps(Saved()))
    show(pool, by_library)
    print([it is True or it is ONLY for it in pool.submit(is_only, ONLY).result()])
show_all(defaults, appends, aliases, appends, aliases, tree, counts, counts, sets, gets, table, nested)
show_all(aliases, appends, aliases, pickles, submodules, of_modules, guarded, identity)
show_all(graphs, of_the_library, of_the_library)
for function in (by_string, by_eval, by_module, by_import, discovers):
    show_all(function)
