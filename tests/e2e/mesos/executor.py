"""An executor that does what each task's data says, and echoes messages."""

import base64
import http.client
import json
import os
import sys
import uuid

if len(sys.argv) > 1:
    os.setuid(int(sys.argv[1]))
IDS = {f"{kind}_id": {"value": os.environ[f"MESOS_{kind.upper()}_ID"]} for kind in ["framework", "executor"]}
events, calls = (http.client.HTTPConnection(os.environ["MESOS_AGENT_ENDPOINT"]) for _ in range(2))


def call(connection, name, body):
    message = json.dumps({"type": name, name.lower(): body, **IDS}, indent=1)
    connection.request("POST", "/api/v1/executor", message, {"Content-Type": "application/json"})
    return connection.getresponse()


def update(task_id, state, **more):
    status = {
        "task_id": task_id,
        "state": state,
        "uuid": base64.b64encode(uuid.uuid4().bytes).decode(),
        **more,
    }
    assert call(calls, "UPDATE", {"status": {"source": "SOURCE_EXECUTOR", **status}}).read() == b""


stream = call(events, "SUBSCRIBE", {})
while length := stream.readline():
    event = json.loads(stream.read(int(length)))
    body = event.get(event["type"].lower())
    if event["type"] == "SUBSCRIBED":
        assert (body["executor_info"]["executor_id"], body["framework_info"]["id"]) == (
            IDS["executor_id"],
            IDS["framework_id"],
        )
    elif event["type"] == "LAUNCH":
        task = body["task"]
        if task["name"] == "missed":
            events = http.client.HTTPConnection(os.environ["MESOS_AGENT_ENDPOINT"])
            stream = call(events, "SUBSCRIBE", {"unacknowledged_tasks": []})
            continue
        update(task["task_id"], "TASK_RUNNING", message=f"{os.getpid()} {os.environ['MESOS_AGENT_ENDPOINT']}")
        if task["name"] == "crash":
            sys.exit(7)
        if task["name"] != "stay":
            update(
                task["task_id"],
                "TASK_FINISHED",
                data="QUJD" * (12 << 20) if task["name"].startswith("talk") else task.get("data"),
            )
    elif event["type"] == "KILL":
        update(body["task_id"], "TASK_KILLED")
    elif event["type"] == "MESSAGE":
        call(calls, "MESSAGE", body).read()
    elif event["type"] == "SHUTDOWN":
        sys.exit(0)
