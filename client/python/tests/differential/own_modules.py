"""Modules of the caller's own, and what the script has registered with them."""

import importlib.util
import os
import pathlib
import sys

from pools import show_all

SOURCES = {
    "shop/__init__.py": "print('importing shop', flush=True)",
    "shop/base.py": """
import functools, logging, sys
log = logging.getLogger("shop")
log.addHandler(logging.StreamHandler(sys.stdout))
SETTINGS, HANDLERS, CACHE, MISSING, _client = {"debug": False}, {}, {}, object(), None

class Plugin:
    known = {}
    def __init_subclass__(cls, key):
        Plugin.known[key] = cls

class Options:
    def __init__(self):
        self.debug, self.paths, self.calls = False, [], 0
options = Options()

class Reader:
    pass
def readers():
    return [it.__name__ for it in Reader.__subclasses__()]

def handler(function):
    HANDLERS[function.__name__] = function
    return function

def client():
    global _client
    _client = _client or ["connected"]
    return _client

@functools.singledispatch
def describe(_):
    return "anything"

def run(name):
    log.warning("running %s", name)
    CACHE[name] = 1
    return HANDLERS[name](), sorted(Plugin.known), describe(1)
""",
    "shop/extra.py": "from . import base\nclass Extra(base.Plugin, key='extra'): pass",
    "shop/formats.py": "from . import base\nclass Json(base.Reader): pass",
    "shop/lazy.py": "VALUE = 'lazy'",
    "elsewhere/loose.py": "COUNT = 0\ndef bump():\n    global COUNT\n    COUNT += 1\n    return COUNT",
}
for name, source in SOURCES.items():
    pathlib.Path(name).parent.mkdir(exist_ok=True)
    pathlib.Path(name).write_text(source)
sys.path.insert(0, os.getcwd())

import shop.extra  # noqa: E402
import shop.formats  # noqa: E402
from shop.base import CACHE, MISSING, SETTINGS, Plugin, client, describe, handler, options  # noqa: E402

spec = importlib.util.spec_from_file_location("loose", "elsewhere/loose.py")
loose = importlib.util.module_from_spec(spec)
spec.loader.exec_module(loose)
SETTINGS["debug"] = True
CLIENT = client()
options.debug = True
options.paths.append("a")


class Yaml(shop.base.Reader):
    pass


def configured():
    options.calls += 1
    return vars(options)


class Mine(Plugin, key="mine"):
    pass


@handler
def greet():
    return "hello"


describe.register(int, lambda _: "a number")


def runs():
    return shop.base.run("greet")


def by_name():
    return MISSING is shop.base.MISSING, CACHE is shop.base.CACHE, CACHE, SETTINGS, CLIENT


def imports():
    from shop import lazy

    return lazy.VALUE


def bumps():
    return loose.bump(), loose.COUNT


show_all(shop.base.readers, configured, configured, runs, by_name, imports, bumps, bumps)
