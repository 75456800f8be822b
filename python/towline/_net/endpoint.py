"""How clients and workers find a coordinator, and who they say they are."""

from __future__ import annotations

import dataclasses
import os
import re
import stat
from typing import TypedDict, Unpack

from towline.errors import InvalidArgumentError, NotFoundError

DEFAULT_ADDRESS = "127.0.0.1:7420"
DEFAULT_NAMESPACE = "default"
SYSTEM_ROOTS = "system"

_MAX_TOKEN_BYTES = 4096
_MAX_SETTINGS_BYTES = 1 << 20


class EndpointOptions(TypedDict, total=False):
    """What is missing comes from the file `join` if that is given.

    Otherwise it comes from its variable, such as $TOWLINE_TLS_CA, or else from the file
    $TOWLINE_JOIN, or else has its default. Files are read anew at every connection.
    """

    namespace: str | None
    token: str | None
    # Default: the one that `towline serve` makes, which leaves this machine only under TLS.
    token_file: str | os.PathLike[str] | None
    join: str | os.PathLike[str] | None  # From `towline serve --tls-auto`: address, trust, token.
    tls_ca: str | os.PathLike[str] | None  # Turns TLS on: the authorities to trust, or "system".
    tls_name: str | None  # The name in the coordinator's certificate. Default: its host.
    tls_cert: str | os.PathLike[str] | None  # For a coordinator that wants a client certificate.
    tls_key: str | os.PathLike[str] | None


@dataclasses.dataclass(frozen=True)
class Endpoint:
    """Make one with `resolve`. What is not set, or is left to the join file, is empty."""

    address: str
    namespace: str
    token: str = dataclasses.field(repr=False)
    token_file: str
    join: str
    tls_ca: str
    tls_name: str
    tls_cert: str
    tls_key: str

    @classmethod
    def resolve(cls, address: str | None = None, **options: Unpack[EndpointOptions]) -> Endpoint:
        """Takes what is missing from the environment, or else from the defaults. It reads no file.

        `address` is "HOST:PORT" or "unix:PATH", or several with commas between.
        """
        given: dict[str, object] = {"address": address, **options}
        settings = {field.name: _text(given.get(field.name)) for field in dataclasses.fields(cls)}
        _fill_from_environment(settings)
        if settings["address"] or not settings["join"]:
            settings["address"] = ",".join(split_addresses(settings["address"] or DEFAULT_ADDRESS))
        settings["namespace"] = settings["namespace"] or DEFAULT_NAMESPACE
        _check(settings)
        # The process may change its folder before it connects again.
        for name in ("token_file", "join", "tls_ca", "tls_cert", "tls_key"):
            if settings[name] and (name, settings[name]) != ("tls_ca", SYSTEM_ROOTS):
                settings[name] = os.path.abspath(settings[name])
        return cls(**settings)

    def find_token(self) -> str:
        """The token, or "" if there is none apart from the join file's."""
        if self.token:
            return clean_token(self.token, "the token setting")
        if self.join and not self.token_file:
            return ""
        path = self.token_file or default_token_file()
        if not self.token_file and not os.access(path, os.R_OK):
            return ""
        return clean_token(read_settings(path, "token file"), f"the token file {path}")


def split_addresses(addresses: str) -> tuple[str, ...]:
    return tuple(_check_address(part.strip()) for part in addresses.split(","))


def read_settings(path: str, what: str) -> str:
    """A file of ASCII settings, without a byte-order mark or white space around its lines."""
    try:
        # Opening a named pipe would otherwise wait for a writer.
        with open(path, "rb", opener=lambda at, flags: os.open(at, flags | os.O_NONBLOCK)) as file:
            info = os.fstat(file.fileno())
            if not stat.S_ISREG(info.st_mode) or info.st_size > _MAX_SETTINGS_BYTES:
                raise InvalidArgumentError(f"the {what} {path} is not a file of at most 1 MiB")
            data = file.read()
    except OSError as error:
        raise NotFoundError(f"cannot read the {what} {path}: {error.strerror}") from None
    encoding = "utf-16" if data.startswith((b"\xff\xfe", b"\xfe\xff")) else "utf-8"
    lines = data.decode(encoding, "replace").replace("\ufeff", "").splitlines()
    return "".join(f"{line.strip()}\n" for line in lines)


def clean_token(text: str, source: str) -> str:
    token = text.removeprefix("\ufeff").strip()
    if len(token) > _MAX_TOKEN_BYTES or not re.fullmatch(r"[!-~]+", token):
        raise InvalidArgumentError(
            f"{source} must hold one token: 1 to {_MAX_TOKEN_BYTES} ASCII characters, no spaces"
        )
    return token


def _text(value: object) -> str:
    if value is None or isinstance(value, str | os.PathLike):
        return os.fspath(value or "")
    raise TypeError(f"an address, a token or a path cannot be of type {type(value).__name__}")


def _fill_from_environment(settings: dict[str, str]) -> None:
    def fill(*names: str) -> None:
        for name in names:
            settings[name] = settings[name] or os.environ.get(f"TOWLINE_{name.upper()}", "")

    joins = bool(settings["join"])
    fill("namespace")
    if not joins:
        fill("address")
        for name in ("token_file", "token"):
            if not settings["token"] and not settings["token_file"]:
                fill(name)
    # So an embedded coordinator works whatever cluster the environment names.
    if all(part.strip().startswith("unix:") for part in settings["address"].split(",")):
        return
    fill("tls_cert", "tls_key")
    if not joins:
        fill("join", "tls_ca", "tls_name")


def _check(settings: dict[str, str]) -> None:
    if not re.fullmatch(r"[A-Za-z0-9._-]{1,64}", settings["namespace"]):
        raise InvalidArgumentError(
            "a namespace is 1 to 64 letters, digits, dots, dashes, underscores"
        )
    if bool(settings["tls_cert"]) != bool(settings["tls_key"]):
        raise InvalidArgumentError("give both `tls_cert` and `tls_key`, or neither")
    if (settings["tls_cert"] or settings["tls_name"]) and not (
        settings["tls_ca"] or settings["join"]
    ):
        raise InvalidArgumentError("`tls_cert` and `tls_name` need `tls_ca` or `join`")
    # Messages name the file, so they would show the token.
    if "-----BEGIN" in settings["join"] + settings["tls_key"]:
        raise InvalidArgumentError("`join` and `tls_key` take a file's path, not its content")


def _check_address(address: str) -> str:
    if address.startswith("unix:") and address != "unix:":
        return address
    match = re.fullmatch(r"[^/]+:([0-9]{1,5})", address)
    if not match or not 0 < int(match[1]) < 65536:
        raise InvalidArgumentError(f"the address `{address}` is neither HOST:PORT nor unix:PATH")
    return address


def default_token_file() -> str:
    if config := os.environ.get("XDG_CONFIG_HOME"):
        return f"{config}/towline/token"
    home = os.environ.get("HOME")
    return f"{home}/.config/towline/token" if home else ""
