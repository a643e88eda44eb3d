"""What the initializer sets is the worker's, however a function arrives."""

import functools
import threading

from pools import Pool, show

WEIGHT, COUNT, STATE, SHARED = 0, 0, {}, []
LOCAL = threading.local()


class Model:
    weights = None

    def predict(self, x):
        return self.weights, WEIGHT * x


def start(weight, shared, lock, describe):
    global WEIGHT, COUNT, NEW
    WEIGHT, COUNT, NEW = weight, 0, (lock, describe, DEFINED_LATER)
    STATE["shared"] = shared is SHARED
    Model.weights = [weight]
    LOCAL.connection = "open"
    predict.mark = "marked"
    print("started", flush=True)


def predict(x):
    global COUNT
    COUNT += 1
    with NEW[0]:
        return WEIGHT * x, COUNT, STATE, NEW[1](), NEW[2], LOCAL.connection, predict.mark


def wrapped(function, x):
    return function(x)


class Retry:
    def __init__(self, function):
        self.function = function

    def __call__(self, x):
        return self.function(x)


with Pool(initializer=start, initargs=(10, SHARED, threading.Lock(), lambda: "a lambda")) as pool:
    DEFINED_LATER = "later"
    for function in (predict, functools.partial(wrapped, predict), Retry(predict), Model().predict):
        show(pool, function, 1)
    WEIGHT, COUNT, Model.weights, STATE["caller"] = 5, 100, "the caller's", 1
    show(pool, wrapped, predict, 2)
    show(pool, Model().predict, 2)
