"""Globals whose own pickles lose something that a fork keeps."""

import argparse
import collections
import csv
import io
import logging
import math
import sqlite3
import sys
import types

from pools import show_all

PARSER = argparse.ArgumentParser()
PARSER.add_argument("--n", type=int)
PARSER.add_argument("--quiet", default=argparse.SUPPRESS)
TABLE, ORDERED = {"a": 1}, collections.OrderedDict(a=1)
KEYS, VIEWS = TABLE.keys(), [TABLE.values(), TABLE.items(), ORDERED.keys()]
DATABASE = sqlite3.connect(":memory:")
CURSOR = DATABASE.cursor()
CURSOR.execute("create table t (x)")
TEXT = io.StringIO()
WRITER = csv.writer(TEXT, delimiter=";")
MISSING, LABELS = [math.nan], {math.nan: "missing"}
CHAIN = None
for _ in range(3000):
    CHAIN = types.SimpleNamespace(next=CHAIN)


class Cache(collections.OrderedDict):
    def __init__(self, capacity):
        super().__init__()
        self.capacity = capacity

    def __setitem__(self, key, value):
        super().__setitem__(key, 2 * value)


class Groups(collections.defaultdict):
    def __init__(self):
        super().__init__(list)
        self.name = "groups"


class Window(collections.deque):
    def __init__(self, size):
        super().__init__([1, 2], size)


CACHE, GROUPS, WINDOW = Cache(3), Groups(), Window(2)
CACHE["a"], CACHE["b"] = 1, 2
CACHE.move_to_end("a")


def parses():
    return PARSER.parse_args(["--n", "4"])


def views():
    TABLE["b"] = ORDERED["b"] = 2
    return list(KEYS), [list(it) for it in VIEWS]


def subclasses():
    WINDOW.append(3)
    return CACHE.capacity, list(CACHE.items()), GROUPS["new"], GROUPS.name, list(WINDOW)


def cursors():
    CURSOR.execute("insert into t values (1)")
    return DATABASE.execute("select x from t").fetchall()


def writes():
    WRITER.writerow([1, 2])
    return TEXT.getvalue()


def nans(default=math.nan):
    return math.nan in MISSING, LABELS.get(math.nan), default is math.nan


def chain():
    link, length = CHAIN, 0
    while link is not None:
        link, length = link.next, length + 1
    return length


class Verbose(logging.Logger):
    def __init__(self, name):
        super().__init__(name)
        self.prefix = "> "

    def decorate(self, text):
        return self.prefix + text


logging.setLoggerClass(Verbose)
LOG = logging.getLogger("verbose")
logging.setLoggerClass(logging.Logger)
ROWS = csv.DictReader(io.StringIO("a;b\n1;2\n"), delimiter=";")


def reads():
    return list(ROWS), LOG.decorate("x"), LOG is logging.getLogger("verbose")


show_all(reads, nans, chain, parses, views, subclasses, cursors, cursors, writes, writes)


def reformat():
    logging.root.handlers[0].setFormatter(logging.Formatter("worker: %(message)s"))


def warns():
    logging.warning("from %s", "a call")


logging.basicConfig(stream=sys.stdout, format="script: %(message)s")
show_all(warns, initializer=reformat)
logging.warning("afterwards")
