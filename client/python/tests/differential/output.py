"""Log records, and what calls print, in order with what the caller does."""

import contextvars
import logging
import os
import subprocess
import sys
import time

from pools import Pool

JOB = contextvars.ContextVar("job", default="-")


class AddsJob(logging.Filter):
    def filter(self, record):
        record.job = JOB.get()
        return "secret" not in record.getMessage()


class Loud(logging.Formatter):
    def format(self, record):
        return super().format(record).replace("begun", "BEGUN")


logging.addLevelName(25, "NOTICE")
handler = logging.StreamHandler(sys.stdout)
handler.addFilter(AddsJob())
handler.setFormatter(Loud("%(levelname)s %(name)s %(job)s %(funcName)s:%(lineno)d %(message)s"))
logging.basicConfig(level=logging.INFO, handlers=[handler])
log, audit = logging.getLogger("app"), logging.getLogger("audit")
logging.getLogger("app.noisy").setLevel(logging.ERROR)
audit.propagate = False
audit.addHandler(logging.FileHandler("audit.log"))


def logs():
    JOB.set("job-1")
    print("first", flush=True)
    log.info("begun %s", [1])
    log.debug("too fine")
    log.log(25, "%d%%", 50, extra={"odd": sys.stdout})
    log.info("a secret")
    logging.getLogger("app.noisy").warning("hidden")
    audit.warning("x" * 10_000)
    try:
        int("x")
    except ValueError:
        log.exception("failed")
    print("last", flush=True)
    return log.isEnabledFor(logging.INFO)


def prints(n):
    print("call", n, end=" " if n % 2 else "\n", flush=True)


def prints_natively(n):
    if n % 2:
        subprocess.run(["echo", "child", str(n)], check=True)
    else:
        time.sleep(0.001)
        os.write(1, b"descriptor\n")


ORDER = []


def takes(n):
    ORDER.append(n)
    time.sleep(0.06 if n in (300, 600) else 0)
    return ORDER == sorted(ORDER) if n == 1999 else None


with Pool() as pool:
    print(pool.submit(logs).result(), os.path.getsize("audit.log"), flush=True)
    for n in range(40):
        pool.submit(prints if n < 30 else prints_natively, n).result()
        print("after", n, flush=True)
    pool.submit(prints, 0)
    print(pool.submit(abs, -1).result(), flush=True)
    print(list(pool.map(takes, range(2000)))[-1])
