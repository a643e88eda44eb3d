"""A callable and its arguments are values of one call, and what a named function holds is the worker's."""

import collections
import functools
import heapq
import operator
import time
from random import randint

from pools import Pool, show


class Body:
    def __init__(self, size=0):
        self.position, self.ballast = 0, list(range(size))

    def move(self, speed):
        self.position += speed
        return self.position

    __call__ = move

    def is_me(self, other):
        return self is other

    @classmethod
    def name(cls):
        return cls.__name__

    @staticmethod
    def twice(x):
        return 2 * x


def memoized(function):
    cache = {}

    @functools.wraps(function)
    def wrapper(n):
        wrapper.calls += 1
        if n not in cache:
            cache[n] = function(n)
        return cache[n]

    wrapper.calls = 0
    return wrapper


@memoized
def fib(n):
    return n if n < 2 else fib(n - 1) + fib(n - 2)


def fib_calls():
    return fib.calls


def make_counter():
    count = 0

    def bump():
        nonlocal count
        count += 1

    return bump, lambda: count


bump, read = make_counter()


def bumps():
    bump()


def reads():
    return read()


def remembers(item, seen=[], *, also={}):  # noqa: B006
    seen.append(item)
    also[item] = 1
    return seen, also


@functools.lru_cache(maxsize=2)
def loaded(name):
    print("loading", name, flush=True)
    return name.upper()


@functools.cache
def model():
    return time.monotonic_ns()


def has_callers_model(value):
    return model() == value, tuple(model.cache_info())


@functools.singledispatch
def kind(_):
    return "other"


@kind.register
def _(_: int):
    return "int"


@kind.register(Body)
def _(_):
    return "body"


@kind.register(collections.abc.Mapping)
def _(_):
    return "mapping"


class Formatter:
    @functools.singledispatchmethod
    def format(self, _):
        return "any"

    @format.register
    def _(self, _: str):
        return "text"

    loud = functools.partialmethod(lambda self, end, text: text + end, "!")


def dispatches():
    return kind(1), kind(""), kind(Body()), kind({}), Formatter().format(""), Formatter().loud("a")


def draw(_):
    return randint(0, 2**62)


def apply(function, *args):
    return function(*args)


def same(value):
    return value


def append_to_first(first, second):
    first.append(1)
    return second


@functools.lru_cache(typed=True)
def typed(*args, **kwargs):
    print("computing", args, kwargs, flush=True)


loaded("a"), typed(1, 2, x=3), typed(1.0)
warm = model()
with Pool() as pool:
    for size in (0, 20_000):
        body = Body(size)
        print([pool.submit(body.move, 10).result() for _ in range(4)], list(pool.map(body, [10] * 4)))
        body.position = 5
        print(pool.submit(body.move, 1).result(), list(pool.map(body.move, [1, 1])))
    body = Body()
    print([pool.submit(body.is_me, body).result() for _ in range(3)])
    pop = functools.partial(heapq.heappop, [1, 2, 3])
    print([pool.submit(pop).result() for _ in range(3)], [pool.submit([1, 2].pop).result() for _ in "ab"])
    shared = []
    show(pool, append_to_first, shared, shared)
    for function in (Body.name, Body().name, fib_calls, reads, bumps, bumps, reads, dispatches):
        show(pool, function)
    for function in (Body.twice, fib, operator.methodcaller("bit_length"), "{}!".format, str, kind):
        show(pool, function, 10)
    for call in [(fib_calls,), (apply, fib, 12), (fib_calls,), (remembers, 1), (apply, remembers, 2)]:
        show(pool, *call)
    for name in "abbca":
        show(pool, loaded, name)
    show(pool, typed, 1, 2, x=3), show(pool, typed, 1.0), show(pool, typed, 1)
    show(pool, has_callers_model, warm)
    print(len(set(pool.map(draw, range(20)))), len({pool.submit(draw, n).result() for n in range(20)}))
    print([pool.submit(same, it).result() is it for it in (fib, Body, Body.move, loaded, kind, len)])
