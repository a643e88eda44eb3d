"""A pymesos framework, and with no arguments its executor, which shouts back. It prints what it hears."""

import os
import sys

from pymesos import Executor, MesosExecutorDriver, MesosSchedulerDriver, Scheduler, decode_data, encode_data

LARGE = b"abc" * 100_000


def cpus(amount):
    return [{"name": "cpus", "type": "SCALAR", "scalar": {"value": amount}}]


def shout(data):
    return encode_data(decode_data(data).upper())


class Shouter(Executor):
    def launchTask(self, driver, task):
        driver.sendStatusUpdate({"task_id": task["task_id"], "state": "TASK_RUNNING"})
        if "data" in task:
            driver.sendStatusUpdate(
                {"task_id": task["task_id"], "state": "TASK_FINISHED", "data": shout(task["data"])}
            )

    def killTask(self, driver, task_id):
        driver.sendStatusUpdate({"task_id": task_id, "state": "TASK_KILLED"})

    def frameworkMessage(self, driver, data):
        driver.sendFrameworkMessage(shout(data))


class Prompter(Scheduler):
    """Each step begins when the last is answered."""

    executor_id = {"value": "shouter"}

    def resourceOffers(self, driver, offers):
        driver.suppressOffers()
        if hasattr(self, "agent_id"):
            return
        self.agent_id = offers[0]["agent_id"]
        command = {
            "value": f"exec {sys.executable} shouter.py",
            "uris": [{"value": os.path.abspath(__file__)}],
        }
        executor = {"executor_id": self.executor_id, "command": command, "resources": cpus(0.1)}
        common = {"agent_id": self.agent_id, "executor": executor, "resources": cpus(0.4)}
        stay = {"name": "stay", "task_id": {"value": "stay"}, **common}
        large = {"name": "large", "task_id": {"value": "large"}, "data": encode_data(LARGE), **common}
        driver.launchTasks(offers[0]["id"], [stay, large])

    def statusUpdate(self, driver, status):
        print(status["task_id"]["value"], status["state"], flush=True)
        if status["state"] == "TASK_FINISHED":
            assert decode_data(status["data"]) == LARGE.upper()
            driver.sendFrameworkMessage(self.executor_id, self.agent_id, encode_data(b"hello"))
        elif status["state"] == "TASK_KILLED":
            driver.stop()
        else:
            assert status["state"] == "TASK_RUNNING", status

    def frameworkMessage(self, driver, executor_id, agent_id, data):
        print(decode_data(data).decode(), flush=True)
        driver.killTask({"value": "stay"})


if sys.argv[1:]:
    framework, secret = {"name": "prompter", "user": "anyone"}, os.environ["MESOS_SECRET"]
    MesosSchedulerDriver(Prompter(), framework, sys.argv[1], principal="anyone", secret=secret).run()
else:
    MesosExecutorDriver(Shouter()).run()
