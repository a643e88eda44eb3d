"""A direct client in pure Python, from docs/reference/protocol.md and schema/kaon.fbs alone.

It leases one cpu, and runs a command there COUNT times, in two messages each.

    pip install flatbuffers
    flatc --python --gen-object-api --gen-onefile -o examples schema/kaon.fbs
    python examples/direct_client.py ACCESS_FILE COUNT COMMAND...
"""

import os
import select
import socket
import ssl
import struct
import sys
import time
from typing import Any

import flatbuffers
import kaon_generated as fb
import tomllib

VERSION = 1


class Connection:
    """A preamble, TLS with one trusted certificate, and then frames."""

    def __init__(self, addresses: list[str], certificate: str, shard: int, token: str) -> None:
        for address in addresses:
            host, _, port = address.rpartition(":")
            try:
                plain = socket.create_connection((host.strip("[]"), int(port)), timeout=5)
                break
            except OSError:
                continue
        else:
            sys.exit(f"nothing answers at {addresses}")
        plain.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        plain.sendall(b"KAON" + struct.pack("<I", shard))
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        self.socket = context.wrap_socket(plain)
        if self.socket.getpeercert(binary_form=True) != ssl.PEM_cert_to_DER_cert(certificate):
            sys.exit(f"{address} has another certificate")
        self.send("Hello", version=VERSION, oldestVersion=VERSION, token=token)
        self.expect("Welcome")

    def send(self, name: str, **fields: Any) -> None:
        builder = flatbuffers.Builder(256)
        frame = table("Frame", bodyType=getattr(fb.Body, name), body=table(name, **fields))
        builder.Finish(frame.Pack(builder))
        self.socket.sendall(struct.pack("<I", len(builder.Output())) + builder.Output())

    def receive(self) -> tuple[str, Any]:
        [length] = struct.unpack("<I", self._read(4))
        body = fb.FrameT.InitFromObj(fb.Frame.GetRootAs(self._read(length))).body
        if isinstance(body, fb.RefusedT):
            sys.exit(f"refused: {body.message.decode()}")
        return type(body).__name__.removesuffix("T"), body

    def expect(self, wanted: str) -> Any:
        while True:
            name, body = self.receive()
            if name == wanted:
                return body

    def _read(self, length: int) -> bytes:
        data = b""
        while len(data) < length:
            data += self.socket.recv(length - len(data)) or sys.exit("the connection was closed")
        return data


def table(name: str, **fields: Any) -> Any:
    made = getattr(fb, f"{name}T")()
    vars(made).update(fields)
    return made


def main() -> None:
    with open(sys.argv[1], "rb") as file:
        access = tomllib.load(file)
    count, command = int(sys.argv[2]), sys.argv[3:]

    master = Connection(access["masters"], access["certificate"], 0, access["token"])
    master.send("OpenClaim", slot=table("Resources", milliCpus=1000))
    opened = master.expect("ClaimOpened")
    claim, beat, next_beat = opened.claim, opened.heartbeatUs / 1e6, 0.0
    master.send("Demand", claim=claim, slots=1)
    granted = master.expect("Granted")

    place, key, lease = granted.endpoint, granted.installed, granted.installed.lease
    addresses = [address.decode() for address in place.addresses]
    agent = Connection(addresses, place.certificate.decode(), key.shard, key.secret)
    agent.expect("Leased")
    argv = [table("Word", text=list(os.fsencode(word))) for word in command]
    agent.send("Assign", lease=lease, job=claim, template=table("Template", argv=argv, cwd=table("Word")))

    failed = False
    for index in range(count):
        agent.send("Tasks", lease=lease, claim=claim, tasks=[table("Task", index=index, attempt=1)])
        name = ""
        while name != "Reports":
            if time.monotonic() >= next_beat:
                master.send("Heartbeat")
                next_beat = time.monotonic() + beat
            if not (agent.socket.pending() or select.select([agent.socket], [], [], beat)[0]):
                continue
            name, body = agent.receive()
            if name == "Output":
                agent.send("Window", lease=lease, bytes=128 + show(body.chunk.stream, body.chunk.bytes))
            elif name in ("Returned", "LeaseEnd"):
                sys.exit("the lease was recalled; a full client would wait for the next grant")
        [report] = body.reports
        if shown := show(fb.Stream.Stdout, report.stdout) + show(fb.Stream.Stderr, report.stderr):
            agent.send("Window", lease=lease, bytes=shown)
        failed |= report.outcome != fb.Outcome.Exited or report.exitCode != 0
    master.send("CloseClaim", claim=claim)
    sys.exit(int(failed))


def show(stream: int, data: Any) -> int:
    file = sys.stdout if stream == fb.Stream.Stdout else sys.stderr
    return 0 if data is None else file.buffer.write(bytes(data))


if __name__ == "__main__":
    main()
