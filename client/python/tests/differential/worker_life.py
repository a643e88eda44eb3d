"""What a worker runs as it ends, and how a pool breaks if its initializer raises."""

import atexit
import multiprocessing.util
import os
from concurrent.futures.process import BrokenProcessPool

from pools import Pool


def register(name):
    atexit.register(os.mkdir, f"atexit of {name}")
    multiprocessing.util.Finalize(None, os.mkdir, [f"finalizer of {name}"], exitpriority=0)


with Pool(initializer=register, initargs=["the initializer"]) as pool:
    pool.submit(register, "a call").result()
print(sorted(os.listdir()), flush=True)

# Both pools print the initializer's traceback.
os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
with Pool(initializer=divmod, initargs=[1, 0]) as pool:
    for _ in range(5):
        try:
            pool.submit(abs, 1).result()
        except BrokenProcessPool:
            print("broken")
