"""Runs Meta's balance with its defaults, in its own environment. like.py calls this."""

import logging
import sys
import time
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from balance import Sample
from harness import report


def weights_of(sample, population):
    ours, theirs = (Sample.from_frame(x.assign(id=range(len(x)))) for x in (sample, population))
    adjusted = ours.set_target(theirs).adjust().df
    return adjusted["weight"].to_numpy()[np.argsort(adjusted["id"].astype(int))]


if __name__ == "__main__":
    logging.disable(logging.CRITICAL)
    warnings.simplefilter("ignore")
    folder = Path(sys.argv[1])
    population = pd.read_csv(folder / "population.csv", dtype=dict.fromkeys(sys.argv[2:], object))
    seconds = []
    for path in sorted(folder.glob("*.rows.npy")):
        if not (output := Path(str(path).replace(".rows.", ".weights."))).exists():
            sample, start = population.iloc[np.load(path)], time.perf_counter()
            np.save(output, weights_of(sample.reset_index(drop=True), population))
            seconds.append(time.perf_counter() - start)
    report(seconds=seconds)
