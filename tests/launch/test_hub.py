"""The hub on a real socket, with watchdogs that the test plays, for orders of events that real ones seldom take."""

import asyncio
import socket

import pytest

from te_cgemm._src.launch.hub import Hub
from te_cgemm._src.launch.wire import Link

HELLO = {"token": "job", "size": 2, "agreed": {}, "claim": {"host": "here", "visible": [], "count": 1}}


async def heard_by_rank_0_after_rank_1_hangs_up(all_have_left):
    listener, hub, links = socket.create_server(("127.0.0.1", 0)), Hub(2, "job", 1, 100), []
    await hub.serve(listener)
    for rank in range(2):
        links.append(Link(*await asyncio.open_connection(*listener.getsockname())))
        links[-1].send("hello", rank=rank, **HELLO)
    for link in links:
        assert [(await link.receive(30))["type"] for _ in range(2)][-1] == "start"
    for link in links * all_have_left:
        link.send("leaving", orderly=True)
    for link in links * all_have_left:
        assert await link.receive(30) == {"type": "release", "orderly": True}
    links[1].writer.close()
    message = await links[0].receive(0.5 if all_have_left else 30)
    links[0].writer.close()
    hub.server.close()
    return message and message["type"]


@pytest.mark.parametrize(("all_have_left", "heard"), [(False, "verdict"), (True, None)])
def test_hanging_up_is_a_death_only_until_the_ranks_are_released(all_have_left, heard):
    assert asyncio.run(heard_by_rank_0_after_rank_1_hangs_up(all_have_left)) == heard
