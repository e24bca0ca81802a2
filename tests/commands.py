"""Calls the `ort-host` command in this process."""

import json

import onnx
from click.testing import CliRunner

from ort_host.cli import main


def call(*arguments, status=0, stdin=None):
    """An exception that the command lets out, which a user would see as a traceback, fails the test."""
    result = CliRunner().invoke(main, [*map(str, arguments)], input=stdin, catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def ask(*arguments, status=0):
    return json.loads(call(*arguments, "--json", status=status).stdout)


def refusal(*arguments, status=1):
    return call(*arguments, status=status).stderr


def saved(model, folder):
    path = folder / "model.onnx"
    onnx.save(model, path)
    return path
