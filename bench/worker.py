"""Time one tool on one case in a process of its own. Reads a seed per line, and answers each with a line of JSON."""

import json
import os
import resource
import sys
import time
import warnings

from cases import EVERY, Population, RealSplit
from tools import TOOLS


def main(name, tool, variant, threads):
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # some peers print
    warnings.simplefilter("ignore")
    tuned = TOOLS[tool][int(variant)](EVERY[name], int(threads))
    if tuned is None:
        return
    for line in sys.stdin:
        population = (RealSplit if EVERY[name].source else Population)(EVERY[name], int(line))
        start = time.perf_counter()
        coef, intercept = tuned(population.X, population.y)
        seconds = time.perf_counter() - start
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        answer = {"seconds": seconds, "risk": population.fresh_risk(coef, intercept), "megabytes": peak / 1e6}
        print(json.dumps(answer), file=answers)


if __name__ == "__main__":
    main(*sys.argv[1:])
