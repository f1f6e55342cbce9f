"""Names and addresses on a network that has no name server."""

import ipaddress
import socket
import zlib
from typing import Any, NamedTuple, TypeAlias

Address: TypeAlias = Any
"""As the `socket` module has it: a tuple that starts with a host and a port, or a path."""

ANY = {socket.AF_INET: "0.0.0.0", socket.AF_INET6: "::"}
LOOPBACK = {socket.AF_INET: "127.0.0.1", socket.AF_INET6: "::1"}
# Ranges that are set aside for tests. Each name but this machine's gets an address in them.
_ELSEWHERE = {
    socket.AF_INET: ipaddress.ip_network("198.18.0.0/15"),
    socket.AF_INET6: ipaddress.ip_network("2001:db8::/96"),
}


class Info(NamedTuple):
    """One answer of `getaddrinfo`."""

    family: socket.AddressFamily
    type: socket.SocketKind
    proto: int
    canonical_name: str
    address: Address

    def __hash__(self) -> int:
        """`create_server` binds in the order of a set, which must not depend on the hash seed."""
        return self.family == socket.AF_INET6


def getaddrinfo(
    host: str | bytes | None,
    port: str | bytes | int | None,
    family: int = 0,
    type: int = 0,
    proto: int = 0,
    flags: int = 0,
) -> list[Info]:
    """A name has an IPv4 address only, unless IPv6 is asked for."""
    name = host.decode("idna") if isinstance(host, bytes) else host
    if not name:
        table = ANY if flags & socket.AI_PASSIVE else LOOPBACK
        hosts = [host for each, host in table.items() if family in (0, each)]
    else:
        hosts = [_number(name, socket.AddressFamily(family), flags)]
    service = port.decode() if isinstance(port, bytes) else str(port or 0)
    number = int(service) if service.isdigit() else socket.getservbyname(service)
    kind = socket.SocketKind(type or socket.SOCK_STREAM)
    proto = proto or (socket.IPPROTO_UDP if kind == socket.SOCK_DGRAM else socket.IPPROTO_TCP)
    return [Info(family_of(each), kind, proto, "", address(each, number)) for each in hosts]


def _number(name: str, family: socket.AddressFamily, flags: int) -> str:
    try:
        number = str(ipaddress.ip_address(name))
    except ValueError:
        if flags & socket.AI_NUMERICHOST:
            raise socket.gaierror(socket.EAI_NONAME, "Name or service not known") from None
        family, name = family or socket.AF_INET, name.lower().removesuffix(".")
        if name.rpartition(".")[2] == "localhost" or name == socket.gethostname().lower():
            return LOOPBACK[family]
        return str(_ELSEWHERE[family][zlib.crc32(name.encode()) % _ELSEWHERE[family].num_addresses])
    if family not in (0, family_of(number)):
        raise socket.gaierror(socket.EAI_FAMILY, "Address family for hostname not supported")
    return number


def family_of(host: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in host else socket.AF_INET


def address(host: str, port: int) -> Address:
    return (host, port, 0, 0) if ":" in host else (host, port)


def covers(bound: str, host: str, *, dual_stack: bool) -> bool:
    """Whether a socket that is bound to one number gets what is sent to the other."""
    if bound not in ANY.values():
        return bound == host
    is_here = host in ANY.values() or ipaddress.ip_address(host).is_loopback
    return is_here and (family_of(bound) == family_of(host) or (bound == "::" and dual_stack))
