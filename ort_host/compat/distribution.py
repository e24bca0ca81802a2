"""What `importlib.metadata` says about the alias. Programs ask it whether onnxruntime is there."""

import os
from importlib.metadata import Distribution
from pathlib import Path

from ort_host.session.environment import ONNXRUNTIME_VERSION


class AliasDistribution(Distribution):
    def read_text(self, filename: str) -> str | None:
        if filename != "METADATA":
            return None
        return f"Metadata-Version: 2.1\nName: onnxruntime\nVersion: {ONNXRUNTIME_VERSION}\nSummary: ort-host's alias\n"

    def locate_file(self, path: str | os.PathLike[str]) -> Path:
        return Path(__file__).parent / path
