"""gRPC tells its caller that TLS failed, but not why. The standard library can."""

from __future__ import annotations

import re
import socket
import ssl

from towline._net.route import Route
from towline.errors import InvalidArgumentError

_PROBE_SECONDS = 2.0

# OpenSSL's verdicts on a certificate.
_NOT_YET_VALID = 9
_EXPIRED = 10
_WRONG_NAME = (62, 64)

# What OpenSSL makes of a peer that sends something other than TLS, by its version.
_NOT_TLS = ("WRONG_VERSION_NUMBER", "RECORD_LAYER_FAILURE", "PACKET_LENGTH_TOO_LONG")


def make_context(route: Route) -> ssl.SSLContext:
    """Raises InvalidArgumentError for files that gRPC could not use either.

    A route without TLS trusts nobody, so any certificate ends its handshake.
    """
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.set_alpn_protocols(["h2"])
    if route.roots_source:
        try:
            context.load_verify_locations(cadata=re.sub(r"[^\0-\x7f]", "", route.roots_pem))
        except (ssl.SSLError, ValueError):
            raise InvalidArgumentError(
                f"{route.roots_source} has no certificate in PEM form, or one that is cut short"
            ) from None
    if all(route.client_paths):
        _load_client_certificate(context, route)
    return context


def explain(route: Route, address: str) -> str:
    """Shakes hands once more. Returns what is wrong and the remedy, or "" if TLS is not to blame.

    It sends no token.
    """
    host, _, port = address.rpartition(":")
    host = host.strip("[]")
    name = route.tls_name or host
    try:
        with (
            socket.create_connection((host, int(port)), _PROBE_SECONDS) as plain,
            make_context(route).wrap_socket(plain, server_hostname=name) as secure,
        ):
            return "" if _begins_to_speak(secure) else _explain_refusal(route)
    except ssl.SSLCertVerificationError as error:
        return _explain_verdict(error, route, name)
    except ssl.SSLError as error:
        if route.uses_tls(address) and error.reason in _NOT_TLS:
            return (
                "it does not speak TLS; start it with --tls-auto or --tls-cert, or connect without "
                "`join` and `tls_ca`"
            )
    except (OSError, ValueError):
        pass
    return ""


def _load_client_certificate(context: ssl.SSLContext, route: Route) -> None:
    certificate, key = route.client_paths
    if "ENCRYPTED" in route.key_pem:
        raise InvalidArgumentError(f"the key {key} has a passphrase; remove it with `openssl pkey`")
    try:
        context.load_cert_chain(certificate, key, password="")
    except OSError as error:
        mismatch = getattr(error, "reason", "") in (
            "KEY_VALUES_MISMATCH",
            "NO_CERTIFICATE_ASSIGNED",
        )
        raise InvalidArgumentError(
            f"the key {key} does not match the first certificate in {certificate}"
            if mismatch
            else f"{certificate} and {key} must be a whole certificate and key in plain PEM form"
        ) from None


def _begins_to_speak(connection: ssl.SSLSocket) -> bool:
    try:
        return bool(connection.recv(1))
    except (ssl.SSLError, ConnectionError):
        return False


def _explain_refusal(route: Route) -> str:
    if route.chain_pem:
        return (
            "it refuses the client certificate, which its --tls-client-ca must have signed, and "
            "which must not have expired"
        )
    return "it hangs up as one that wants a client certificate; give `tls_cert` and `tls_key`"


def _explain_verdict(error: ssl.SSLCertVerificationError, route: Route, name: str) -> str:
    if not route.roots_source:
        return "it speaks TLS; give `join` or `tls_ca`"
    if error.verify_code == _EXPIRED:
        return "its certificate, or its authority's, has expired; renew it, or check this clock"
    if error.verify_code == _NOT_YET_VALID:
        return "its certificate is not valid yet; check this machine's clock"
    if error.verify_code in _WRONG_NAME:
        return (
            f"its certificate is not for the name `{name}`; use a name that it has, as the address "
            "or as `tls_name`"
        )
    return (
        f"its certificate is not signed by an authority in {route.roots_source} "
        f"({error.verify_message})"
    )
