"""Where rank 0's hub listens, and how the other ranks learn of it."""

import contextlib
import errno
import hashlib
import importlib
import importlib.util
import ipaddress
import json
import os
import secrets
import socket
import tempfile
import time
from dataclasses import dataclass, replace
from pathlib import Path

import psutil

from te_cgemm._src.config import environment
from te_cgemm._src.config.environment import Variable
from te_cgemm._src.config.errors import JobError, UsageError
from te_cgemm._src.launch.output import say
from te_cgemm._src.launch.placement import Address, Placement
from te_cgemm._src.launch.wire import GREETING, encode

_ON_KUBERNETES = {"KUBERNETES_SERVICE_HOST", "JOB_COMPLETION_INDEX", Variable.JAX_COORDINATOR}


@dataclass(frozen=True)
class Meeting:
    """Either the hub's address and the job's token, or the file in which rank 0 leaves them."""

    host: str = ""
    port: int = 0
    token: str = ""
    file: str = ""

    def resolved(self) -> "Meeting | None":
        """Return the meeting with the hub's address, or None while the file is missing, invalid or another user's."""
        if not self.file:
            return self
        try:
            with open(self.file, encoding="utf-8") as stream:
                if os.fstat(stream.fileno()).st_uid == os.getuid():
                    return Meeting(**json.load(stream))
        except (OSError, ValueError, TypeError):
            pass
        return None


def arrange(placement: Placement) -> tuple[Meeting, socket.socket | None]:
    """Return how to reach the hub and, on rank 0, the socket that it listens on."""
    if placement.address is None and placement.one_host:
        return _through_a_file(placement)
    is_mpi = placement.launcher in ("Open MPI", "MPICH")
    if is_mpi and (placement.address is None or placement.address_is_a_guess) and importlib.util.find_spec("mpi4py"):
        return _through_mpi(placement)
    if placement.address is None:
        raise UsageError(
            f"{placement.launcher} does not say where rank 0 runs. Pass --coordinator-address HOST:PORT with rank 0's "
            "host, or set TE_CGEMM_COORDINATOR_ADDRESS on all ranks, or install mpi4py."
        )
    address = placement.address
    ip = resolve(address)
    meeting = Meeting(address.host, address.port, placement.job)
    if placement.rank > 0:
        return meeting, None
    # Many distributions resolve a host's own name to loopback, where other hosts cannot reach it.
    everywhere = not ip or (placement.one_host is False and is_loopback(ip))
    try:
        return meeting, _listen("" if everywhere else ip, address.port)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            _warn_the_port_holder(meeting, placement)
            raise JobError(f"Rank 0 cannot listen on {address}: the port is taken. Choose another port.") from None
        raise UsageError(
            f"Rank 0 cannot listen on {address}: {error.strerror}. Pass --coordinator-address with rank 0's own host."
        ) from None


def resolve(address: Address) -> str:
    """Return the host's IP address, or "" for a name that may yet appear, as a pod's does some time after it starts."""
    try:
        found = socket.getaddrinfo(address.host, address.port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        if isinstance(error, OSError) and _ON_KUBERNETES & environment.whole().keys():
            say(f"The coordinator's host {address.host!r} is not known yet. The ranks wait for it to appear.")
            return ""
        raise UsageError(f"The coordinator's host {address.host!r} is unknown ({error}). Give rank 0's host.") from None
    *_, socket_address = min(found, key=lambda entry: entry[0] != socket.AF_INET)  # IPv4 is preferred.
    return str(socket_address[0])


def loopback() -> str:
    with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", 0)):
        return "127.0.0.1"
    return "::1"


def is_loopback(ip: str) -> bool:
    return ipaddress.ip_address(ip).is_loopback


def reserve_port(host: str) -> socket.socket:
    """Hold a free port for JAX's coordinator, which would share one with another job's without complaint."""
    holder = socket.socket(family(host))
    holder.bind((host, 0))
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
    return holder


def _through_a_file(placement: Placement) -> tuple[Meeting, socket.socket | None]:
    digest = hashlib.sha256(f"{socket.gethostname()}/{placement.launcher}/{placement.job}".encode()).hexdigest()[:20]
    path = Path(Variable.JOB_DIR.read() or tempfile.gettempdir(), f"te_cgemm-{os.getuid()}-{digest}")
    if placement.rank > 0:
        return Meeting(file=str(path)), None
    listener = _listen(loopback(), 0)
    with tempfile.NamedTemporaryFile("w", dir=path.parent, prefix=path.name, delete=False, encoding="utf-8") as draft:
        json.dump({"host": loopback(), "port": listener.getsockname()[1], "token": secrets.token_hex(16)}, draft)
    os.replace(draft.name, path)
    return Meeting(file=str(path)), listener


def _through_mpi(placement: Placement) -> tuple[Meeting, socket.socket | None]:
    world = importlib.import_module("mpi4py.MPI").COMM_WORLD
    if world.size != placement.size:
        raise UsageError(f"mpi4py is built for another MPI than {placement.launcher}. Pass --coordinator-address.")
    listener = _listen("", 0) if placement.rank == 0 else None
    meeting = listener and Meeting(socket.gethostname(), listener.getsockname()[1], secrets.token_hex(16))
    meeting = world.bcast(meeting)
    host = loopback() if listener else resolve(Address(meeting.host, meeting.port))
    return replace(meeting, host=host), listener


def _listen(host: str, port: int) -> socket.socket:
    dual_stack = not host and socket.has_dualstack_ipv6()
    address_family = family("::" if dual_stack else host)
    return socket.create_server((host, port), family=address_family, backlog=4096, dualstack_ipv6=dual_stack)


def _warn_the_port_holder(meeting: Meeting, placement: Placement) -> None:
    """Greet another job's hub on this port as a second rank 0, because this job's other ranks may be joining it."""
    with contextlib.suppress(OSError), socket.create_connection((meeting.host, meeting.port), timeout=1) as holder:
        if GREETING.encode() in holder.recv(1024):
            age = time.time() - psutil.Process().create_time()
            holder.sendall(encode("hello", token=meeting.token, age=age, rank=0, size=placement.size, displaced=True))


def family(host: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in host else socket.AF_INET
