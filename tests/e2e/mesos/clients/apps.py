"""Takes an app through its life with the marathon client."""

import os
import sys
import time

from marathon import MarathonApp, MarathonClient, MarathonConstraint, MarathonHttpError, NotFoundError
from marathon.models.app import MarathonHealthCheck

url, token, command = f"http://{sys.argv[1]}", os.environ["MESOS_SECRET"], sys.argv[2]
client = MarathonClient(url, username="anyone", password=token)


def refusal(call, *args):
    try:
        call(*args)
    except MarathonHttpError as error:
        return error
    raise AssertionError(f"{call.__name__} was not refused")


def settled(count, without=()):
    """The ids of the app's tasks, once so many run and nothing is under way."""
    while True:
        app = client.get_app("web")
        ids = {task.id for task in app.tasks}
        if (
            len(ids) == app.tasks_running == count
            and ids.isdisjoint(without)
            and not client.list_deployments()
        ):
            return ids
        time.sleep(0.02)


check = MarathonHealthCheck(protocol="COMMAND", command="true", interval_seconds=1)
app = MarathonApp(cmd=command, cpus=0.1, mem=32, instances=2, env={"A": "b"}, health_checks=[check])
assert client.ping().strip() == b"pong"
assert client.create_app("web", app).id == "/web"
assert refusal(client.create_app, "web", app).status_code == 409
first = settled(2)

apart = MarathonApp(
    cmd="sleep 600", cpus=0.1, mem=32, instances=0, constraints=[MarathonConstraint("hostname", "UNIQUE")]
)
assert client.create_app("apart", apart, minimal=False).constraints[0].operator == "UNIQUE"
listed = MarathonClient(url, auth_token=token).list_apps(embed_tasks=True, embed_counts=True)
assert {it.id: len(it.tasks) for it in listed} == {"/web": 2, "/apart": 0}
got = client.get_app("/web")
assert (got.cmd, got.cpus, got.mem, got.instances, got.env) == (command, 0.1, 32, 2, {"A": "b"}), got

assert client.scale_app("web", instances=3, force=True)["deploymentId"]
scaled = settled(3)
assert first < scaled
assert client.restart_app("web", force=True)["deploymentId"]
restarted = settled(3, without=scaled)
for tasks in [client.list_tasks("web"), client.list_tasks()]:
    assert {(it.id, it.app_id, it.host) for it in tasks} == {(it, "/web", "a") for it in restarted}
    assert all(it.started_at.year >= 2024 for it in tasks)

assert client.get_info().leader == client.get_leader()["leader"] == sys.argv[1]
events = client.event_stream()
assert next(events).event_type == "event_stream_attached"
receipt = client.update_app("apart", MarathonApp(cpus=99, instances=1))
assert next(it for it in events if it.event_type == "deployment_info").plan.id == receipt["deploymentId"]
assert [(it.app.id, it.count, it.delay.overdue) for it in client.list_queue()] == [("/apart", 1, True)]
assert client.delete_deployment(receipt["deploymentId"])["deploymentId"]
assert next(it for it in events if it.event_type == "deployment_failed").id == receipt["deploymentId"]
assert client.get_app("apart").instances == 0

for name in ["web", "apart"]:
    assert client.delete_app(name, force=True)["deploymentId"]
while client.list_apps():
    time.sleep(0.02)
assert isinstance(refusal(client.get_app, "web"), NotFoundError)
