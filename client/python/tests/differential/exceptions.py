"""What calls raise."""

import asyncio
import sys
import threading
import traceback
import warnings

from pools import Pool, show


class Problem(Exception):
    pass


class Detailed(Problem):
    def __init__(self, code, detail=None):
        super().__init__(code, detail)
        self.code = code

    def __str__(self):
        return f"code {self.code}"


class Reduced(Problem):
    def __init__(self, first, second):
        super().__init__(f"{first} {second}")

    def __reduce__(self):
        return Reduced, ("made", "again")


class Outdated(UserWarning):
    pass


LAST = Detailed(9)


def chained():
    try:
        {}["key"]
    except KeyError as cause:
        error = Detailed(4, [1])
        error.extra, error.__notes__ = "extra", ["a note"]
        raise error from cause


def throw(error):
    raise error


def throws_global():
    raise LAST


def catches():
    try:
        chained()
    except Problem:
        return traceback.format_exc().count("raise error from cause")


def warns():
    warnings.warn("old", Outdated, stacklevel=1)


async def twice(x):
    await asyncio.sleep(0)
    return 2 * x


def awaits():
    return asyncio.run(twice(2))


def generates():
    yield 1


warnings.simplefilter("error", Outdated)
with Pool() as pool:
    error = pool.submit(chained).exception()
    print(type(error) is Detailed, error.args, error.extra, error.__notes__)
    print([text in str(error.__cause__) for text in ("exceptions.py", '{}["key"]', "in chained", "KeyError")])
    for error in (
        Reduced(1, 2),
        OSError(2, "gone", "x"),
        StopIteration(3),
        SystemExit(4),
        KeyboardInterrupt(),
    ):
        show(pool, throw, error)
    for function in (throws_global, catches, warns, awaits, generates, threading.Lock, sys.exit):
        show(pool, function)
    show(pool, id, threading.Lock())
    show(pool, chained, 1)
    if sys.version_info >= (3, 11):
        group = pool.submit(throw, ExceptionGroup("many", [Detailed(1), ValueError(2)])).exception()  # noqa: F821
        print(repr(group.subgroup(Problem)))
