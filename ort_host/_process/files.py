"""Whole files by name. A warm start does without pathlib, whose import would take a fifteenth of its time."""


def read_bytes(path: str) -> bytes:
    with open(path, "rb", buffering=0) as file:
        return file.readall()
