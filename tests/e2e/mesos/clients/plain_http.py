"""A mesoshttp framework. It runs one task, reconciles and kills another, and prints what it hears."""

import os
import sys

from mesoshttp.client import MesosClient

client = MesosClient([f"http://{sys.argv[1]}"])
client.set_credentials("anyone", os.environ["MESOS_SECRET"])
client.set_failover_timeout(3600)
scripts = [("short", "true"), ("long", "exec sleep 600")]


def on_offers(offers):
    for offer in offers:
        if not scripts:
            offer.decline()
            continue
        name, script = scripts.pop(0)
        resources = [{"name": "cpus", "type": "SCALAR", "scalar": {"value": 1}}]
        ids = {"task_id": {"value": name}, "agent_id": offer.get_offer()["agent_id"]}
        offer.accept([{"name": name, "resources": resources, "command": {"value": script}, **ids}])


def on_update(update):
    status, driver = update["status"], client.get_driver()
    name, reason = status["task_id"]["value"], status.get("reason", "")
    print(f"{name} {status['state']} {reason}".strip(), flush=True)
    if status["state"] == "TASK_KILLED":
        driver.tearDown()
        client.tearDown()
    elif reason == "REASON_RECONCILIATION":
        driver.kill(status["agent_id"]["value"], name)
    elif name == "long":
        driver.reconcile([{"task_id": status["task_id"], "agent_id": status["agent_id"]}])


client.on(MesosClient.OFFERS, on_offers)
client.on(MesosClient.UPDATE, on_update)
client.register()
