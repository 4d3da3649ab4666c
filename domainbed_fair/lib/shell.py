"""Commands as the system's shell reads them."""

import re
import shlex
import subprocess
import sys


def command_line(program: str, *arguments: str) -> str:
    """For `sh`, or on Windows for `cmd.exe`, which needs a caret before each of its own characters."""
    if sys.platform != "win32":
        return shlex.join([program, *arguments])
    escaped = re.sub(r'[()%!^"<>&|]', r"^\g<0>", subprocess.list2cmdline(arguments))
    return f'"{program}" {escaped}'
