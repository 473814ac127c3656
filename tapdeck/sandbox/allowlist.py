"""An HTTP proxy that is a sandbox's only way out while an allow-list holds."""

import asyncio
import base64
import contextlib
import ipaddress
import socket
from collections.abc import Sequence
from urllib.parse import unquote, urlsplit

from tapdeck.sandbox.settings import PRIVATE_RANGES, SandboxSettings
from tapdeck.sandbox.warden.link import Channel
from tapdeck.sandbox.warden.worker import CHUNK

HOP_HEADERS = (b"connection:", b"proxy-")


def is_listed(host: str, allowed: Sequence[str]) -> bool:
    """Whether a name or an address is on the list."""
    host = host.lower().rstrip(".")
    for entry in (entry.lower().rstrip(".") for entry in allowed):
        if host == entry or (entry.startswith("*.") and host.endswith(entry[1:])):
            return True
        with contextlib.suppress(ValueError):
            if ipaddress.ip_address(host) in ipaddress.ip_network(entry, strict=False):
                return True
    return False


def is_the_hosts_own(address: str) -> bool:
    parsed = ipaddress.ip_address(address)
    parsed = getattr(parsed, "ipv4_mapped", None) or parsed
    return parsed.is_loopback or parsed.is_unspecified


def is_private(host: str) -> bool:
    """False for a name."""
    with contextlib.suppress(ValueError):
        parsed = ipaddress.ip_address(host)
        return is_listed(str(getattr(parsed, "ipv4_mapped", None) or parsed), PRIVATE_RANGES)
    return False


async def addresses_of(host: str, port: int) -> list[str]:
    found = await asyncio.get_running_loop().getaddrinfo(host, port, type=socket.SOCK_STREAM)
    return [str(socket_address[0]) for *_, socket_address in found]


async def connect(
    host: str, port: int, blocks_private: bool
) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
    """Connect to the very address that was checked, whatever the name resolves to next."""
    problem: OSError = PermissionError(f"{host} is the host's loopback")
    for address in await addresses_of(host, port):
        if blocks_private and is_private(address):
            problem = PermissionError(f"{host} has a private address")
        elif not is_the_hosts_own(address):
            try:
                return await asyncio.open_connection(address, port)
            except OSError as error:
                problem = error
    raise problem


async def serve(channel: Channel, allowed: Sequence[str], settings: SandboxSettings) -> None:
    """Serve one connection: a CONNECT tunnel, or one plain request."""
    received = b""
    while b"\r\n\r\n" not in received:
        if len(received) > CHUNK or not (data := await channel.receive()):
            return
        received += data
    head, _, body = received.partition(b"\r\n\r\n")
    first, *headers = head.split(b"\r\n")
    headers = [line for line in headers if not line.lower().startswith(HOP_HEADERS)]
    try:
        method, address, version = first.decode("ascii").split(" ")
        url = urlsplit(f"//{address}" if method == "CONNECT" else address)
        if not url.hostname or not is_listed(url.hostname, allowed):
            raise PermissionError(f"{url.hostname} is not on this task's allow-list")
        port = url.port or 80
        is_the_users = (url.hostname, port) in settings.own_servers()
        blocks_private = settings.block_private_addresses and not is_the_users
        if blocks_private and is_private(url.hostname):
            raise PermissionError(f"{url.hostname} is a private address")
        if settings.http_proxy and not is_exempt(url.hostname, settings.no_proxy):
            reader, writer = await connect_to_proxy(settings.http_proxy, headers)
        else:
            reader, writer = await connect(url.hostname, port, blocks_private)
            path = (url.path or "/") + (f"?{url.query}" if url.query else "")
            first = b"" if method == "CONNECT" else f"{method} {path} {version}".encode()
    except (OSError, ValueError) as error:
        status = "403 Forbidden" if isinstance(error, PermissionError) else "502 Bad Gateway"
        await channel.send(f"HTTP/1.1 {status}\r\nConnection: close\r\n\r\n{error}\n".encode())
        return
    with contextlib.closing(writer):
        if first:
            writer.write(b"\r\n".join([first, *headers, b"Connection: close", b"", b""]))
        else:
            await channel.send(b"HTTP/1.1 200 OK\r\n\r\n")
        writer.write(body)
        await channel.splice(reader, writer)


def is_exempt(host: str, no_proxy: str) -> bool:
    names = [name.strip(" .") for name in no_proxy.split(",")]
    return is_listed(host, [*names, *(f"*.{name}" for name in names)])


async def connect_to_proxy(
    address: str, headers: list[bytes]
) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
    url = urlsplit(address)
    if url.username:
        login = f"{unquote(url.username)}:{unquote(url.password or '')}".encode()
        headers.append(b"Proxy-Authorization: Basic " + base64.b64encode(login))
    secure = url.scheme == "https"
    return await asyncio.open_connection(
        url.hostname, url.port or (443 if secure else 80), ssl=secure or None
    )
