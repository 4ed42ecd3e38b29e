"""The `cascade` command, as a process."""

import subprocess
import sys

COMMAND = [sys.executable, "-m", "cascade"]


def run(*arguments, **options):
    return subprocess.run([*COMMAND, *map(str, arguments)], capture_output=True, text=True, check=False, **options)
