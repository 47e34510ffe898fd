"""Admits the ranks of one job, and turns what their watchdogs report into one verdict."""

import asyncio
import socket
from dataclasses import dataclass
from typing import Any

from te_cgemm._src.cluster import gpus
from te_cgemm._src.config.errors import BROKEN, USAGE, UsageError
from te_cgemm._src.launch.rendezvous import is_loopback
from te_cgemm._src.launch.wire import GREETING, LINE_LIMIT, SILENCE_LIMIT_S, Link, Message

# After an exception, peers get this long to finish their output or to report the death that caused it.
_GRACE_S = 1.0
# Jobs without a token wait this long for a second claim to a rank, the only sign of two jobs on one port.
_SETTLE_S = 1.0


@dataclass(frozen=True)
class Member:
    link: Link
    hello: Message


class Hub:
    def __init__(self, size: int, token: str, coordinator_port: int) -> None:
        self.size, self.token, self.coordinator_port = size, token, coordinator_port
        self.members: dict[int, Member] = {}
        self.started_at: float | None = None
        self.finished: set[int] = set()
        self.faults: list[Message] = []
        self.stacks: dict[int, str] = {}
        self.decided = False
        self.verdict: Message | None = None
        self.loop = asyncio.get_running_loop()

    async def serve(self, listener: socket.socket) -> None:
        self.server = await asyncio.start_server(self._attend, sock=listener, limit=LINE_LIMIT, backlog=4096)

    async def _attend(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        link = Link(reader, writer)
        link.send(GREETING)
        hello = await link.receive(SILENCE_LIMIT_S)
        if hello is None or hello["type"] != "hello" or not self._admit(link, hello):
            writer.close()
            return
        rank, pinging = hello["rank"], asyncio.create_task(link.ping_forever())
        while message := await link.receive(SILENCE_LIMIT_S):
            self._hear(rank, message)
        pinging.cancel()
        self._hear(
            rank, {"type": "fault", "kind": "died", "text": "was killed or stopped, or its host is unreachable."}
        )

    def _admit(self, link: Link, hello: Message) -> bool:
        rank = hello["rank"]
        if hello["token"] != self.token or (self.started_at is not None and not self._could_belong(hello)):
            link.send("refused")
            return False
        if self.verdict:
            link.send("verdict", **self.verdict)
            return False
        if rank in self.members or hello.get("displaced") or hello["size"] != self.size:
            problem = f"Two processes claim to be rank {rank}"
            if hello["size"] != self.size:
                problem = f"Rank {rank} expects {hello['size']} processes and rank 0 expects {self.size}"
            message = f"{problem}. Check --process-id and --num-processes, and give each job a port of its own."
            link.send("verdict", rank=None, message=message, status=BROKEN)
            self._decide(None, message)
            return False
        self.members[rank] = Member(link, hello)
        if len(self.members) == self.size:
            self.loop.call_later(0 if self.token else _SETTLE_S, self._start)
        return True

    def _could_belong(self, hello: Message) -> bool:
        """A latecomer that was already running when the job formed may be the rightful owner of its rank."""
        return not self.token and self.started_at is not None and hello["age"] > self.loop.time() - self.started_at

    def _start(self) -> None:
        hellos = [self.members[rank].hello for rank in range(self.size)]
        for rank, hello in enumerate(hellos):
            ours, theirs = hellos[0]["agreed"], hello["agreed"]
            if name := next((name for name in ours | theirs if ours.get(name) != theirs.get(name)), None):
                difference = f"{name} is {theirs.get(name)!r} on rank {rank} but {ours.get(name)!r} on rank 0"
                return self._decide(None, f"The ranks differ: {difference}. Start them all alike.", USAGE)
        claims = [gpus.Claim(**hello["claim"]) for hello in hellos]
        try:
            devices = gpus.assign(claims) if any(claim.visible for claim in claims) else [[]] * self.size
        except UsageError as error:
            return self._decide(None, str(error), USAGE)
        if self.decided:
            return None
        self.started_at = self.loop.time()
        reached_at = [member.link.writer.get_extra_info("sockname")[0] for member in self.members.values()]
        hub_host = min(reached_at, key=is_loopback)
        peers = [self.members[rank].link.writer.get_extra_info("peername")[0] for rank in range(self.size)]
        addresses = [hub_host if is_loopback(peer) else peer for peer in peers]
        for rank, member in self.members.items():
            member.link.send(
                "start",
                hub_host=hub_host,
                addresses=addresses,
                coordinator_port=self.coordinator_port,
                device_ids=devices[rank],
            )
        return None

    def _hear(self, rank: int, message: Message) -> None:
        match message["type"]:
            case "stack":
                self.stacks[rank] = message["text"]
            case "leaving":
                self.finished.add(rank)
                if len(self.finished) == self.size and not self.faults:
                    self.decided = True
                    self._broadcast("release")
            case "fault":
                self.faults.append(message | {"rank": rank})
                if message["kind"] == "timeout":
                    self._broadcast("show_stack")
                else:
                    self.finished.add(rank)
                self.loop.call_later(0 if message["kind"] == "died" else _GRACE_S, self._judge)
        if self.faults and len(self.finished) == self.size:
            self._judge()

    def _judge(self) -> None:
        # A death makes its peers raise, and their reports can come first.
        fault = min(self.faults, key=lambda fault: fault["kind"] != "died")
        if fault["kind"] != "timeout":
            self._decide(fault["rank"], f"Rank {fault['rank']} {fault['text']}", fault.get("status", BROKEN))
        elif missing := [str(rank) for rank in range(self.size) if rank not in self.members]:
            who = f"rank {missing[0]}" if len(missing) == 1 else f"ranks {', '.join(missing)}"
            self._decide(
                None, f"{fault['text']}: {who} of {self.size} never joined. Start every rank, or raise --timeout."
            )
        else:
            self._decide(None, f"{fault['text']}. Raise --timeout if it is only slow.\n{self._all_stacks()}")

    def _all_stacks(self) -> str:
        return "\n".join(
            f"Stack of rank {rank}:\n{self.stacks.get(rank) or '  no answer'}" for rank in range(self.size)
        )

    def _decide(self, rank: int | None, message: str, status: int = BROKEN) -> None:
        if not self.decided:
            self.decided, self.verdict = True, {"rank": rank, "message": message, "status": status}
            self._broadcast("verdict", **self.verdict)

    def _broadcast(self, kind: str, **fields: Any) -> None:
        for member in self.members.values():
            member.link.send(kind, **fields)
