"""Prints where Apache Otava, with its defaults, finds changes. Each line of stdin is a series, as a JSON list."""

import json
import sys

from otava.analysis import compute_change_points

for line in sys.stdin:
    changes, _ = compute_change_points(json.loads(line))
    print(json.dumps([int(change.index) for change in changes]))
