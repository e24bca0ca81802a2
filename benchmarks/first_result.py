"""The whole process that the start-up measure times: `first_result ENGINE MODEL THREADS FEEDS OUTPUTS`."""

import sys
import time

import numpy as np

from benchmarks.engines import ENGINES
from benchmarks.memory import peak_resident_mib

if __name__ == "__main__":
    engine, model, threads, feeds_file, outputs_file = sys.argv[1:]
    session = ENGINES[engine](model, int(threads))
    print("loaded", flush=True)
    outputs = session.run(None, dict(np.load(feeds_file)))
    print(time.time(), peak_resident_mib())
    np.savez(outputs_file, *outputs)
