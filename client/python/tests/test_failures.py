"""Crashes, limits, Ctrl-C and the interpreter's exit."""

import os
import signal
import subprocess
import sys
import time
from concurrent.futures import BrokenExecutor
from pathlib import Path

import kaon
import pytest
from conftest import is_alive, wait_until


def test_a_crash_fails_its_call_alone(pool):
    list(pool.map(abs, range(1000)))
    calls = [pool.submit(os._exit, 9) if n == 500 else pool.submit(abs, n) for n in range(1000)]
    with pytest.raises(kaon.CallError, match="exited with code 9"):
        calls.pop(500).result()
    assert [call.result() for call in calls] == [n for n in range(1000) if n != 500]
    with pytest.raises(kaon.CallError, match="SIGKILL"):
        pool.submit(lambda: os.kill(os.getpid(), signal.SIGKILL)).result()


def test_a_timeout_fails_its_call_alone_and_spares_the_initializer():
    with kaon.Executor(1, timeout=1, initializer=time.sleep, initargs=[1.1]) as pool:
        slow, quick = pool.submit(time.sleep, 600), pool.submit(abs, -1)
        assert isinstance(slow.exception(), kaon.CallTimeoutError) and quick.result() == 1
        assert str(slow.exception()) == "the call of sleep ran past its timeout of 1 s"


def test_a_callers_stop_counts_against_no_calls_timeout(script, tmp_path):
    process = script(f"""
        import os, signal, kaon
        caller = os.getpid()
        def stop_caller():
            os.kill(caller, signal.SIGSTOP)
            open({str(tmp_path / "stopped")!r}, "w").close()
            return bytes(300_000)
        with kaon.Executor(1, timeout=2) as pool:
            print(len(pool.submit(stop_caller).result()))
    """)
    wait_until((tmp_path / "stopped").exists)
    time.sleep(3)
    process.send_signal(signal.SIGCONT)
    assert process.communicate() == ("300000\n", "")


def test_a_future_that_outlives_its_pool_holds_no_descriptor(run_script):
    stdout, _ = run_script("""
        import os, kaon
        def use_pool():
            with kaon.Executor(1) as pool:
                return pool.submit(abs, -1)
        kept = [use_pool()]
        before = len(os.listdir("/proc/self/fd"))
        kept += [use_pool() for _ in range(5)]
        print(len(os.listdir("/proc/self/fd")) - before < 5)
    """)
    assert stdout == "True\n"


def test_retries_cover_a_crash_and_an_exception(tmp_path):
    def third_time_lucky():
        (tmp_path / str(tries := len(os.listdir(tmp_path)))).touch()
        return os._exit(1) if tries == 0 else 1 // (tries - 1)

    with kaon.Executor(1, retries=2) as pool:
        assert pool.submit(third_time_lucky).result() == 1


def test_a_payload_past_the_limit_fails_its_call_alone(single):
    import mmap
    import pickle

    def too_large():
        return pickle.PickleBuffer(mmap.mmap(-1, 2**31 + 1))

    for future in [lambda: single.submit(len, too_large()), lambda: single.submit(too_large)]:
        with pytest.raises(kaon.CallError, match="limit is 2147483648"):
            future().result()
    assert single.submit(abs, -1).result() == 1


