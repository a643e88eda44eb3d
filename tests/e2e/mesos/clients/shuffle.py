"""A PySpark shuffle on three executors, which leaves a file after each step.

With an argument, it then waits until an executor has been replaced, and reads the shuffle again.
"""

import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from operator import add
from pathlib import Path

from pyspark import SparkContext

MARKS = Path.cwd()


def wait_until(holds: Callable[[], bool]) -> None:
    while not holds():
        time.sleep(0.1)


def executors() -> set[str]:
    return set(spark._jsc.sc().getExecutorIds().mkString(" ").split())


def pairs(numbers: Iterable[int]) -> Iterator[tuple[str, int]]:
    """It waits until all three partitions are under way, so that each is on another agent."""
    agent = os.environ["KAON_AGENT"]
    (MARKS / f"began-{agent}").touch()
    wait_until(lambda: len(list(MARKS.glob("began-*"))) == 3)
    for number in numbers:
        yield from [(str(number % 2), number), (agent, 1)]


spark = SparkContext()
wait_until(lambda: len(executors()) == 3)
first = executors()
(MARKS / "started").touch()

sums = spark.parallelize(range(3000), 3).mapPartitions(pairs).reduceByKey(add, 2)
print(sorted(sums.collect()))
(MARKS / "shuffled").touch()

if sys.argv[1:]:
    wait_until(lambda: len(executors() - first) == 1 and len(executors()) == 3)
    (MARKS / "replaced").touch()
    print(sorted(sums.filter(lambda pair: pair[0] in "01").collect()))
spark.stop()
