"""The process beside each rank. It tells the hub how the rank fares, and ends the rank when the job has failed."""

import asyncio
import contextlib
import json
import os
import signal
import socket
import sys
import time
from pathlib import Path

import psutil

from te_cgemm._src.config.errors import BROKEN
from te_cgemm._src.launch.hub import Hub
from te_cgemm._src.launch.placement import Address
from te_cgemm._src.launch.rendezvous import Meeting
from te_cgemm._src.launch.wire import GREETING, LINE_LIMIT, SILENCE_LIMIT_S, VANISHED, Link, Message

_POLL_S = 0.1
_GREETING_LIMIT_S = 10.0
_VERDICT_LIMIT_S = 10.0
_EXIT_LIMIT_S = 1.5  # How long a rank has to flush its output and exit before it is killed.


class Watchdog:
    def __init__(self, rank: Link, setup: Message) -> None:
        self.rank, self.setup, self.number = rank, setup, setup["hello"]["rank"]
        self.process = psutil.Process(setup["pid"])
        self.meeting = Meeting(**setup["meeting"])
        self.hub: Link | None = None
        self.outcome: asyncio.Future[Message] = asyncio.get_running_loop().create_future()
        self.deadline: asyncio.TimerHandle | None = None

    async def run(self) -> None:
        tasks = [
            asyncio.create_task(job) for job in (self._listen_to_rank(), self._watch_rank(), self._listen_to_hub())
        ]
        outcome = await self.outcome
        self._remove_meeting_file()
        if outcome["type"] == "verdict":
            self._announce(outcome)
        self.rank.send(outcome["type"], rank=outcome.get("rank"), status=outcome.get("status"))
        limit = time.monotonic() + _EXIT_LIMIT_S
        await asyncio.sleep(_POLL_S)
        while outcome["type"] == "verdict" and self._rank_lives():
            if time.monotonic() > limit:
                os.kill(self.process.pid, signal.SIGKILL)
            await asyncio.sleep(_POLL_S / 2)
        for task in tasks:
            task.cancel()

    async def _listen_to_rank(self) -> None:
        while message := await self.rank.receive():
            match message.pop("type"):
                case "deadline":
                    self._set_deadline(message)
                case "fault":
                    self._report(**message)
                case "leaving" if self.hub:
                    self.hub.send("leaving")
        # A launcher kills the other ranks as soon as one dies. At the usual pace, one of them might be blamed.
        limit = time.monotonic() + _EXIT_LIMIT_S
        while self._rank_lives() and time.monotonic() < limit:
            await asyncio.sleep(0.001)
        if not self._rank_lives():
            self._report("died", VANISHED)

    def _set_deadline(self, message: Message) -> None:
        if self.deadline:
            self.deadline.cancel()
        if message["seconds"] is not None:
            loop = asyncio.get_running_loop()
            self.deadline = loop.call_later(message["seconds"], self._report, message["kind"], message["text"])

    async def _watch_rank(self) -> None:
        stopped_s = 0.0
        with contextlib.suppress(psutil.NoSuchProcess):
            while self._rank_lives():
                stopped_s = stopped_s + _POLL_S if self.process.status() == psutil.STATUS_STOPPED else 0
                if stopped_s > SILENCE_LIMIT_S:
                    return self._report("died", f"was stopped by a signal, and not continued in {SILENCE_LIMIT_S:g} s.")
                if self.setup["launcher_pid"] not in (None, self.process.ppid()):
                    return self._report("died", "lost its launcher, which was killed.")
                await asyncio.sleep(_POLL_S)
        return self._report("died", VANISHED)

    def _rank_lives(self) -> bool:
        return os.getppid() == self.process.pid

    def _report(self, kind: str, text: str, status: int = BROKEN) -> None:
        if self.hub:
            self.hub.send("fault", kind=kind, text=text, status=status)
            asyncio.get_running_loop().call_later(_VERDICT_LIMIT_S, self._conclude_alone, f"Rank {self.number}: {text}")
        elif kind == "timeout":
            place = "" if self.meeting.file else f" at {Address(self.meeting.host, self.meeting.port)}"
            self._conclude_alone(f"{text}: rank 0 never joined{place}. Start every rank, or raise --timeout.")
        else:
            self._conclude_alone(f"Rank {self.number} {text}")

    async def _listen_to_hub(self) -> None:
        while not (hub := await self._connect()):
            await asyncio.sleep(_POLL_S)
        self.hub, pinging = hub, asyncio.create_task(hub.ping_forever())
        while message := await hub.receive(SILENCE_LIMIT_S):
            match message["type"]:
                case "start":
                    self._remove_meeting_file()
                    self.rank.send(message.pop("type"), **message)
                case "show_stack":
                    hub.send("stack", text=await self._main_stack())
                case "refused":
                    self._conclude_alone(self._port_problem("another job"))
                case "verdict" | "release" if not self.outcome.done():
                    self.outcome.set_result(message)
        pinging.cancel()
        self._conclude_alone("Rank 0 was killed or stopped, or its host is unreachable.")

    async def _connect(self) -> Link | None:
        if (meeting := self.meeting.resolved()) is None:
            return None
        try:
            opening = asyncio.open_connection(meeting.host, meeting.port, limit=LINE_LIMIT)
            link = Link(*await asyncio.wait_for(opening, _GREETING_LIMIT_S))
        except OSError:
            return None
        dialled_itself = link.writer.get_extra_info("sockname") == link.writer.get_extra_info("peername")
        greeting = None if dialled_itself else await link.receive(_GREETING_LIMIT_S)
        if greeting and greeting["type"] == GREETING:
            link.send("hello", token=meeting.token, age=time.time() - self.process.create_time(), **self.setup["hello"])
            return link
        link.writer.close()
        if not (self.meeting.file or dialled_itself):  # A file may be a dead job's, which rank 0 will replace.
            self._conclude_alone(self._port_problem("another program"))
        return None

    def _port_problem(self, holder: str) -> str:
        where = self.meeting.resolved() or self.meeting
        return f"Rank {self.number} found {Address(where.host, where.port)} taken by {holder}. Choose another port."

    async def _main_stack(self) -> str:
        dump = self.setup["stack_fd"]
        start = os.fstat(dump).st_size
        if self._rank_lives():
            os.kill(self.process.pid, self.setup["stack_signal"])
        await asyncio.sleep(3 * _POLL_S)
        threads = os.pread(dump, 1 << 20, start).decode(errors="replace").strip().split("\n\n")
        return threads[-1].partition("\n")[2]

    def _conclude_alone(self, message: str) -> None:
        if not self.outcome.done():
            self.outcome.set_result(
                {"type": "verdict", "rank": None, "message": message, "status": BROKEN, "alone": True}
            )

    def _announce(self, verdict: Message) -> None:
        with contextlib.suppress(OSError):  # The launcher may be gone, with its pipes and its folder.
            if folder := self.setup["job_dir"]:
                draft = Path(folder, f"verdict-{self.number}")
                draft.write_text(json.dumps(verdict), encoding="utf-8")
                os.link(draft, Path(folder, "verdict"))  # The first one stands.
            elif self.number == 0 or verdict.get("alone") or self.setup["launcher_pid"] is None:
                print(f"te-cgemm: {verdict['message']}", file=sys.stderr, flush=True)
                if self.number == 0 and self.setup["json_fd"] is not None:
                    os.write(
                        self.setup["json_fd"], json.dumps({"ok": False, "error": verdict["message"]}).encode() + b"\n"
                    )

    def _remove_meeting_file(self) -> None:
        if self.number == 0 and self.meeting.file:
            Path(self.meeting.file).unlink(missing_ok=True)


async def main(rank_fd: int) -> None:
    rank = Link(*await asyncio.open_connection(sock=socket.socket(fileno=rank_fd), limit=LINE_LIMIT))
    if (setup := await rank.receive()) is None:
        return
    if setup["listener_fd"] is not None and (meeting := Meeting(**setup["meeting"]).resolved()):
        hub = Hub(setup["hello"]["size"], meeting.token, setup["coordinator_port"])
        await hub.serve(socket.socket(fileno=setup["listener_fd"]))
    await Watchdog(rank, setup).run()
    os._exit(0)  # Closing the loop would wait for peers that may never answer.


if __name__ == "__main__":
    asyncio.run(main(int(sys.argv[1])))
