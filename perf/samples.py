"""Turns the JSON of `perf/run --json` into that of a suite, for `kaon bench --harness json`."""

import json
import sys

# kaon turns a rate into the time for one, so that less is always better.
UNITS = {"per_second": "items/s"}

for line in sys.stdin:
    report = json.loads(line)
    figures = [(row["subject"], row["unit"], row["p50"]) for row in report["rows"]]
    for target in report["targets"]:
        # A ratio to a floor or a peer cancels the host's drift.
        if target["unit"] == "ratio" and target["value"]:
            ratio = target["value"] if target["at_least"] is None else 1 / target["value"]
            figures.append(
                (target["what"] + ("" if target["at_least"] is None else ", inverted"), "ratio", ratio)
            )
    for subject, unit, value in figures:
        if value > 0 or unit not in UNITS:
            print(
                json.dumps(
                    {
                        "name": f"{report['benchmark']}: {subject}",
                        "unit": UNITS.get(unit, unit),
                        "value": value,
                    }
                )
            )
