"""A Toil workflow that squares two numbers at once, and adds them. Its last job fails the first time."""

import os
import time
from pathlib import Path

from toil.common import Toil
from toil.job import Job

NEEDS = {"cores": 1, "memory": "400M", "disk": "1M"}


def square(number: int, other: int) -> tuple[int, str]:
    (Path.home() / f"began-{number}").touch()
    while not (Path.home() / f"began-{other}").exists():
        time.sleep(0.05)
    return number * number, os.environ["KAON_AGENT"]


def add(squares: list[tuple[int, str]]) -> str:
    if not (mark := Path.home() / "failed-once").exists():
        mark.touch()
        raise RuntimeError("this is the first attempt")
    agents = " ".join(sorted(agent for _, agent in squares))
    return f"{sum(value for value, _ in squares)} on {agents} as {os.environ['MESOS_ALLOCATION_ROLE']}"


def fan_out(job: Job) -> object:
    squares = [job.addChildFn(square, *numbers, **NEEDS).rv() for numbers in [(2, 3), (3, 2)]]
    return job.addFollowOnFn(add, squares, **NEEDS).rv()


if __name__ == "__main__":
    options = Job.Runner.getDefaultArgumentParser().parse_args()
    # A job that fails is otherwise tried again with the default, 2 GiB.
    options.defaultMemory, options.defaultDisk = 400 << 20, 1 << 20
    with Toil(options) as toil:
        print(toil.start(Job.wrapJobFn(fan_out, **NEEDS)))
