"""What a worker's process prints, from its pipe to the dispatcher."""

import os
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import wait
from typing import NamedTuple

PIECE_SECONDS = 0.25
"""Output is gathered for so long, unless the job ends sooner."""
PIECE_BYTES = 256 * 2**10
"""Of a longer piece, the first and the last half of this are kept."""
_PAUSE_SECONDS = 0.01
"""Between reads, so that a flood waits in its own process and takes no other's time."""


class Origin(NamedTuple):
    """Whose work a request is."""

    sweep_id: str
    arm: str
    axis: str
    x: float
    host: str


class Piece(NamedTuple):
    origin: Origin
    at: float
    text: bytes


Sink = Callable[[Piece], None]


class Tap:
    """The pipe that is one process's stdout and stderr. A thread reads it until all have closed it.

    The process takes no part, so what it printed outlives its crash, and arrives while it hangs.
    """

    def __init__(self, sink: Sink) -> None:
        pipe, writing = os.pipe()
        os.set_blocking(pipe, False)
        self.writing_end = os.fdopen(writing, "wb", buffering=0)
        self.origin: Origin | None = None
        """Of the latest request. Without one, output is dropped."""
        self._pipe, self._sink, self._open = pipe, sink, True
        self._held, self._since = b"", 0.0
        self._lock = threading.Lock()
        threading.Thread(target=self._listen, name="nstar output", daemon=True).start()

    def flush(self) -> None:
        """Pass on all that has been printed."""
        with self._lock:
            self._read()
            self._pass_on(len(self._held))

    def _listen(self) -> None:
        while self._open:
            wait([self._pipe], PIECE_SECONDS if self._held else None)
            with self._lock:
                self._read()
                if not 0 <= time.time() - self._since < PIECE_SECONDS:
                    self._pass_on(self._held.rfind(b"\n") + 1 or len(self._held))
            time.sleep(_PAUSE_SECONDS)
        self.flush()
        os.close(self._pipe)

    def _read(self) -> None:
        with suppress(BlockingIOError):
            new = os.read(self._pipe, 2**20) if self._open else b""
            self._open = bool(new)
            self._since = self._since if self._held else time.time()
            self._held += new

    def _pass_on(self, length: int) -> None:
        text, self._held = self._held[:length], self._held[length:]
        if text and self.origin:
            self._sink(Piece(self.origin, self._since, _shortened(text)))
        self._since = time.time()


def _shortened(text: bytes) -> bytes:
    if (excess := len(text) - PIECE_BYTES) <= 0:
        return text
    note = f"\n[{excess:,} bytes are left out here: they were printed too fast.]\n"
    return text[: PIECE_BYTES // 2] + note.encode() + text[-PIECE_BYTES // 2 :]


class Outbox:
    """Pieces on a node, for a dispatcher that asks again as soon as it has dealt with the last."""

    def __init__(self) -> None:
        self._pieces: deque[Piece] = deque(maxlen=256)  # the dispatcher may be frozen
        self._on_their_way = False
        self._changed = threading.Condition()

    def put(self, piece: Piece) -> None:
        with self._changed:
            self._pieces.append(piece)
            self._changed.notify_all()

    def take(self, seconds: float = 30) -> list[Piece]:
        with self._changed:
            self._on_their_way = False
            self._changed.notify_all()
            self._changed.wait_for(lambda: self._pieces, seconds)
            taken = [self._pieces.popleft() for _ in range(len(self._pieces))]
            self._on_their_way = bool(taken)
            return taken

    def wait_until_delivered(self, seconds: float = 10) -> None:
        """A reply waits for this, since it may end the sweep or the worker."""
        with self._changed:
            self._changed.wait_for(lambda: not (self._pieces or self._on_their_way), seconds)
