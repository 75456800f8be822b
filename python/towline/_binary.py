"""Finds the `towline` program."""

import os
import shutil

# Where a wheel has the program.
PACKAGED = os.path.join(os.path.dirname(os.path.abspath(__file__)), "bin", "towline")


def find_binary() -> str:
    """Returns $TOWLINE_BINARY, else the program in this package, else the one on PATH.

    Raises:
        FileNotFoundError: There is none, or the variable names none.
    """
    if named := os.environ.get("TOWLINE_BINARY"):
        found = shutil.which(named)
        if found is None:
            raise FileNotFoundError(f"$TOWLINE_BINARY is {named!r}, which is not a program")
    else:
        found = shutil.which(PACKAGED) or shutil.which("towline")
        if found is None:
            raise FileNotFoundError(
                "the `towline` program is neither in this package nor on PATH: install the wheel "
                "that `make dist` writes, or name the program in $TOWLINE_BINARY"
            )
    return os.path.abspath(found)
