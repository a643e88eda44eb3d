"""Counts the words of the file `words` with DPark, and prints each with its count."""

import os
import time
from operator import add

from dpark import DparkContext

AGENTS = 3
met = os.path.abspath("met")


def words_of(lines):
    """Goes on only once every agent has a part, so that the shuffle is between all of them."""
    open(os.path.join(met, os.environ["MESOS_SLAVE_ID"]), "w").close()
    while len(os.listdir(met)) < AGENTS:
        time.sleep(0.02)
    return [(word, 1) for line in lines for word in line.split()]


os.mkdir(met)
pairs = DparkContext().textFile("words", numSplits=2 * AGENTS).mapPartitions(words_of)
for word, count in sorted(pairs.reduceByKey(add, numSplits=AGENTS).collect()):
    print(word, count)
