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


def command_lines(width: int, program: str, *arguments: str) -> list[str]:
    """The same, indented, and continued on further lines where `sh` allows it."""
    if sys.platform == "win32":
        return [f"  {command_line(program, *arguments)}"]
    lines = [f"  {shlex.quote(program)}"]
    for word in map(shlex.quote, arguments):
        if len(f"{lines[-1]} {word} \\") > width:
            lines[-1:] = [f"{lines[-1]} \\", "   "]
        lines[-1] += f" {word}"
    return lines
