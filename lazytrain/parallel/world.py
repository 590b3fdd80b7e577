"""This process among those that torchrun started: its process group, and the heartbeat that shows it is alive."""

import atexit
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from datetime import timedelta
from functools import cache
from itertools import count
from typing import Any

import torch
from torch import distributed as dist

from lazytrain.errors import RunError

# Rank 0 may compile or save for hours while the others wait. A rank that dies is found by its heartbeat instead.
TIMEOUT = timedelta(days=7)
_BEAT_SECONDS = 1.0


def world_size() -> int:
    return dist.get_world_size() if is_up() else int(os.environ.get("WORLD_SIZE") or 1)


def rank() -> int:
    return dist.get_rank() if is_up() else int(os.environ.get("RANK") or 0)


def ranks_on_this_machine() -> int | None:
    """None unless torchrun said."""
    return int(os.environ.get("LOCAL_WORLD_SIZE") or 0) or None


def select_gpu() -> None:
    """Under torchrun, before anything opens a context on GPU 0."""
    if torch.cuda.is_available() and "LOCAL_RANK" in os.environ and world_size() > 1:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())


def is_up() -> bool:
    return dist.is_available() and dist.is_initialized()


def prefixed(store: dist.Store) -> dist.Store:
    return dist.PrefixStore(f"lazytrain/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)


class World:
    """`board` is a store for notes between ranks, which keeps working when a collective hangs."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        self.rank, self.size, self.teams = group.rank(), group.size(), count()
        # Clones, because a client serves one request at a time and making a group holds the original.
        store: Any = group.get_group_store()
        self.board, beats = (prefixed(store.clone()) for _ in range(2))
        self._stopped = threading.Event()
        self._heart = threading.Thread(target=self._beat, args=(beats,), name="lazytrain-heartbeat", daemon=True)
        self._heart.start()
        atexit.register(self._stop)

    def beats(self, rank: int) -> int:
        return self.board.add(f"beats/{rank}", 0)

    def _beat(self, store: dist.Store) -> None:
        with suppress(RuntimeError):  # the store went with its host, which whoever waits will report
            while store.add(f"beats/{self.rank}", 1) and not self._stopped.wait(_BEAT_SECONDS):
                pass

    def _stop(self) -> None:
        self._stopped.set()
        self._heart.join(_BEAT_SECONDS)


def join(while_waiting: Callable[[], None]) -> World:
    """Starts the process group if there is none. `while_waiting` may raise, to give up."""
    select_gpu()
    if not is_up():
        started: Future[None] = Future()
        threading.Thread(target=_start_group, args=(started,), name="lazytrain-joining", daemon=True).start()
        while not wait([started], _BEAT_SECONDS).done:
            while_waiting()
        if error := started.exception():
            raise RunError(f"The ranks could not find each other: {error} Start them with torchrun.") from error
    return _world_of(dist.group.WORLD)


def _start_group(started: Future[None]) -> None:
    try:
        dist.init_process_group("gloo")
        started.set_result(None)
    except Exception as error:
        started.set_exception(error)


_world_of = cache(World)
