"""How clients and workers find a coordinator, and who they say they are."""

from __future__ import annotations

import dataclasses
import os
import re

from towline.errors import InvalidArgumentError, NotFoundError

DEFAULT_ADDRESS = "127.0.0.1:7420"
DEFAULT_NAMESPACE = "default"

_MAX_TOKEN_BYTES = 4096


@dataclasses.dataclass(frozen=True)
class Endpoint:
    """Make one with `resolve`."""

    addresses: tuple[str, ...]
    namespace: str
    token: str = dataclasses.field(repr=False)
    token_file: str

    @classmethod
    def resolve(
        cls,
        address: str | None = None,
        *,
        namespace: str | None = None,
        token: str | None = None,
        token_file: str | os.PathLike[str] | None = None,
    ) -> Endpoint:
        """Takes what is missing from the environment, or else from the defaults.

        `address` is "HOST:PORT" or "unix:PATH", or several with commas between. The token is the
        first of: `token`, the content of `token_file`, of $TOWLINE_TOKEN_FILE, $TOWLINE_TOKEN, the
        content of the file that `towline serve` makes, none.
        """
        address = address or os.environ.get("TOWLINE_ADDRESS") or DEFAULT_ADDRESS
        addresses = tuple(_check_address(part.strip()) for part in address.split(","))
        namespace = namespace or os.environ.get("TOWLINE_NAMESPACE") or DEFAULT_NAMESPACE
        if not re.fullmatch(r"[A-Za-z0-9._-]{1,64}", namespace):
            raise InvalidArgumentError(
                "a namespace is 1 to 64 letters, digits, dots, dashes, underscores"
            )
        if not token and not token_file:
            token_file = os.environ.get("TOWLINE_TOKEN_FILE")
            token = None if token_file else os.environ.get("TOWLINE_TOKEN")
        return cls(addresses, namespace, token or "", os.fspath(token_file or ""))

    @property
    def address(self) -> str:
        return ",".join(self.addresses)

    def find_token(self) -> str:
        """The token, or "" if there is none. A file is read anew each time."""
        if self.token:
            return _clean_token(os.fsencode(self.token), "the token setting")
        path = self.token_file or _default_token_file()
        try:
            with open(path, "rb") as file:
                return _clean_token(file.read(2 * _MAX_TOKEN_BYTES), f"the token file {path}")
        except OSError as error:
            if not self.token_file and isinstance(error, FileNotFoundError | PermissionError):
                return ""
            raise NotFoundError(f"cannot read the token file {path}: {error.strerror}") from None

    def metadata(self) -> tuple[tuple[str, str], ...]:
        """What every call carries."""
        token = self.find_token()
        authorization = (("authorization", f"Bearer {token}"),) if token else ()
        return (*authorization, ("towline-namespace", self.namespace))


def _check_address(address: str) -> str:
    if address.startswith("unix:") and address != "unix:":
        return address
    match = re.fullmatch(r"[^/]+:([0-9]{1,5})", address)
    if not match or not 0 < int(match[1]) < 65536:
        raise InvalidArgumentError(f"the address `{address}` is neither HOST:PORT nor unix:PATH")
    return address


def _default_token_file() -> str:
    if config := os.environ.get("XDG_CONFIG_HOME"):
        return f"{config}/towline/token"
    home = os.environ.get("HOME")
    return f"{home}/.config/towline/token" if home else ""


def _clean_token(text: bytes, source: str) -> str:
    token = text.removeprefix(b"\xef\xbb\xbf").strip()
    if len(token) > _MAX_TOKEN_BYTES or not re.fullmatch(rb"[!-~]+", token):
        raise InvalidArgumentError(
            f"{source} must hold one token: 1 to {_MAX_TOKEN_BYTES} ASCII characters, no spaces"
        )
    return token.decode()
