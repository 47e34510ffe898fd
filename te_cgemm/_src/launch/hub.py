"""The hub admits the ranks of one job, and turns what their watchdogs report into one verdict."""

import asyncio
import socket
from typing import Any

from te_cgemm._src.config.errors import BROKEN, USAGE, UsageError
from te_cgemm._src.hardware import gpus
from te_cgemm._src.launch.rendezvous import is_loopback
from te_cgemm._src.launch.wire import GREETING, LINE_LIMIT, VANISHED, Link, Message

# After an exception, peers get this long to report the death that caused it.
_BLAME_S = 1.0
# Jobs without a token wait this long for a second claim to a rank, the only sign of two jobs on one port.
_SETTLE_S = 1.0
_HELLO_LIMIT_S = 20.0


class Hub:
    def __init__(self, size: int, token: str, coordinator_port: int, stop_timeout: float) -> None:
        self.size = size
        self.token = token
        self.coordinator_port = coordinator_port
        self.stop_timeout = stop_timeout  # The seconds for which a rank may be stopped while others run.
        self.links: dict[int, Link] = {}
        self.hellos: dict[int, Message] = {}
        self.started_at: float | None = None
        self.left: dict[int, bool] = {}  # True for a rank that left by itself, and so will come to JAX's barrier.
        self.departed: list[int] = []  # They exited without waiting, and with a status that only their launcher knows.
        self.stopped: dict[int, tuple[float, float]] = {}  # A rank's seconds stopped, and the time of its last report.
        self.faults: list[Message] = []
        self.stacks: dict[int, str] = {}
        self.verdict: Message | None = None
        self.is_over = False  # The ranks are released, and their watchdogs will hang up.
        self.loop = asyncio.get_running_loop()

    async def serve(self, listener: socket.socket) -> None:
        self.server = await asyncio.start_server(self._attend, sock=listener, limit=LINE_LIMIT, backlog=4096)

    async def _attend(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        link = Link(reader, writer)
        link.keep_alive()
        link.send(GREETING)
        hello = await link.receive(_HELLO_LIMIT_S)
        if hello is None or hello["type"] != "hello" or not self._admit(link, hello):
            return writer.close()
        while message := await link.receive():
            self._hear(hello["rank"], message)
        return self._fault(hello["rank"], "died", "was killed or stopped, or its host is unreachable.")

    def _admit(self, link: Link, hello: Message) -> bool:
        rank = hello["rank"]
        if hello["token"] != self.token or (self.started_at is not None and not self._could_belong(hello)):
            link.send("refused")
            return False
        if self.verdict:
            link.send("verdict", **self.verdict)
            return False
        if rank in self.links or hello.get("displaced") or hello["size"] != self.size:
            problem = f"Two processes claim to be rank {rank}"
            if hello["size"] != self.size:
                problem = f"Rank {rank} expects {hello['size']} processes and rank 0 expects {self.size}"
            remedy = "Check --process-id and --num-processes, and give each job a port of its own."
            self._decide(None, f"{problem}. {remedy}")
            return self._admit(link, hello)  # There is a verdict now, which the newcomer gets too.
        self.links[rank] = link
        self.hellos[rank] = hello
        if len(self.links) == self.size:
            self.loop.call_later(0 if self.token else _SETTLE_S, self._start)
        return True

    def _could_belong(self, hello: Message) -> bool:
        """Return whether a latecomer may be its rank's rightful owner, because it was running when the job formed."""
        return not self.token and self.started_at is not None and hello["age"] > self.loop.time() - self.started_at

    def _start(self) -> None:
        hellos = [self.hellos[rank] for rank in range(self.size)]
        for rank, hello in enumerate(hellos):
            ours = hellos[0]["agreed"]
            theirs = hello["agreed"]
            name = next((name for name in ours | theirs if ours.get(name) != theirs.get(name)), None)
            if name:
                difference = f"{name} is {theirs.get(name)!r} on rank {rank} but {ours.get(name)!r} on rank 0"
                return self._decide(None, f"The ranks differ: {difference}. Start them all alike.", USAGE)
        claims = [gpus.Claim(**hello["claim"]) for hello in hellos]
        has_gpus = any(claim.visible for claim in claims)
        try:
            devices = gpus.assign(claims) if has_gpus else [claim.ids for claim in claims]
        except UsageError as error:
            return self._decide(None, str(error), USAGE)
        if self.verdict:
            return None
        self.started_at = self.loop.time()
        host = min((link.ip("sockname") for link in self.links.values()), key=is_loopback)
        peers = [self.links[rank].ip("peername") for rank in range(self.size)]
        addresses = [host if is_loopback(peer) else peer for peer in peers]
        for rank, link in self.links.items():
            link.send("start", host=host, port=self.coordinator_port, addresses=addresses, device_ids=devices[rank])
        return None

    def _hear(self, rank: int, message: Message) -> None:
        match message.pop("type"):
            case "stack":
                self.stacks[rank] = message["text"]
            case "fault":
                self._fault(rank, **message)
            case "leaving":
                self.left.setdefault(rank, message["orderly"])
                self._release_if_all_left()
            case "departing":
                self.departed.append(rank)
                self.links[rank].send("release", orderly=True)
            case "continued":
                self.stopped.pop(rank, None)
            case "stopped":
                # Time counts only while another rank runs, and while this process does.
                now = self.loop.time()
                seconds, last_heard = self.stopped.get(rank, (0, now))
                is_suspension = len(self.stopped.keys() | self.departed) == self.size
                total = 0 if is_suspension else seconds + min(now - last_heard, 1)
                self.stopped[rank] = (total, now)
                if seconds > self.stop_timeout:
                    self._fault(rank, "died", f"was stopped by a signal, and not continued in {self.stop_timeout:g} s.")

    def _fault(self, rank: int, kind: str, text: str, status: int = BROKEN) -> None:
        if rank in self.departed or self.is_over:
            return
        self.faults.append({"rank": rank, "kind": kind, "text": text, "status": status})
        if kind == "timeout":
            self._broadcast("show_stack")
        elif kind == "died":
            self.left[rank] = False
        self.loop.call_later(0 if kind == "died" else _BLAME_S, self._judge)
        self._release_if_all_left()

    def _release_if_all_left(self) -> None:
        if len(self.left) == self.size and self.faults:
            self._judge()
        if len(self.left) == (len(self.links) if self.verdict else self.size):
            self.is_over = True
            self._broadcast("release", orderly=all(self.left.values()))

    def _judge(self) -> None:
        # A death makes its peers raise, and their reports can come first.
        fault = min(self.faults, key=lambda fault: fault["kind"] != "died")
        text = f"Rank {fault['rank']} {fault['text']}"
        missing = [str(rank) for rank in range(self.size) if rank not in self.links]
        if fault["kind"] != "timeout" and self.departed:
            self._decide(self.departed[0], f"Rank {self.departed[0]} exited early. Later: {text}", gone=True)
        elif fault["kind"] != "timeout":
            self._decide(fault["rank"], text, fault["status"], gone=fault["text"] == VANISHED)
        elif missing:
            noun = "ranks" if len(missing) > 1 else "rank"
            who = f"{noun} {', '.join(missing)} of {self.size}"
            self._decide(None, f"{fault['text']}: {who} never joined. Start every rank, or raise --timeout.")
        else:
            stacks = [f"Stack of rank {rank}:\n{self.stacks.get(rank) or '  no answer'}" for rank in range(self.size)]
            self._decide(None, "\n".join([f"{fault['text']}. Raise --timeout if it is only slow.", *stacks]))

    def _decide(self, rank: int | None, message: str, status: int = BROKEN, gone: bool = False) -> None:
        """Broadcast the first verdict. `gone` says that the rank's process has exited, so its launcher knows more."""
        if not self.verdict:
            self.verdict = {"rank": rank, "message": message, "status": status, "gone": gone}
            self._broadcast("verdict", **self.verdict)
            if self.started_at is not None:
                self.server.close()  # A restarted job needs the port.

    def _broadcast(self, kind: str, **fields: Any) -> None:
        for link in self.links.values():
            link.send(kind, **fields)
