import os
import subprocess
import sys
from collections.abc import Sequence

import click

from ort_host import compat

# Without -h, which click would find in `-mhttp.server`.
_PASS_THROUGH = {"allow_interspersed_args": False, "ignore_unknown_options": True, "help_option_names": ["--help"]}


@click.command("exec", context_settings=_PASS_THROUGH)
@click.argument("arguments", metavar="(SCRIPT | -m MODULE) [ARGS]...", nargs=-1, type=click.UNPROCESSED)
def command(arguments: Sequence[str]) -> None:
    """Run a Python program with ort-host in the place of onnxruntime.

    In it, and in the Python processes that it starts, `import onnxruntime` gives ort-host, and CPUExecutionProvider
    means the fastest providers on this processor. The arguments and the exit status are those of `python`.
    """
    if not arguments:
        raise click.UsageError("Name a script, or a module after -m.")
    if not arguments[0].startswith("-"):
        os.stat(arguments[0])
    elif not arguments[0].startswith(("-m", "-c")):
        # Some of Python's own options, such as -I, would switch the alias off in silence.
        raise click.UsageError(f"There is no option {arguments[0]}. Name a script, or a module after -m.")
    python = [sys.executable, *arguments]
    if os.name != "posix":
        sys.exit(subprocess.call(python, env=compat.environment()))
    os.execve(sys.executable, python, compat.environment())
