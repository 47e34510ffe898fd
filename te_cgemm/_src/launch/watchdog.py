"""The process beside each rank. It tells the hub how the rank fares, and ends the rank when the job has failed."""

import asyncio
import contextlib
import json
import os
import socket
import sys
import time
from functools import partial
from pathlib import Path

import psutil

from te_cgemm._src.config.errors import BROKEN
from te_cgemm._src.launch.hub import Hub
from te_cgemm._src.launch.output import say
from te_cgemm._src.launch.placement import Address
from te_cgemm._src.launch.rendezvous import Meeting
from te_cgemm._src.launch.wire import GREETING, LINE_LIMIT, STACK_SIGNAL, VANISHED, Link, Message

_POLL_S = 0.1
_GREETING_LIMIT_S = 10.0
# The rank has this long to answer a verdict, and to exit. It cannot do either while it is stuck in native code.
_RANK_LIMIT_S = 1.0


class Watchdog:
    def __init__(self, rank_link: Link, setup: Message) -> None:
        self.rank_link = rank_link
        self.setup = setup
        self.rank = setup["hello"]["rank"]
        self.process = psutil.Process(setup["pid"])
        self.meeting = Meeting(**setup["meeting"])
        self.hub: Link | None = None
        self.started = False
        self.judged = False
        self.loop = asyncio.get_running_loop()
        self.released: asyncio.Future[bool] = self.loop.create_future()  # True if all ranks left by themselves.
        # The timer holds the rank's deadline, and after a verdict the end of its time. The first one does nothing.
        self.timer = self.loop.call_later(0, lambda: None)

    async def run(self) -> None:
        self.tasks = asyncio.gather(self._listen_to_rank(), self._watch_rank(), self._listen_to_hub())
        orderly = await self.released
        self.rank_link.send("release", orderly=orderly)
        self._remove_meeting_file()
        await asyncio.sleep(_POLL_S)
        if not orderly and not await self._rank_exits():
            self.process.kill()

    async def _listen_to_rank(self) -> None:
        while message := await self.rank_link.receive():
            kind = message.pop("type")
            match kind:
                case "fault":
                    self._report(**message)
                case "deadline" if not self.judged:
                    self.timer.cancel()
                    seconds = message.pop("seconds")
                    if seconds is not None:
                        self.timer = self.loop.call_later(seconds, self._report, message["kind"], message["text"])
                case "busy":
                    self._give_up_in(self.setup["grace"])
                case "leaving" | "departing" if self.hub:
                    self.hub.send(kind, **message)
        # A launcher kills the other ranks as soon as one dies. At the usual pace, one of them might be blamed.
        if await self._rank_exits():
            self._report("died", VANISHED)

    async def _watch_rank(self) -> None:
        is_stopped = False
        with contextlib.suppress(psutil.NoSuchProcess):
            while os.getppid() == self.process.pid:
                was_stopped = is_stopped
                is_stopped = self.process.status() == psutil.STATUS_STOPPED  # A tracer's stop has another status.
                if self.hub and (is_stopped or was_stopped):
                    self.hub.send("stopped" if is_stopped else "continued")
                if self.setup["launcher_pid"] not in (None, self.process.ppid()):
                    return self._report("died", "lost its launcher, which was killed.")
                await asyncio.sleep(_POLL_S)
        return self._report("died", VANISHED)

    async def _rank_exits(self) -> bool:
        limit = time.monotonic() + _RANK_LIMIT_S
        while os.getppid() == self.process.pid and time.monotonic() < limit:
            await asyncio.sleep(0.001)
        return os.getppid() != self.process.pid

    def _report(self, kind: str, text: str, status: int = BROKEN) -> None:
        if self.hub:
            self.hub.send("fault", kind=kind, text=text, status=status)
        elif kind == "timeout":
            place = "" if self.meeting.file else f" at {Address(self.meeting.host, self.meeting.port)}"
            self._end_alone(f"{text}: rank 0 never joined{place}. Start every rank, or raise --timeout.")
        else:
            self._end_alone(f"Rank {self.rank} {text}")

    async def _listen_to_hub(self) -> None:
        while not (hub := await self._connect()):
            await asyncio.sleep(_POLL_S)
        self.hub = hub
        while message := await hub.receive():
            match message["type"]:
                case "start":
                    self._remove_meeting_file()
                    self.started = True
                    del message["type"]
                    self.rank_link.send("start", **message)
                case "show_stack":
                    hub.send("stack", text=await self._main_stack())
                case "refused":
                    self._end_alone(self._port_problem("another job"))
                case "verdict":
                    self._deliver_verdict(message, tell_user=self.rank == 0 or self.setup["launcher_pid"] is None)
                case "release" if not self.released.done():
                    self.released.set_result(message["orderly"])
        self._end_alone("Rank 0 was killed or stopped, or its host is unreachable.")

    async def _connect(self) -> Link | None:
        meeting = self.meeting.resolved()
        if meeting is None:
            return None
        try:  # The name is looked up each time, because a pod's appears late, and changes when the pod restarts.
            opening = asyncio.open_connection(meeting.host, meeting.port, limit=LINE_LIMIT, happy_eyeballs_delay=0.25)
            link = Link(*await asyncio.wait_for(opening, _GREETING_LIMIT_S))
        except OSError:
            return None
        link.keep_alive()
        dialled_itself = link.writer.get_extra_info("sockname") == link.writer.get_extra_info("peername")
        greeting = None if dialled_itself else await link.receive(_GREETING_LIMIT_S)
        if greeting and greeting["type"] == GREETING:
            age = time.time() - self.process.create_time()
            link.send("hello", token=meeting.token, age=age, **self.setup["hello"])
            return link
        link.writer.close()
        if not (self.meeting.file or dialled_itself):  # A file may be a dead job's, which rank 0 will replace.
            self._end_alone(self._port_problem("another program"))
        return None

    def _port_problem(self, holder: str) -> str:
        where = self.meeting.resolved() or self.meeting
        return f"Rank {self.rank} found {Address(where.host, where.port)} taken by {holder}. Choose another port."

    async def _main_stack(self) -> str:
        """Signal the rank to dump its threads' stacks, and return the main thread's, which comes last."""
        dump_fd = self.setup["stack_fd"]
        start = os.fstat(dump_fd).st_size
        with contextlib.suppress(psutil.NoSuchProcess):
            self.process.send_signal(STACK_SIGNAL)
        await asyncio.sleep(3 * _POLL_S)
        threads = os.pread(dump_fd, 1 << 20, start).decode(errors="replace").strip().split("\n\n")
        return threads[-1].partition("\n")[2]

    def _end_alone(self, message: str) -> None:
        """End the rank with a verdict of this watchdog's own, because no hub can give one."""
        if not self.released.done():
            self._deliver_verdict({"rank": None, "message": message, "status": BROKEN, "gone": True}, tell_user=True)
            self.released.set_result(False)

    def _deliver_verdict(self, verdict: Message, tell_user: bool) -> None:
        """Give the first verdict to our launcher, or without one print it if `tell_user`. Then send it to the rank."""
        if self.judged:
            return
        self.judged = True
        with contextlib.suppress(OSError):  # The launcher may be gone, with its pipes and its folder.
            if folder := self.setup["job_dir"]:
                draft = Path(folder, f"verdict-{self.rank}")
                draft.write_text(json.dumps(verdict), encoding="utf-8")
                os.link(draft, Path(folder, "verdict"))  # The first one stands.
            elif tell_user:
                say(verdict["message"])
                json_fd = self.setup["json_fd"]
                if self.rank == 0 and json_fd is not None:
                    os.write(json_fd, json.dumps({"ok": False, "error": verdict["message"]}).encode() + b"\n")
        self.rank_link.send("verdict", rank=verdict["rank"], status=verdict["status"], gone=verdict["gone"])
        self._give_up_in(_RANK_LIMIT_S)

    def _give_up_in(self, seconds: float) -> None:
        self.timer.cancel()
        if self.hub:
            self.timer = self.loop.call_later(seconds, partial(self.hub.send, "leaving", orderly=False))

    def _remove_meeting_file(self) -> None:
        if self.rank == 0 and self.meeting.file and not self.started:  # Later it may be a restarted job's.
            Path(self.meeting.file).unlink(missing_ok=True)


async def main(rank_fd: int) -> None:
    rank_link = Link(*await asyncio.open_connection(sock=socket.socket(fileno=rank_fd), limit=LINE_LIMIT))
    setup = await rank_link.receive()
    if setup is None:
        return
    if setup["listener_fd"] is not None:
        meeting = Meeting(**setup["meeting"]).resolved()
        if meeting:
            hub = Hub(setup["hello"]["size"], meeting.token, setup["coordinator_port"], setup["stop_timeout"])
            await hub.serve(socket.socket(fileno=setup["listener_fd"]))
    await Watchdog(rank_link, setup).run()
    os._exit(0)  # Closing the loop would wait for peers that may never answer.


if __name__ == "__main__":
    asyncio.run(main(int(sys.argv[1])))
