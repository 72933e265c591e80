"""Times `wdro weigh --out` on 500 rows by 5,000 columns, from starting Python to the written file.

    python contrib/benchmarks/wide_files.py [csv] [formats]

The peer is pandas' `read_csv`, weightipy and `to_csv`. It checks nothing, and rewrites each number.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from harness import best_time, options, peer_python, print_table

GOAL_SECONDS = 5
SHARES = {"sex": {"F": 0.52, "M": 0.48}, "region": {"N": 0.2, "S": 0.3, "E": 0.35, "W": 0.15}}
PEER = """
import json, sys, pandas, weightipy
shares = json.loads(sys.argv[1])
percents = {k: {level: 100 * x for level, x in v.items()} for k, v in shares.items()}
table = pandas.read_csv("wide.csv")
table["weight"] = weightipy.weight(table, weightipy.scheme_from_dict(percents))
table.to_csv("peer.csv", index=False)
"""


def write_survey(folder, rows, questions):
    """Five-point scales, words with some left empty, and measurements, in turn."""
    rng = np.random.default_rng(0)
    draws = (
        lambda: rng.integers(1, 6, rows),
        lambda: rng.choice(["Yes", "No", "Not sure", ""], rows),
        lambda: rng.normal(size=rows).round(2),
    )
    columns = {name: rng.choice(list(levels), rows) for name, levels in SHARES.items()}
    columns |= {f"q{number}": draws[number % 3]() for number in range(questions)}
    pd.DataFrame(columns).to_csv(folder / "wide.csv", index=False)
    lines = [f"{k},{level},{x}\n" for k, v in SHARES.items() for level, x in v.items()]
    (folder / "targets.csv").write_text("column,level,share\n" + "".join(lines))


def seconds(command, folder):
    return best_time(lambda: subprocess.run(command, cwd=folder, check=True, capture_output=True))[
        0
    ]


def weigh(source, out, folder):
    wdro = Path(sys.executable).with_name("wdro")
    flags = ["--targets", "targets.csv", "--out", out, "--overwrite", "--replace-column"]
    return seconds([wdro, "weigh", source, *flags], folder)


def largest_miss(path):
    table = pd.read_csv(path, usecols=[*SHARES, "weight"])
    found = {name: table.groupby(name).weight.sum() / table.weight.sum() for name in SHARES}
    return max((found[name] - pd.Series(levels)).abs().max() for name, levels in SHARES.items())


def main():
    given = options(__doc__, ["csv", "formats"])
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_survey(folder, 500, 48 if given.quick else 4998)
        if "csv" in given.sections:
            peer = [peer_python("weightipy"), "-c", PEER, json.dumps(SHARES)]
            times = {"wdro": weigh("wide.csv", "wdro.csv", folder), "peer": seconds(peer, folder)}
            rows = [
                {"contender": who, "seconds": time, "miss": largest_miss(folder / f"{who}.csv")}
                for who, time in times.items()
            ]
            print_table(f"A wide CSV file, weighed and written (goal: {GOAL_SECONDS} s)", rows)
        if "formats" in given.sections:
            rows = [
                {
                    "format": kind,
                    "seconds from CSV": weigh("wide.csv", f"wide.{kind}", folder),
                    "seconds from itself": weigh(f"wide.{kind}", f"again.{kind}", folder),
                }
                for kind in ("parquet", "sav")
            ]
            print_table("The same table, written in other formats", rows)


if __name__ == "__main__":
    main()
