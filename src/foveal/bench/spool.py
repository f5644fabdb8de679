"""Request bodies, made before the clock starts and kept on disk until they are sent."""

import json
import tempfile
from collections.abc import AsyncIterator, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from foveal.errors import FovealError
from foveal.utils.system import read_at

PIECE_BYTES = 64 << 10


class SpooledBody(NamedTuple):
    descriptor: int
    offset: int
    size: int

    async def pieces(self) -> AsyncIterator[bytes]:
        """The pieces are small, so that a thousand uploads at once need little memory."""
        end = self.offset + self.size
        for start in range(self.offset, end, PIECE_BYTES):
            yield read_at(self.descriptor, min(PIECE_BYTES, end - start), start)


@contextmanager
def spooled(requests: Iterable[dict[str, Any]]) -> Iterator[list[SpooledBody]]:
    with tempfile.TemporaryFile(buffering=0) as file:
        bodies = []
        for request in requests:
            rest = memoryview(json.dumps(request).encode())
            bodies.append(SpooledBody(file.fileno(), file.tell(), len(rest)))
            try:
                while rest:
                    rest = rest[file.write(rest) :]
            except OSError as error:
                raise FovealError(
                    f"the requests cannot be kept in {tempfile.gettempdir()}: {error.strerror}. "
                    "Set TMPDIR to a folder with more room"
                ) from error
        yield bodies
