"""Globals that no pickle can hold."""

import concurrent.futures
import contextvars
import io
import os
import queue
import socket
import sqlite3
import tempfile
import threading

from pools import Pool, show_all

LOCK, REENTRANT, EVENT = threading.Lock(), threading.RLock(), threading.Event()
CONDITION, SEMAPHORE, QUEUE = threading.Condition(), threading.BoundedSemaphore(2), queue.Queue()
LOCAL = threading.local()
LOCAL.name = "main"
REQUEST = contextvars.ContextVar("request", default="none")
THREADS = concurrent.futures.ThreadPoolExecutor(2)
BUFFER = io.StringIO("text")
NUMBERS = (n for n in range(3))
MIXED = {"numbers": NUMBERS, "size": 3}
next(NUMBERS)
EVENT.set()
QUEUE.put(1)
REQUEST.set("first")

with open("input.txt", "w") as CLOSED:
    CLOSED.write("one\ntwo\n")
INPUT, LOG = open("input.txt"), open("log.txt", "w")  # noqa: SIM115
TEMPORARY = tempfile.NamedTemporaryFile()  # noqa: SIM115
OURS, THEIRS = socket.socketpair()
MEMORY, DISK = sqlite3.connect(":memory:"), sqlite3.connect("data.db")
for connection in (MEMORY, DISK):
    connection.executescript("create table t (x); insert into t values (7)")
MEMORY.row_factory = sqlite3.Row


class Service:
    lock = threading.Lock()
    pending = NUMBERS

    def __init__(self):
        self.guard, self.count = threading.RLock(), 0

    def bump(self):
        with self.lock, self.guard:
            self.count += 1
            return self.count


SERVICE = Service()


def count(start, *steps, by=1, **_):
    while True:
        yield start * SCALE
        start += by + sum(steps)


SCALE = 10
COUNT, SQUARES = count(1, 2, by=3), (n * n for n in range(9))


def generates():
    return next(COUNT), next(SQUARES)


def locks():
    with LOCK, REENTRANT, REENTRANT, CONDITION, SEMAPHORE:
        CONDITION.notify_all()
        QUEUE.put(2)
        return LOCK.locked(), EVENT.wait(5), QUEUE.get(), SERVICE.bump()


def contexts():
    return LOCAL.name, REQUEST.get(), list(THREADS.map(abs, [-1, -2])), BUFFER.read()


def untouched(is_used=False):
    return next(NUMBERS) if is_used else (MIXED["size"], NUMBERS is None)


def files():
    print("from a call", file=LOG, flush=True)
    TEMPORARY.write(b"x")
    TEMPORARY.flush()
    THEIRS.send(b"hello")
    return INPUT.readline(), INPUT.name, LOG.mode, CLOSED.closed


def databases():
    return MEMORY.execute("select x from t").fetchone()["x"], DISK.execute("select x from t").fetchall()


print("before", file=LOG, flush=True)
show_all(generates, generates, locks, locks, contexts, contexts, untouched, files, files, databases)
print("after", file=LOG, flush=True)
with open("log.txt") as log:
    print(log.read(), OURS.recv(100), os.path.getsize(TEMPORARY.name))
with Pool() as pool:
    print(pool.submit(untouched).result())
