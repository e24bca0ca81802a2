"""Whole files by name. What a warm start imports does without pathlib, which would be a fifteenth of its time."""


def read_bytes(path: str) -> bytes:
    with open(path, "rb", buffering=0) as file:
        return file.readall()
