"""The batch job under `foveal transcribe`, in which a minute of a recording is an item."""

import math
import mimetypes
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path

from foveal.batch.items import BatchItem
from foveal.batch.output import Row
from foveal.batch.parts import head_of
from foveal.batch.plan import Plan
from foveal.batch.results import problem_of
from foveal.errors import InputError
from foveal.media.audio import load_audio
from foveal.media.kinds import is_audio, is_video
from foveal.serving.tasks import Tasks
from foveal.speech.formats import Text
from foveal.speech.transcriber import WINDOWS_AT_ONCE, Sender, Transcriber
from foveal.speech.transcript import Passage, Word
from foveal.speech.windows import Cutter, Window


@dataclass
class Minute:
    """Its row has the windows that begin in it, which are known only once it is read."""

    file: Path
    index: int
    end: float  # In seconds. The last minute has none, since a file's length is not exact.
    cutter: Cutter  # The minutes of a file share it.
    windows: list[Window] = field(default_factory=list)

    def __fspath__(self) -> str:
        """The job notices a change in any file that an item's media name."""
        return str(self.file)


def make_plan(transcriber: Transcriber, settings: dict[str, object]) -> Plan:
    def split(item: BatchItem) -> Iterator[BatchItem]:
        path = item.media[0][1]
        try:
            audio = load_audio(path)
        except InputError:
            if _is_meant_as_recording(path):
                raise
            return
        cutter, count = transcriber.cutter(audio), max(math.ceil(audio.seconds / 60), 1)
        for number in range(1, count + 1):
            minute = Minute(path, number - 1, 60 * number if number < count else math.inf, cutter)
            yield item.part(number, "minute", minute, minute.index)

    def begin(item: BatchItem) -> None:
        """A run that resumes reads the earlier minutes too, and so makes the same cuts."""
        minute: Minute = item.media[0][1]
        windows = minute.cutter.before(minute.end)
        minute.windows = [window for window in windows if window.start >= 60 * minute.index]

    def answer(item: BatchItem, tasks: Tasks) -> Row:
        minute: Minute = item.media[0][1]
        windows, minute.windows = minute.windows, []
        return {"passages": [*map(asdict, transcriber.passages(windows, Sender(tasks)))]}

    return Plan(answer, split, begin, WINDOWS_AT_ONCE // 2, settings)


class TranscriptWriter:
    def __init__(self, format_: Text) -> None:
        self._format, self.opening, self.ending = format_, format_.opening, format_.ending
        self.problems: list[str] = []

    def part(self, item: BatchItem, row: Row) -> str:
        passages = [*map(Passage.of, row.get("passages", ()))]
        if problem := problem_of(row):
            start = 60 * ((item.page or 1) - 1)
            mark = Word(f" [Not transcribed: {problem}]", [], [], start, start + 1)
            passages = [Passage(start, start + 60, None, [mark], problem=problem)]
        self.problems += [f"{item.place}: {each.problem}" for each in passages if each.problem]
        return "".join(map(self._format.passage, passages))


def _is_meant_as_recording(path: Path) -> bool:
    """Other files, such as an album's cover, are passed over without an error."""
    kind = (mimetypes.guess_type(path.name)[0] or "").partition("/")[0]
    return kind in ("audio", "video") or is_audio(head := head_of(path)) or is_video(head)
