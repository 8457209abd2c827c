"""Access from other devices: the server's addresses, and a token as the first part of each path."""

import logging
import secrets
import socket
from http import HTTPStatus
from ipaddress import ip_address

import psutil
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from plantmodels.common.errors import PlantlabError
from tasks.services.endpoints import LOOPBACK_HOST

logger = logging.getLogger(__name__)

TOKEN_ALPHABET = "abcdefghjkmnpqrstuvwxyz23456789"  # without the characters that look alike
TOKEN_LENGTH = 14  # 69 bits, and short enough to type on a phone


def generate_token() -> str:
    """Return a new random token."""
    return "".join(secrets.choice(TOKEN_ALPHABET) for _ in range(TOKEN_LENGTH))


def create_listener(port: int, is_on_network: bool) -> socket.socket:
    """Listen on loopback, or on every interface. A `port` of 0 selects a free one."""
    try:
        listener = socket.create_server(("0.0.0.0" if is_on_network else LOOPBACK_HOST, port))
    except OSError as error:
        raise PlantlabError(
            f"Port {port} cannot be used ({error.strerror}); pass another to --port."
        ) from error
    # Each connection inherits it. Without it, a response waits 40 ms for a delayed ACK.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def list_network_addresses() -> dict[str, str]:
    """Return the interface of each IPv4 address that another device could reach."""
    active_interfaces = {name for name, stats in psutil.net_if_stats().items() if stats.isup}
    addresses = {
        ip_address(entry.address): interface
        for interface, entries in psutil.net_if_addrs().items()
        for entry in entries
        if interface in active_interfaces and entry.family == socket.AF_INET
    }
    return {
        str(address): interface
        for address, interface in addresses.items()
        if not (address.is_loopback or address.is_link_local)
    }


def log_network_urls(url_suffix: str) -> None:
    """Log the server's URL on each network. `url_suffix` is its port and path."""
    addresses = list_network_addresses()
    for address, interface in addresses.items():
        logger.info("On the network of %s, open http://%s%s", interface, address, url_suffix)
    if not addresses:
        logger.warning("This machine is on no IPv4 network, so no phone can reach it.")
    logger.info("Anyone who has the address can use it, and photos travel unencrypted.")


class TokenMiddleware:
    """Refuses a request, before reading its body, unless its path begins with `/<token>`."""

    def __init__(self, app: ASGIApp, token: str) -> None:
        self._app = app
        self._token = token.encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        application = self._app
        if scope["type"] != "lifespan":
            first_segment = scope["path"].removeprefix("/").partition("/")[0]
            if not secrets.compare_digest(first_segment.encode(), self._token):
                message = "Open the whole address that plantlab printed. Each start changes it."
                application = PlainTextResponse(message, HTTPStatus.FORBIDDEN)
        await application(scope, receive, send)
