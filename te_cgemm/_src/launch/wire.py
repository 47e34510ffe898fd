"""The messages between ranks, watchdogs and the hub: one JSON object a line, with a `type`."""

import asyncio
import json
import signal
import socket
from dataclasses import dataclass
from typing import Any

Message = dict[str, Any]
GREETING = "te_cgemm hub 2"
VANISHED = "was killed, or crashed, without a word."
LINE_LIMIT = 1 << 22
STACK_SIGNAL = signal.SIGXCPU if not hasattr(signal, "SIGRTMAX") else signal.SIGRTMAX - 2  # No scheduler sends it.
# A host may be silent for 20 s. Its kernel answers these probes, so a process may be suspended for any time.
_KEEPALIVE = {"TCP_KEEPIDLE": 2, "TCP_KEEPINTVL": 2, "TCP_KEEPCNT": 9, "TCP_USER_TIMEOUT": 20_000}


def encode(kind: str, /, **fields: Any) -> bytes:
    return json.dumps({"type": kind, **fields}).encode() + b"\n"


@dataclass
class Link:
    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter

    def send(self, kind: str, /, **fields: Any) -> None:
        if not self.writer.is_closing():
            self.writer.write(encode(kind, **fields))

    async def receive(self, timeout: float | None = None) -> Message | None:
        """Return the next message, or None if the other end has closed, stays silent, or speaks another protocol."""
        try:
            message = json.loads(await asyncio.wait_for(self.reader.readline(), timeout))
        except (OSError, ValueError):
            return None
        return message if isinstance(message, dict) and "type" in message else None

    def keep_alive(self) -> None:
        connection = self.writer.get_extra_info("socket")
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name in _KEEPALIVE.keys() & vars(socket):
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), _KEEPALIVE[name])

    def ip(self, end: str) -> str:
        """Return the IP address of "sockname" or "peername", without the prefix that a dual-stack socket gives IPv4."""
        return str(self.writer.get_extra_info(end)[0]).removeprefix("::ffff:")
