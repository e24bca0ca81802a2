"""Races ort-host against its peers on real models. Run `python -m benchmarks --help`."""

import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
