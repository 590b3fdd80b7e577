"""A process that runs a plan for one rank joins no others. It leaves a notice, so that they do not wait for it."""

import atexit
import os
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import cache

from torch import distributed as dist

from lazytrain.errors import PlanError
from lazytrain.parallel import world

# A rank may train alone for a moment, and then join the others after all.
PATIENCE_SECONDS = 30.0
_CONNECTING_SECONDS = 2.0


@contextmanager
def training_alone() -> Iterator[None]:
    closed = threading.Event()

    def post() -> None:
        with suppress(RuntimeError):
            while (board := _board(may_host=True)) is None:
                if closed.wait(_CONNECTING_SECONDS):
                    return
            _post(board)
            closed.wait()
            board.add("alone/count", -1)

    _post_at_exit()
    (poster := threading.Thread(target=post, name="lazytrain-notice", daemon=True)).start()
    try:
        yield
    finally:
        closed.set()
        poster.join()


@cache
def _post_at_exit() -> None:
    @atexit.register
    def post() -> None:
        with suppress(RuntimeError):
            if board := _board():
                _post(board)


def _post(board: dist.Store) -> None:
    board.set("alone/rank", str(world.rank()))
    board.add("alone/count", 1)


class Absentees:
    """For a rank that waits for the others to open a run."""

    def __init__(self) -> None:
        self._board: dist.Store | None = None
        self._quiet_at = time.monotonic()

    def check(self) -> None:
        with suppress(RuntimeError):  # whoever waits on a store that is lost will report it
            self._board = self._board or _board()
            if not (self._board and self._board.add("alone/count", 0)):
                self._quiet_at = time.monotonic()
            elif time.monotonic() - self._quiet_at >= PATIENCE_SECONDS:
                raise PlanError(
                    f"Rank {self._board.get('alone/rank').decode()} was given a plan for one rank, and rank "
                    f"{world.rank()} one for several. Give all ranks the same one."
                )


def _board(*, may_host: bool = False) -> dist.Store | None:
    """On the store where the ranks meet, if that can be reached."""
    if world.is_up():
        return world.board(dist.group.WORLD)
    with suppress(KeyError, ValueError, OSError):
        host, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        if may_host and world.rank() == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
            _hosted(host, port)
        # torch's own attempts to connect would fill the log.
        socket.create_connection((host, port), _CONNECTING_SECONDS).close()
        timeout = timedelta(seconds=_CONNECTING_SECONDS)
        return world.prefixed(dist.TCPStore(host, port, timeout=timeout, wait_for_workers=False))
    return None


@cache
def _hosted(host: str, port: int) -> dist.Store:
    """Without torchrun, the store is rank 0's to serve. A process group that it starts later shares this server."""
    return dist.TCPStore(host, port, is_master=True, wait_for_workers=False, multi_tenant=True)
