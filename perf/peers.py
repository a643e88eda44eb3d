"""Times commands on one peer scheduler, once it is warm.

Usage: peers.py PEER WORKERS CPUS_EACH BATCH REPEATS COMMAND...
Prints one line: a JSON list with the seconds that each of REPEATS batches of BATCH commands took.
"""

import contextlib
import json
import logging
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

# Runs a command that many times, and returns when all have ended.
Batch = Callable[[list[str], int], object]


def capture(command: list[str]) -> bytes:
    return subprocess.run(command, capture_output=True, check=True).stdout


@contextlib.contextmanager
def pool(workers: int, cpus: int, _scratch: Path) -> Iterator[Batch]:
    with ProcessPoolExecutor(workers * cpus) as executor:
        yield lambda command, count: list(executor.map(capture, [command] * count))


@contextlib.contextmanager
def ray(workers: int, cpus: int, _scratch: Path) -> Iterator[Batch]:
    import ray

    ray.init(num_cpus=workers * cpus, include_dashboard=False, logging_level=logging.ERROR)
    remote = ray.remote(capture)
    try:
        yield lambda command, count: ray.get([remote.remote(command) for _ in range(count)])
    finally:
        ray.shutdown()


@contextlib.contextmanager
def dask(workers: int, cpus: int, scratch: Path) -> Iterator[Batch]:
    from distributed import Client

    with Client(
        n_workers=workers, threads_per_worker=cpus, dashboard_address=None, local_directory=str(scratch)
    ) as client:
        yield lambda command, count: client.gather(client.map(capture, [command] * count, pure=False))


@contextlib.contextmanager
def hyperqueue(workers: int, cpus: int, scratch: Path) -> Iterator[Batch]:
    from hyperqueue import Job
    from hyperqueue.cluster import LocalCluster, WorkerConfig

    def batch(command: list[str], count: int) -> None:
        job = Job(default_workdir=scratch)
        for _ in range(count):
            job.program(command)
        submitted = client.submit(job)
        # wait_for_jobs looks only once a second. A job can be forgotten as soon as it has ended.
        while True:
            with contextlib.suppress(Exception):
                client.forget(submitted)
                return
            time.sleep(0.002)

    with LocalCluster(str(scratch)) as cluster:
        for _ in range(workers):
            cluster.start_worker(WorkerConfig(cores=cpus))
        client = cluster.client()
        yield batch


@contextlib.contextmanager
def hq(workers: int, cpus: int, scratch: Path) -> Iterator[Batch]:
    base = ["hq", "--server-dir", str(scratch)]
    daemons = [subprocess.Popen([*base, "server", "start"], stdout=subprocess.DEVNULL)]
    try:
        while (
            daemons[0].poll() is None
            and subprocess.run([*base, "server", "info"], capture_output=True).returncode
        ):
            time.sleep(0.05)
        worker = [*base, "worker", "start", f"--cpus={cpus}"]
        daemons += [subprocess.Popen(worker, stdout=subprocess.DEVNULL) for _ in range(workers)]
        submit = [*base, "submit", "--wait", f"--cwd={scratch}", f"--stream={scratch}"]
        yield lambda command, count: capture([*submit, f"--array=1-{count}", "--", *command])
    finally:
        for daemon in daemons:
            daemon.kill()
            daemon.wait()


def main() -> None:
    peer = {"pool": pool, "ray": ray, "dask": dask, "hyperqueue": hyperqueue, "hq": hq}[sys.argv[1]]
    workers, cpus, count, repeats = map(int, sys.argv[2:6])
    command = sys.argv[6:]
    seconds = []
    with tempfile.TemporaryDirectory() as scratch, peer(workers, cpus, Path(scratch)) as batch:
        batch(command, 200)
        for _ in range(repeats):
            started = time.perf_counter()
            batch(command, count)
            seconds.append(time.perf_counter() - started)
    print(json.dumps(seconds))


if __name__ == "__main__":
    main()
