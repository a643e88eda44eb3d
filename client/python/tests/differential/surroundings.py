"""The settings that a forked worker inherits, as they are at the first call."""

import calendar
import csv
import decimal
import gc
import locale
import os
import random
import signal
import socket
import sys
import tempfile
import time
import warnings

from pools import Pool, show


def interpreter():
    return sys.argv[1:], sys.getrecursionlimit(), sys.get_int_max_str_digits(), gc.isenabled()


def process():
    variables = [os.environ.get(it) for it in ("EARLY", "LATE", "GONE", "PYTHONHASHSEED")]
    return variables, os.path.basename(os.getcwd()), os.umask(0o027), time.strftime("%H", time.localtime(0))


def library():
    third, folder = decimal.Decimal(2) / 3, os.path.basename(tempfile.gettempdir())
    numbers = socket.getdefaulttimeout(), csv.field_size_limit(), calendar.firstweekday()
    return third, folder, numbers, csv.get_dialect("pipes").delimiter, locale.setlocale(locale.LC_TIME)


def recurses(depth=3000):
    return recurses(depth - 1) if depth else "deep"


def warns():
    warnings.warn("hidden", ImportWarning, stacklevel=1)
    warnings.warn("an error", RuntimeWarning, stacklevel=1)


def imports():
    import made_late

    return made_late.VALUE


def on_alarm(*_):
    raise TimeoutError("alarm")


def rings():
    signal.raise_signal(signal.SIGALRM)


def is_seeded():
    return random.random() == random.Random(1).random()


os.environ.update(EARLY="early", GONE="here")
with Pool() as pool:
    os.mkdir("inner")
    os.chdir("inner")
    with open("made_late.py", "w") as file:
        file.write("VALUE = 5")
    sys.path.append(os.getcwd())
    sys.argv.append("more")
    sys.setrecursionlimit(5000)
    sys.set_int_max_str_digits(5000)
    gc.disable()
    os.environ.update(LATE="late", TZ="XYZ-3")
    del os.environ["GONE"]
    time.tzset()
    os.umask(0o027)
    decimal.getcontext().prec, decimal.getcontext().rounding = 5, decimal.ROUND_DOWN
    tempfile.tempdir = os.getcwd()
    socket.setdefaulttimeout(30)
    csv.field_size_limit(12345)
    csv.register_dialect("pipes", delimiter="|")
    calendar.setfirstweekday(6)
    locale.setlocale(locale.LC_TIME, "C.UTF-8")
    warnings.filterwarnings("error", "an err", RuntimeWarning)
    random.seed(1)
    signal.signal(signal.SIGALRM, on_alarm)
    for function in (interpreter, process, library, recurses, warns, imports, rings, is_seeded):
        show(pool, function)
