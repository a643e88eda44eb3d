"""A module is the one that the caller imported, whatever has become of its file."""

import os
import pathlib
import sys

from pools import show_all

SOURCE = "NAME = '{0}'\nclass Thing:\n    def name(self): return NAME, '{0}'"
sys.path.insert(0, os.getcwd())
modules = []
for number in range(4):
    sys.dont_write_bytecode = number < 2
    (file := pathlib.Path(f"edited{number}.py")).write_text(SOURCE.format("imported"))
    modules.append(__import__(file.stem))
    file.write_text(SOURCE.format("edited")) if number % 2 else file.unlink()


def names():
    return [(it.NAME, it.Thing().name()) for it in modules]


show_all(names, *(it.Thing().name for it in modules))
