"""Binds `HOST:PORT` addresses, and builds server credentials from the TLS settings."""

import errno
import ipaddress
import socket
import ssl
from pathlib import Path

import grpc

from spanledger_common.errors import InvalidInputError
from spanledger_server.settings import TlsSettings, split_address

LOOPBACK_ADDRESSES = ("127.0.0.1", "::1")
LISTEN_BACKLOG = 2048
FREE_PORT_ATTEMPTS = 20
_NO_IPV6_ERRNOS = (errno.EAFNOSUPPORT, errno.EADDRNOTAVAIL, errno.EPROTONOSUPPORT)


class Listener:
    """The bound sockets of one address, all on the same port.

    `localhost` binds the IPv4 loopback address and, if available, the IPv6 one. `purpose` appears in errors.
    """

    def __init__(self, purpose: str, address: str) -> None:
        self._host, port = split_address(address)
        try:
            self.sockets = _bind_sockets(self._host, port)
        except OSError as error:
            cause = "the port is in use" if error.errno == errno.EADDRINUSE else error.strerror
            raise InvalidInputError(f"cannot listen for {purpose} on {address}: {cause}") from error
        self._bound_addresses: list[tuple[str, int]] = [sock.getsockname()[:2] for sock in self.sockets]

    @property
    def addresses(self) -> list[str]:
        return [_format_address(host, port) for host, port in self._bound_addresses]

    @property
    def is_loopback(self) -> bool:
        return all(ipaddress.ip_address(host).is_loopback for host, _ in self._bound_addresses)

    def build_url(self, tls: TlsSettings) -> str:
        scheme, (_, port) = "https" if tls.certificate else "http", self._bound_addresses[0]
        return f"{scheme}://{_format_address(self._host, port)}"

    def close(self) -> None:
        for sock in self.sockets:
            sock.close()


def _format_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def _bind_sockets(host: str, port: int) -> list[socket.socket]:
    if host != "localhost":
        return [_bind_socket(host, port)]
    ipv4, ipv6 = LOOPBACK_ADDRESSES
    remaining_attempts = 1 if port else FREE_PORT_ATTEMPTS  # a free IPv4 port may be in use for IPv6
    while True:
        ipv4_socket = _bind_socket(ipv4, port)
        try:
            return [ipv4_socket, _bind_socket(ipv6, ipv4_socket.getsockname()[1])]
        except OSError as error:
            if error.errno in _NO_IPV6_ERRNOS:
                return [ipv4_socket]
            ipv4_socket.close()
            remaining_attempts -= 1
            if not remaining_attempts:
                raise


def _bind_socket(host: str, port: int) -> socket.socket:
    family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
    return socket.create_server(address, family=family, backlog=LISTEN_BACKLOG, dualstack_ipv6=host == "::")


def create_ssl_context(tls: TlsSettings) -> ssl.SSLContext | None:
    """Return the HTTP listeners' SSL context, or None without TLS.

    This also validates the TLS files for gRPC, which does not report why it rejects them.
    """
    if not tls.certificate:
        return None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        context.load_cert_chain(tls.certificate, tls.key, password="")
    except OSError as error:
        cause = "they are not a PEM certificate and its unencrypted key"
        raise InvalidInputError(
            f"cannot use tls.certificate {tls.certificate} and tls.key {tls.key}: "
            f"{cause if isinstance(error, ssl.SSLError) else error.strerror}"
        ) from error
    if tls.client_ca:
        try:
            context.load_verify_locations(tls.client_ca)
        except OSError as error:
            raise InvalidInputError(f"cannot use tls.client_ca {tls.client_ca}: {error.strerror}") from error
        context.verify_mode = ssl.CERT_REQUIRED
    return context


def create_grpc_credentials(tls: TlsSettings) -> grpc.ServerCredentials | None:
    if not tls.certificate:
        return None
    return grpc.ssl_server_credentials(
        [(Path(tls.key).read_bytes(), Path(tls.certificate).read_bytes())],
        root_certificates=Path(tls.client_ca).read_bytes() if tls.client_ca else None,
        require_client_auth=bool(tls.client_ca),
    )
