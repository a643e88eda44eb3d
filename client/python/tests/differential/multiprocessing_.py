"""What `multiprocessing` shares with forked children, and calls that use it themselves."""

import concurrent.futures
import multiprocessing
import threading
from multiprocessing import shared_memory

from pools import Pool, show, show_all

multiprocessing.set_start_method("fork")
COUNTER, ARRAY = multiprocessing.Value("i", 0), multiprocessing.Array("d", [1, 2])
LOCK, EVENT, QUEUE = multiprocessing.Lock(), multiprocessing.Event(), multiprocessing.Queue()
OURS, THEIRS = multiprocessing.Pipe()
FACTOR = 3


def start(counter, queue):
    global GIVEN
    GIVEN = counter, queue


def counts(_):
    for counter in (COUNTER, GIVEN[0]):
        with counter.get_lock():
            counter.value += 1
    with LOCK:
        ARRAY[0] += 1


def signals():
    QUEUE.put("by a global")
    GIVEN[1].put("by the initializer")
    THEIRS.send("piped")
    return EVENT.wait(20), COUNTER.value


def uses_proxies(given, lock):
    with lock:
        given.append(len(SHARED))
    SHARED["key"] = 1


def writes(memory, pipe):
    memory.buf[0] = MEMORY.buf[1] = 7
    pipe.send("as an argument")


def scaled(x):
    return x * FACTOR


def nests():
    results = []
    thread = threading.Thread(target=lambda: results.append(scaled(1)))
    thread.start()
    thread.join()
    with multiprocessing.Pool(1) as inner, concurrent.futures.ProcessPoolExecutor(1) as other:
        return results, inner.map(scaled, [1, 2]), other.submit(scaled, 5).result()


def who():
    return multiprocessing.current_process().name == "MainProcess", multiprocessing.parent_process() is None


with multiprocessing.Manager() as manager:
    SHARED, MEMORY = manager.dict(), shared_memory.SharedMemory(create=True, size=2)
    with Pool(2, initializer=start, initargs=(COUNTER, QUEUE)) as pool:
        list(pool.map(counts, range(100)))
        COUNTER.value += 1000
        future = pool.submit(signals)
        print(QUEUE.get(), QUEUE.get(), OURS.recv(), ARRAY[:])
        EVENT.set()
        print(future.result())
        given, lock = manager.list(), manager.Lock()
        show(pool, uses_proxies, given, lock)
        show(pool, writes, MEMORY, THEIRS)
        print(list(given), dict(SHARED), bytes(MEMORY.buf), OURS.recv())
    MEMORY.unlink()
show_all(nests, who)
