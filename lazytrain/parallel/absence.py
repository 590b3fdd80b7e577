"""A process that runs a plan for one rank joins no others. It leaves a notice, so that they do not wait for ever."""

import atexit
import logging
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

_log = logging.getLogger(__name__)
# A rank may train alone for a moment, and then join the others after all.
PATIENCE_SECONDS = 30.0
_CONNECTING_SECONDS = 2.0


@contextmanager
def training_alone() -> Iterator[None]:
    closed = threading.Event()

    def keep_posted() -> None:
        while not _post("open", 1):
            if closed.wait(_CONNECTING_SECONDS):
                return
        closed.wait()
        _post("open", -1)

    _prepare()
    (poster := threading.Thread(target=keep_posted, name="lazytrain-notice", daemon=True)).start()
    try:
        yield
    finally:
        closed.set()
        poster.join()


class Absentees:
    """For a rank that waits for the others. One that has trained alone and exited is an error.

    So is one that goes on training alone, if the wait is `strict`. Otherwise it may be doing other work first.
    """

    def __init__(self, *, strict: bool) -> None:
        self._strict, self._warned = strict, False
        self._quiet_at = dict.fromkeys(("gone", "open"), time.monotonic())

    def check(self) -> None:
        with suppress(RuntimeError):  # whoever waits on a store that is lost will report it
            board = _board()
            for state, since in self._quiet_at.items():
                if not (board and board.add(f"alone/{state}", 0)):
                    self._quiet_at[state] = time.monotonic()
                elif time.monotonic() - since >= PATIENCE_SECONDS:
                    self._report(board.get(f"alone/{state}/rank").decode(), fatal=self._strict or state == "gone")

    def _report(self, rank: str, *, fatal: bool) -> None:
        cause = f"Rank {rank} was given a plan for one rank, and rank {world.rank()} is waiting for it to join several."
        if fatal:
            raise PlanError(f"{cause} Give all ranks the same plan, or let the others wait at a barrier.")
        if not self._warned:
            self._warned = True
            _log.warning("%s If it is not going to, stop them, and give all ranks the same plan.", cause)


@cache
def _prepare() -> dist.Store | None:
    """Without torchrun, the store is rank 0's to serve. A process group that it starts later shares this server."""
    atexit.register(_post, "gone", 1)
    if world.rank() == 0 and not world.is_up() and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
        with suppress(KeyError, ValueError, RuntimeError):
            return dist.TCPStore(*_address(), is_master=True, wait_for_workers=False, multi_tenant=True)
    return None


def _post(state: str, change: int) -> bool:
    with suppress(RuntimeError):
        if board := _board():
            if change > 0:
                board.set(f"alone/{state}/rank", str(world.rank()))
            board.add(f"alone/{state}", change)
            return True
    return False


def _board() -> dist.Store | None:
    """On the store where the ranks meet. Its host may not have started yet, or may have finished."""
    with suppress(KeyError, ValueError, OSError):
        # torch's own attempts to connect would fill the log.
        socket.create_connection(_address(), _CONNECTING_SECONDS).close()
        timeout = timedelta(seconds=_CONNECTING_SECONDS)
        return world.prefixed(dist.TCPStore(*_address(), timeout=timeout, wait_for_workers=False))
    return None


def _address() -> tuple[str, int]:
    return os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
