"""NumPy's state, and arrays as globals."""

import functools
import multiprocessing

import numpy as np
from numpy.random import rand
from pools import Pool, show, show_all

np.random.seed(7)
np.seterr(divide="raise")
np.set_printoptions(precision=2)
GENERATOR = np.random.default_rng(1)
TABLE = np.arange(6.0).reshape(2, 3)
HOLDER = {"table": TABLE, "dates": np.array(["2020-01-01"], "M8[D]"), "objects": np.array([[], "a"], object)}
FROZEN = np.arange(6)[::2]
FROZEN.flags.writeable = False
MAPPED = np.memmap("mapped", "i4", "w+", shape=(4,))
SHARED = np.frombuffer(multiprocessing.RawArray("d", 3))[1:]
clipped = np.vectorize(lambda x: min(x, TABLE[0, 1]))


class Metres(np.ndarray):
    def total(self):
        return f"{float(self.sum())} m"


def draws():
    return np.random.rand(), rand(), GENERATOR.integers(1000)


def divides():
    return np.ones(1) / 0


def formats():
    return str(np.array([1 / 3])), clipped([0, 5]), HOLDER["dates"], HOLDER["objects"], FROZEN


def mutates():
    TABLE[0, 0] += 1
    return HOLDER["table"][0, 0]


def writes():
    MAPPED[1] = SHARED[0] = 5


def adds(array, amount):
    array += amount
    return array[0]


class WithUnit(np.ndarray):
    def __array_finalize__(self, source):
        self.unit = getattr(source, "unit", None)


LENGTHS, LABELS = np.ones(2).view(WithUnit), {np.nan: "missing"}
LENGTHS.unit = "m"


def keeps(default=np.nan):
    return LENGTHS[:1].unit, LENGTHS.tolist(), LABELS.get(np.nan), default is np.nan


show_all(keeps, draws, draws, divides, formats, mutates, mutates, writes)
print(MAPPED, SHARED)
with Pool() as pool:
    for size in (3, 300_000):
        add = functools.partial(adds, np.zeros(size))
        print(list(pool.map(add, [1, 2, 3])), [pool.submit(add, 4).result() for _ in range(3)])
    show(pool, Metres.total, np.ones(2).view(Metres))
    show(pool, np.add, 1, 2)
