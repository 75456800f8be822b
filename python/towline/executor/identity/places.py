"""Finds the files that strings name, and the names that they keep when the checkout moves."""

from __future__ import annotations

import contextlib
import itertools
import os
import re
import tempfile
from collections.abc import Collection, Container, Iterable, Iterator

from towline.executor.identity.files import MARK, is_settled, matches, signature_of
from towline.executor.identity.leads import MAIN
from towline.executor.identity.origins import is_installed, namespace_of

MAX_PATHS = 512  # Of one function or value.
MAX_PATH_CHARACTERS = 4096

_MAX_LISTED = 50_000
_WORTH_A_LISTING = 1000  # Strings to look up.
_CHECKOUT_SIGNS = (".git", ".hg", "pyproject.toml", "setup.py")
_NOT_FILES = ("/dev/", "/proc/", "/sys/")
_SPECIAL_NAMES = frozenset({"", ".", "..", "~"})

# A wildcard or a template stands for files in its folder: "data/*.csv", or the "data/part_" of an
# f-string.
_PATTERN = re.compile(r"([^*?{%]+)/(?:[^/]*[*?{%]|[^/]*[-_]$)")

# Such a wildcard also stands for what it matches, since its folder may not be watched.
_WILDCARD = re.compile(r"(?=.*\*)(?=.*\w)[\w*?/.~\[\]-]+")


class _AnyName:
    def __contains__(self, name: object) -> bool:
        return True


class Places:
    """The *checkout* is the project around the script, or else the script's folder.

    Attributes:
        script: Its path, or "" if there is none, as in a notebook.
    """

    def __init__(self) -> None:
        script = namespace_of(MAIN).get("__file__")
        is_own = isinstance(script, str) and os.path.isfile(script) and not is_installed(script)
        self.script = os.path.abspath(str(script)) if is_own else ""
        folder = os.path.dirname(self.script) or _working_folder()
        self._common = (os.path.expanduser("~"), tempfile.gettempdir())
        self._homes = (folder, self._checkout_of(folder))
        real = os.path.dirname(os.path.realpath(self.script)) if is_own else folder
        # Each spelling of the script's folder and of the checkout, and how far above the script.
        self._prefixes = {folder: 0, real: 0}
        for start in folder, real:
            checkout = self._checkout_of(start)
            self._prefixes[checkout] = start.count("/") - checkout.count("/")
        self._prefixes.pop("/", None)
        self._encoded = [prefix.encode(errors="surrogatepass") for prefix in self._prefixes]
        self._listed: tuple[object, Container[str]] = (None, ())

    def may_be_in(self, data: bytes) -> bool:
        """False if none of the strings that are marshalled there needs `relocate`."""
        return b"/" in data and any(prefix in data for prefix in self._encoded)

    def relocate(self, text: str) -> str | list[object]:
        """Returns what stands for a string wherever the checkout is."""
        if prefix := self._prefix_of(text):
            return [self._prefixes[prefix], text[len(prefix) :]]
        return text

    def first_names(self, lookups: int) -> Container[str]:
        """A string names no file unless its start, up to a slash, is among these."""
        try:
            folders = self.bases()
            statuses = [os.stat(folder) for folder in folders]
        except OSError:
            return _AnyName()
        key = [signature_of(status) for status in statuses]
        if key == self._listed[0]:
            return self._listed[1]
        lasts = all(map(is_settled, statuses))
        names = _list(folders) if lasts or lookups >= _WORTH_A_LISTING else _AnyName()
        self._listed = (key if lasts else None, names)
        return names

    def naming_files(self, texts: Collection[str]) -> list[str]:
        """Picks from a mass of data. It stops soon after the limit."""
        names = self.first_names(len(texts))
        likely = {text for text in texts if text.partition("/")[0] in names and text.strip("./")}
        found = (text for text in likely if self.find([text], names))
        return list(itertools.islice(found, MAX_PATHS + 1))

    def find(self, texts: Iterable[str], names: Container[str]) -> list[str]:
        """Returns the paths of what exists. `names` is from `first_names`."""
        likely = [text for text in texts if text.partition("/")[0] in names or "*" in text]
        return self.find_in(self.bases(), likely) if likely else []

    def find_in(self, folders: Collection[str], texts: Iterable[str]) -> list[str]:
        paths = []
        for text in texts:
            if 0 < len(text) <= MAX_PATH_CHARACTERS:
                found = [*filter(_exists, self._spellings(folders, text))]
                if not found and "/" in text and (pattern := _PATTERN.match(text)):
                    found += filter(_exists, self._spellings(folders, pattern[1]))
                if "*" in text and _WILDCARD.fullmatch(text):
                    wildcards = self._spellings(folders, text)
                    found += [path for path in wildcards if "**" in text or any(matches(path))]
                paths += found
        return paths

    def locate(self, path: str) -> list[str]:
        """For what is known to be a path. It has a place even if no file is there."""
        if "\0" in path:
            return []
        bases = self.bases()
        return list({*self._spellings(bases[:1], path), *self.find_in(bases, [path])})

    def is_common(self, path: str, code: Iterable[str]) -> bool:
        """Whether that is or holds some of that code, or is a folder that all programs write to."""
        path = os.path.normpath(path)
        if path in self._common or path == _working_folder():
            return True
        known = itertools.chain(code, self._prefixes, [self.script])
        return any(f"{file}/".startswith(f"{path}/") for file in known)

    def _spellings(self, folders: Collection[str], text: str) -> Iterator[str]:
        if text.startswith("~/"):
            text = os.path.expanduser(text)
        if not text.startswith("/"):
            yield from (folder.rstrip("/") + MARK + text for folder in folders)
        elif prefix := self._prefix_of(text):
            yield prefix + MARK + text[len(prefix) + 1 :]
        elif text.strip("./") and (text.startswith("/dev/shm/") or not text.startswith(_NOT_FILES)):
            yield re.sub(r"(/\.)+/", "/", text)

    def _prefix_of(self, text: str) -> str | None:
        if text.startswith("/"):
            for prefix in self._prefixes:
                if text.startswith(prefix) and text[len(prefix) : len(prefix) + 1] in ("", "/"):
                    return prefix
        return None

    def bases(self) -> list[str]:
        """The folders that a relative path is likely to be meant for."""
        return list(dict.fromkeys((_working_folder(), *self._homes)))

    def _checkout_of(self, folder: str) -> str:
        above = folder
        while above != "/" and above not in self._common:
            if any(os.path.exists(os.path.join(above, sign)) for sign in _CHECKOUT_SIGNS):
                return above
            above = os.path.dirname(above)
        return folder


def _working_folder() -> str:
    try:
        return os.getcwd()
    except OSError:  # It was removed.
        return "/"


def _exists(path: str) -> bool:
    try:
        return os.access(path, os.F_OK)
    except ValueError:  # No file can have such a name.
        return False


def _list(folders: Iterable[str]) -> Container[str]:
    names = set(_SPECIAL_NAMES)
    with contextlib.suppress(OSError):
        for folder in folders:
            with os.scandir(folder) as entries:
                names.update(entry.name for entry in itertools.islice(entries, _MAX_LISTED))
        if len(names) < _MAX_LISTED:
            return names
    return _AnyName()
