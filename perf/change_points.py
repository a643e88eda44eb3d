"""Prints where Apache Otava, with its defaults, finds changes in each JSON list on stdin."""

import json
import sys

from otava.analysis import compute_change_points

for line in sys.stdin:
    changes, _ = compute_change_points(json.loads(line))
    print(json.dumps([int(change.index) for change in changes]))
