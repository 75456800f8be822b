"""Finds the `towline` program."""

import os
import shutil

# Where installing the wheel puts the program: PREFIX/bin for PREFIX/lib/pythonX.Y/site-packages,
# and FOLDER/bin for pip's --target FOLDER.
_SITE = os.path.abspath(os.path.join(__file__, "../../.."))
_PREFIX = os.path.join(_SITE, "../../..") if _SITE.endswith("-packages") else _SITE
PACKAGED = os.path.join(_PREFIX, "bin", "towline")


def find_binary() -> str:
    """Returns $TOWLINE_BINARY, else the program installed with this package, else the one on PATH.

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
