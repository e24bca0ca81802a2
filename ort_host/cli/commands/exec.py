"""`ort-host exec`."""

import os
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Sequence
from importlib.metadata import entry_points

import click

from ort_host import compat
from ort_host.errors import NoSuchFile

# Without -h, which click would find in `-mhttp.server`.
_PASS_THROUGH = {"allow_interspersed_args": False, "ignore_unknown_options": True, "help_option_names": ["--help"]}


@click.command("exec", context_settings=_PASS_THROUGH)
@click.argument("arguments", metavar="(SCRIPT | COMMAND | -m MODULE) [ARGS]...", nargs=-1, type=click.UNPROCESSED)
def command(arguments: Sequence[str]) -> None:
    """Run an onnxruntime program on ort-host.

    In it, and in the Python processes that it starts, `import onnxruntime` gives ort-host, and CPUExecutionProvider
    means the fastest providers on this processor. COMMAND is one that a package in this environment installed, such
    as pytest. The arguments and the exit status are the program's.
    """
    if not arguments:
        raise click.UsageError("Name a script, or a module after -m.")
    if not arguments[0].startswith("-"):
        arguments = [_script(arguments[0]), *arguments[1:]]
    elif not arguments[0].startswith(("-m", "-c")):
        # Some of Python's own options, such as -I, would switch the alias off in silence.
        raise click.UsageError(f"There is no option {arguments[0]}. Name a script, or a module after -m.")
    python = [sys.executable, *arguments]
    if os.name != "posix":
        sys.exit(subprocess.call(python, env=compat.environment()))
    os.execve(sys.executable, python, compat.environment())


def _script(name: str) -> str:
    """Other programs on the PATH are not run, because nothing says that the alias would reach them."""
    if os.path.exists(name):
        return name
    installed = shutil.which(name, path=sysconfig.get_path("scripts"))
    if installed and entry_points(group="console_scripts", name=name):
        return installed
    advice = " Leave it out: exec starts Python itself." if name in ("python", "python3") else ""
    raise NoSuchFile(f"{name} is neither a file nor a Python command in this environment.{advice}")
