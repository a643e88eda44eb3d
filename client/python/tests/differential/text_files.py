"""A global text file keeps its position and its treatment of line ends."""

import csv
import itertools

from pools import show_all

CONTENT = "".join(f"{n},é€{'x' * (n % 7)}{end}" for n in range(900) for end in ("\r\n", "\n", "\r"))
FILES = []
for encoding in ("utf-8", "utf-8-sig", "utf-16"):
    with open(encoding, "w", encoding=encoding, newline="") as file:
        file.write(CONTENT)
    for newline, skipped in itertools.product((None, "", "\n", "\r", "\r\n"), (0, 1, 2, 850)):
        FILES.append(open(encoding, encoding=encoding, newline=newline))  # noqa: SIM115
        for _ in range(skipped):
            next(FILES[-1])
ROWS = csv.reader(open("utf-8", encoding="utf-8", newline=""))  # noqa: SIM115
HEADER = next(ROWS)
RECORDS = csv.DictReader(open("utf-8", encoding="utf-8", newline=""))  # noqa: SIM115
next(RECORDS)
OUTPUT = open("output", "w", newline="\r\n")  # noqa: SIM115


def reads():
    return [(next(it), next(it), len(it.read())) for it in FILES]


def reads_rows():
    return next(ROWS), ROWS.line_num, next(RECORDS), RECORDS.line_num


def writes():
    print("line", file=OUTPUT, flush=True)


show_all(reads, reads_rows, writes)
with open("output", "rb") as written:
    print(written.read(), next(ROWS))
