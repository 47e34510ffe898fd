"""The messages between ranks, watchdogs and the hub: one JSON object a line, with a `type`."""

import asyncio
import json
from dataclasses import dataclass
from typing import Any

Message = dict[str, Any]
GREETING = "te_cgemm hub 1"
PING_INTERVAL_S = 1.0
SILENCE_LIMIT_S = 20.0  # Also how long a rank may stay stopped.
VANISHED = "was killed, or crashed, without a word."
LINE_LIMIT = 1 << 22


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
        """None if the other end has closed, stays silent, or speaks something else."""
        try:
            message = json.loads(await asyncio.wait_for(self.reader.readline(), timeout))
        except (OSError, ValueError):
            return None
        return message if isinstance(message, dict) and "type" in message else None

    async def ping_forever(self) -> None:
        while not self.writer.is_closing():
            self.send("ping")
            await asyncio.sleep(PING_INTERVAL_S)
