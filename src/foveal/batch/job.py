"""A job: which items are left, and their rows as they finish."""

import os
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass, fields
from itertools import chain
from typing import Any

from foveal.batch.answers import Answerer
from foveal.batch.index import Entry, Index
from foveal.batch.inputs import Inputs
from foveal.batch.items import BatchItem
from foveal.batch.options import SERVER_OPTIONS, BatchOptions
from foveal.batch.output import Output, Paths, Row
from foveal.batch.settings import job_settings
from foveal.errors import InputError
from foveal.models.pooling import read_pooling
from foveal.options import EngineOptions
from foveal.protocols.options import ProtocolOptions
from foveal.serving.client import EngineClient
from foveal.utils import checks
from foveal.worker.loading import locate_base, read_config

DEFAULT_PROMPT = "Describe this image."  # For a folder or a glob.


def run_batch(
    model: str | os.PathLike[str],
    inputs: str | os.PathLike[str] | Iterable[Any],
    *,
    output: str | os.PathLike[str] | None = None,
    retry_errors: bool = False,
    **options: Any,
) -> Generator[dict[str, Any], None, None]:
    """Yields a row for each item as it finishes. The keywords are the flags of `foveal batch`.

    With `output`, each row is stored before it is yielded, and items that have one are passed over.
    """
    own = [entry.name for entry in fields(BatchOptions)]
    asked = BatchOptions(**{name: options.pop(name) for name in own if name in options})
    protocol = ProtocolOptions(**{k: options.pop(k) for k in SERVER_OPTIONS if k in options})
    engine = EngineOptions.from_keywords(model, **options)
    return Job(inputs, output, retry_errors, asked, engine, protocol).rows()


@dataclass
class Survey:
    """The counts of an input that can be read twice. They are taken before the model loads."""

    items: int = 0
    answers: int = 0  # The answers and the errors are those of earlier runs.
    errors: int = 0


@dataclass
class Job:
    inputs: object
    output: str | os.PathLike[str] | None
    retry_errors: bool
    asked: BatchOptions
    engine: EngineOptions
    protocol: ProtocolOptions

    def __post_init__(self) -> None:
        if checks.boolean("retry_errors", self.retry_errors) and self.output is None:
            raise InputError("retry_errors needs an output")
        self._paths = None if self.output is None else Paths.of(self.output)
        self._inputs = Inputs(self.inputs, self._paths or ())

    def rows(
        self, on_start: Callable[[Survey], object] = lambda _: None
    ) -> Generator[Row, None, None]:
        """`on_start` is called once the model has loaded, or has turned out not to be needed."""
        with ExitStack() as stack:
            output = stack.enter_context(Output(self._paths)) if self._paths else None
            if self._inputs.are_files and self.asked.prompt is None and not self._embeds():
                self.asked.prompt = DEFAULT_PROMPT
            survey = self._resume(output) if output else self._survey(None, None)
            left = (item for item in self._inputs if not (output and self._earlier(item, output)))
            stack.callback(left.close)
            first = next(left, None)
            rows = self._start(stack, chain([first], left)) if first else ()
            on_start(survey)
            for row in rows:
                if output:
                    output.append(row)
                yield row
            if output:
                output.sync()

    def _embeds(self) -> bool:
        options, folder, _ = locate_base(self.engine)
        return read_pooling(folder, *read_config(folder, options), options) is not None

    def _start(self, stack: ExitStack, items: Iterable[BatchItem]) -> Iterator[Row]:
        client = EngineClient(self.engine)
        stack.callback(client.stop)
        answerer = Answerer(client, self.asked, self.engine, self.protocol)
        return stack.enter_context(closing(answerer.rows(items)))

    def _resume(self, output: Output) -> Survey:
        settings = job_settings(self.asked, self.engine, self.protocol)
        keeps_errors = output.accepts(settings) and not self.retry_errors
        with closing(Index()) as standing:
            survey = self._survey(output, standing if keeps_errors else None)
            output.begin(
                self.engine.model,
                settings,
                lambda id_: keeps_errors and not (self._inputs.path and not standing.get(id_)),
            )
        return survey

    def _survey(self, output: Output | None, standing: Index | None) -> Survey:
        """Puts into `standing` the errors whose items are still there, unchanged."""
        survey = Survey()
        if self._inputs.path is None:
            return survey
        for item in self._inputs:
            survey.items += 1
            entry = self._earlier(item, output) if output else None
            if entry and not entry.is_error:
                survey.answers += 1
            elif entry and standing and entry.digest == item.digest:
                standing.add(item.id)
                survey.errors += 1
        if not survey.items:
            raise InputError(f"{self._inputs.path} has no items")
        return survey

    def _earlier(self, item: BatchItem, output: Output) -> Entry | None:
        entry = output.get(item.id)
        if entry and not entry.is_error and entry.digest != item.digest:
            raise InputError(
                f"the item {item.id[:200]!r} has changed since it was answered. "
                "Delete its row from the output, or choose another output"
            )
        return entry
