"""Addresses, and the rule that only loopback may go without TLS."""

import ipaddress
import os
import socket
import ssl
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from ..storage.files import StrPath

DEFAULT_PORT = 7420
DEFAULT_ADDRESS = f"127.0.0.1:{DEFAULT_PORT}"
LEARNER_NAME = "learner.invalid"  # In its certificate, so that it may move to any host.


@dataclass(frozen=True)
class Endpoint:
    """Where the learner listens, and the TLS settings of one end."""

    host: str
    port: int
    tls: ssl.SSLContext | None

    @classmethod
    def parse(cls, address: str, credentials: StrPath | None, role: str) -> Endpoint:
        """:param role: ``actor`` or ``learner``."""
        try:
            parts = urlsplit("//" + address.strip().removeprefix("tcp://"))
            host, port = parts.hostname, DEFAULT_PORT if parts.port is None else parts.port
            if not host or host.isdigit() or parts.path.strip("/") or parts.username:
                raise ValueError("no host")
        except (ValueError, AttributeError) as error:
            raise ValueError(
                f"An address is host:port, such as {DEFAULT_ADDRESS} or [::1]:7420, not {address!r}."
            ) from error
        if credentials is not None:
            return cls(host, port, _context(Path(credentials).expanduser(), role))
        host = "127.0.0.1" if host == "localhost" else host
        if not _is_loopback(host):
            raise ValueError(
                f"{host} is not a loopback address, so both ends need credentials. Make them with "
                f"`compressed-replay credentials FOLDER`, and pass FOLDER/{role}.pem."
            )
        return cls(host, port, None)

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    def listen(self) -> socket.socket:
        family = socket.AF_INET6 if ":" in self.host else socket.AF_INET
        return socket.create_server((self.host, self.port), family=family)

    def tls_options(self, timeout: float) -> dict[str, Any]:
        """For asyncio."""
        if self.tls is None:
            return {}
        name = {"server_hostname": LEARNER_NAME} if self.tls.check_hostname else {}
        return {"ssl": self.tls, "ssl_handshake_timeout": timeout, **name}


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:  # A name could come to mean another machine.
        return False


def _context(path: Path, role: str) -> ssl.SSLContext:
    path = path / f"{role}.pem" if path.is_dir() else path
    if not path.read_bytes().startswith(f"compressed-replay {role}".encode()):
        raise ValueError(f"{path} is not the {role}.pem that `compressed-replay credentials` writes.")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if role == "learner" else ssl.PROTOCOL_TLS_CLIENT)
    context.minimum_version, context.verify_mode = ssl.TLSVersion.TLSv1_3, ssl.CERT_REQUIRED
    try:
        context.load_cert_chain(path)
        context.load_verify_locations(os.fspath(path))
    except ssl.SSLError as error:
        raise ValueError(f"{path} is damaged: {error}.") from error
    return context
