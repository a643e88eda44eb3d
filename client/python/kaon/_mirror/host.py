"""Lets executors on the caller's host share its descriptors and semaphores, as forked children do.

A thread in the caller listens on an abstract socket. Each request shows a secret, which only the pickles
have.
"""

import contextlib
import functools
import hmac
import json
import os
import socket
import threading
import weakref
from typing import Any

_MESSAGE_BYTES = 4096
_SEMAPHORE_METHODS = frozenset({"acquire", "release", "_count", "_is_mine", "_get_value", "_is_zero"})
_ERRORS: dict[str, type[Exception]] = {it.__name__: it for it in (ValueError, AssertionError)}

# The socket's name, and the secret.
Address = tuple[str, str]


class _Server:
    def __init__(self) -> None:
        self.address = (f"\0kaon-python-{os.urandom(16).hex()}", os.urandom(16).hex())
        # A descriptor is given only while it is still open for the same file.
        self.inodes: dict[int, int] = {}
        self.semaphores: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._listener.settimeout(None)
        self._listener.bind(self.address[0])
        self._listener.listen()
        threading.Thread(target=self._accept, name="kaon-host", daemon=True).start()

    def _accept(self) -> None:
        while True:
            with contextlib.suppress(ConnectionError):
                peer = self._listener.accept()[0]
                threading.Thread(target=self._serve, args=[peer], name="kaon-host", daemon=True).start()

    def _serve(self, peer: socket.socket) -> None:
        """Each of an executor's threads has one of these, since a lock knows which thread holds it."""
        with peer, contextlib.suppress(OSError):
            peer.settimeout(1)
            if not hmac.compare_digest(peer.recv(_MESSAGE_BYTES), self.address[1].encode()):
                return
            peer.settimeout(None)
            while request := peer.recv(_MESSAGE_BYTES):
                key, method, arguments = json.loads(request)
                if method in _SEMAPHORE_METHODS:
                    self._use_semaphore(peer, key, method, arguments)
                elif os.fstat(key).st_ino == self.inodes.get(key):
                    socket.send_fds(peer, [b"."], [key])
                else:
                    return

    def _use_semaphore(self, peer: socket.socket, key: int, method: str, arguments: list[Any]) -> None:
        try:
            semaphore = self.semaphores[key]._semlock
            result = getattr(semaphore, method)(*arguments)
        except Exception as error:
            peer.send(json.dumps([type(error).__name__, str(error)]).encode())
            return
        try:
            peer.send(json.dumps([None, result]).encode())
        except OSError:
            # The executor died while it waited.
            if method == "acquire" and result:
                semaphore.release()
            raise


@functools.cache
def _server(_pid: int) -> _Server:
    return _Server()


def _connect(address: Address) -> socket.socket:
    peer = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    peer.settimeout(None)
    try:
        peer.connect(address[0])
    except OSError:
        peer.close()
        raise OSError(
            "only an executor on the caller's host can share its open files, locks and memory"
        ) from None
    peer.send(address[1].encode())
    return peer


class Descriptor:
    """One of the caller's, with the interface of `multiprocessing.reduction.DupFd`."""

    def __init__(self, number: int) -> None:
        server = _server(os.getpid())
        server.inodes[number] = os.fstat(number).st_ino
        self._address, self._number = server.address, number

    def detach(self) -> int:
        with _connect(self._address) as peer:
            peer.send(json.dumps([self._number, None, None]).encode())
            received = socket.recv_fds(peer, 1, 1)[1]
        if not received:
            raise OSError("the caller has closed it")
        os.set_inheritable(received[0], False)
        return received[0]


_threads = threading.local()


class Semaphore:
    """One of the caller's, with the interface of `_multiprocessing.SemLock`.

    `multiprocessing` unlinks a semaphore as it makes it, so no other process can open it.
    """

    def __init__(self, owner: Any) -> None:
        server = _server(os.getpid())
        server.semaphores[id(owner)] = owner
        self._address, self._key = server.address, id(owner)
        self.kind, self.maxvalue, self.name = owner._semlock.kind, owner._semlock.maxvalue, None

    def acquire(self, block: bool = True, timeout: float | None = None) -> Any:
        return self._call("acquire", block, timeout)

    def release(self) -> None:
        self._call("release")

    def __enter__(self) -> Any:
        return self.acquire()

    def __exit__(self, *_: object) -> None:
        self.release()

    def _count(self) -> Any:
        return self._call("_count")

    def _is_mine(self) -> Any:
        return self._call("_is_mine")

    def _get_value(self) -> Any:
        return self._call("_get_value")

    def _is_zero(self) -> Any:
        return self._call("_is_zero")

    def _call(self, method: str, *arguments: object) -> Any:
        peers, key = vars(_threads), f"{os.getpid()}{self._address[0]}"
        peer = peers.get(key) or peers.setdefault(key, _connect(self._address))
        peer.send(json.dumps([self._key, method, arguments]).encode())
        error, result = json.loads(peer.recv(_MESSAGE_BYTES))
        if error is not None:
            raise _ERRORS.get(error, OSError)(result)
        return result