def test_an_executor_that_cannot_start_fails_calls_with_the_cause(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.version_info = (3, 99)")
    for options, cause in [
        ({"env": {"PYTHONPATH": tmp_path}}, "is Python version 3.99, and the caller's is 3.1"),
        ({"python": "/no/python"}, "/no/python"),
        ({"cwd": "/no/folder"}, "/no/folder"),
        ({"initializer": lambda: 1 / 0}, "initializer raised ZeroDivisionError"),
        ({"cpus": 3}, "asks for 3 cpus"),
        ({"on": ["rack=z"]}, "doesn't meet `on`"),
    ]:
        with kaon.Executor(2, **options) as pool:
            futures = []
            # The pool may stop before any of them is made.
            try:
                futures += (pool.submit(abs, n) for n in range(20))
            except kaon.ClusterError as error:
                assert cause in str(error)
            for future in futures:
                with pytest.raises(kaon.KaonError, match=cause):
                    future.result()


def test_an_initializer_that_raises_gives_a_call_error_that_is_a_broken_executor():
    with kaon.Executor(1, initializer=lambda: 1 / 0) as pool:
        for _ in range(5):
            with pytest.raises(kaon.CallError, match="ZeroDivisionError") as raised:
                pool.submit(abs, 0).result()
            assert isinstance(raised.value, BrokenExecutor)


def test_a_pool_that_has_stopped_refuses_a_call():
    with kaon.Executor(1, python="/no/python") as pool, pytest.raises(BrokenExecutor, match="/no/python"):
        for _ in range(1000):
            pool.submit(abs, 0).exception()


@pytest.mark.parametrize(
    "options", [{"max_workers": 0}, {"cpus": 0}, {"mem": "lots"}, {"timeout": -1}, {"retries": -1}]
)
def test_a_bad_keyword_is_named(options):
    with pytest.raises(ValueError, match=f"{next(iter(options))} can't be"):
        kaon.Executor(**options)


def test_calls_over_tls_go_on_without_the_master(cluster, gate):
    with kaon.Executor(access=cluster.access) as pool:
        held = gate.hold(pool)
        assert pool.submit(bytes.upper, b"x" * 3_000_000).result() == b"X" * 3_000_000
        cluster.master.kill()
        cluster.master.wait()
        gate.open()
        assert (held.result(), list(pool.map(abs, range(1000)))) == ("passed", list(range(1000)))
    with pytest.raises(kaon.ClusterError, match="local=True"):
        kaon.Executor(access=cluster.access)


def test_what_calls_print_reaches_the_caller(capsys):
    with kaon.Executor(1) as pool:
        pool.submit(print, "é" * 3_000_000)
        pool.submit(lambda: print("no line end", end="", file=sys.stderr))
    assert capsys.readouterr() == ("é" * 3_000_000 + "\n", "no line end")


def interrupt_when_asleep(process):
    """CPython misses a signal that comes after a wait has released the GIL, and before it sleeps.

    That is just when the pool's thread gets to print. So the signal waits until the main thread has slept.
    """

    def main_thread():
        status = Path(f"/proc/{process.pid}/status").read_text().splitlines()
        return [line for line in status if line.startswith(("State", "voluntary_ctxt"))]

    def stays_asleep():
        before = main_thread()
        time.sleep(0.02)
        return "sleeping" in before[0] and main_thread() == before

    wait_until(stays_asleep)
    process.send_signal(signal.SIGINT)


HELD = """
import asyncio, os, time, kaon
from concurrent import futures
{opening}
    print(pool.submit(os.getpid).result())
    slow = pool.submit(lambda: print("started") or time.sleep(600))
    {last_line}
"""


@pytest.mark.parametrize(
    "wait",
    [
        "slow.result()",
        "slow.exception()",
        "futures.wait([slow])",
        "list(futures.as_completed([slow]))",
        "list(pool.map(time.sleep, [600] * 9))",
        "pool.shutdown()",
        "pass",
        "with kaon.Client() as client: client.submit(['sleep', '600']).wait()",
    ],
)
def test_ctrl_c_ends_every_wait_and_every_process(script, wait):
    process = script(HELD.format(opening="with kaon.Executor(1) as pool:", last_line=wait))
    pid = int(process.stdout.readline())
    assert process.stdout.readline() == "started\n"
    interrupt_when_asleep(process)
    assert "KeyboardInterrupt" in process.communicate()[1]
    wait_until(lambda: not is_alive(pid))


# A signal that came any earlier would interrupt the interpreter's own exit, and not the wait.
ANNOUNCE_WAIT = """
import sys, threading, time, traceback
def announce():
    names = set()
    while not {"_finish_calls", "wait"} <= names:
        time.sleep(0.01)
        innermost = sys._current_frames().get(threading.main_thread().ident, sys._getframe())
        names = {frame.f_code.co_name for frame, _ in traceback.walk_stack(innermost)}
    print("exiting")
threading.Thread(target=announce, daemon=True).start()
"""


@pytest.mark.parametrize("last_line", ["pass", "1 / 0", "print('exiting'); slow.result()"])
def test_ctrl_c_ends_the_wait_at_exit(script, last_line):
    opening = ANNOUNCE_WAIT + "if pool := kaon.Executor(1):"
    process = script(HELD.format(opening=opening, last_line=last_line))
    pid = int(process.stdout.readline())
    said = ""
    while not ("started" in said and "exiting" in said):
        said += process.stdout.readline()
    interrupt_when_asleep(process)
    assert "KeyboardInterrupt" in process.communicate()[1]
    wait_until(lambda: not is_alive(pid))


def test_executors_end_with_a_caller_that_dies(script):
    process = script(HELD.format(opening="if pool := kaon.Executor(1):", last_line="os._exit(0)"))
    pid = int(process.communicate()[0].split()[0])
    wait_until(lambda: not is_alive(pid))


@pytest.mark.parametrize("earlier", ["1 / 0", "raise KeyboardInterrupt"])
def test_an_earlier_traceback_at_a_prompt_changes_nothing(earlier, tmp_path):
    call = "kaon.Executor(1).submit(lambda: time.sleep(0.3) or print('done'))"
    lines = f"import kaon, time\n{earlier}\n_ = {call}\n"
    ran = subprocess.run([sys.executable, "-i"], input=lines, cwd=tmp_path, capture_output=True, text=True)
    assert ran.stdout == "done\n", ran.stderr


def test_a_thread_and_an_exit_function_can_make_calls_after_the_main_thread_has_ended(run_script):
    stdout, _ = run_script("""
        import atexit, threading, kaon
        pool = kaon.Executor(1)
        def late():
            threading.main_thread().join()
            pool.submit(print, "thread")
        threading.Thread(target=late).start()
        atexit.register(pool.submit, print, "exit function")
    """)
    assert stdout == "thread\nexit function\n"


def test_an_interrupted_map_drops_its_queue(single, gate, tmp_path):
    def names():
        yield from (tmp_path / f"ran-{n}" for n in range(50))
        raise KeyboardInterrupt

    gate.hold(single)
    with pytest.raises(KeyboardInterrupt):
        single.map(os.mkdir, names())
    gate.open()
    single.shutdown()
    assert not list(tmp_path.glob("ran-*"))


def test_calls_that_keep_ending_are_finished_at_exit(run_script):
    assert run_script("import kaon; kaon.Executor(1).map(print, range(3))") == ("0\n1\n2\n", "")


def test_a_forked_child_leaves_the_pool_alone(run_script):
    stdout, _ = run_script("""
        import os, sys, kaon
        with kaon.Executor(1) as pool:
            pool.submit(abs, 0).result()
            if os.fork() == 0:
                try:
                    pool.submit(abs, 0)
                except kaon.ClusterError as error:
                    print("across a fork" in str(error))
                sys.exit()
            os.wait()
            print(pool.submit(abs, -1).result())
    """)
    assert stdout == "True\n1\n"
