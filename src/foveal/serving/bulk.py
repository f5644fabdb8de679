"""Runs a list of requests to their ends, as `LLM` does. One that is invalid fails them all."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import groupby

from foveal.outputs import RequestOutput
from foveal.prompts.processor import Prompt
from foveal.sampling_params import RequestOutputKind, SamplingParams
from foveal.serving.client import EngineClient, Submission
from foveal.serving.inbox import Failure
from foveal.utils import checks

KEPT_BYTES = 256 << 20  # The pixels that may be kept from checking images ahead of their turn.


def run_all(
    client: EngineClient, submissions: Sequence[Submission], count: Callable[[RequestOutput], None]
) -> list[RequestOutput]:
    """A request whose own work fails ends with the reason `error`, or raises if it is alone."""
    numbers = {submission.id: number for number, submission in enumerate(submissions)}

    def blaming(request_id: str) -> AbstractContextManager[None]:
        return checks.naming(f"prompt {numbers[request_id]}") if len(numbers) > 1 else nullcontext()

    for submission in submissions:
        with blaming(submission.id):
            _check(client, submission)
    waiting = deque(sorted(submissions, key=lambda submission: submission.priority))
    unchecked = [submission for submission in waiting if submission.has_media]
    outputs: dict[str, RequestOutput] = {}
    kept_bytes = 0
    with client.stream() as stream:
        while waiting or stream.unfinished:
            # The rest wait here, for whichever replica is free first.
            room = 2 * client.max_running - len(stream.unfinished)
            for group in _groups([waiting.popleft() for _ in range(min(room, len(waiting)))]):
                stream.add(group)
            # Images that must wait are decoded early too, so that a bad one wastes little work.
            while unchecked and stream.events.empty() and (waiting or client.decode_queue.is_full):
                if not (last := unchecked.pop()).is_prepared:
                    with blaming(last.id):
                        kept_bytes += _check_media(last, keeps=kept_bytes < KEPT_BYTES)
            event = stream.take()
            if isinstance(event, Failure):
                if event.is_lost:
                    waiting.appendleft(submissions[numbers[event.request_id]])
                    continue
                if not event.output or len(submissions) == 1:
                    with blaming(event.request_id):
                        raise event.cause or event.error
                event = event.output
            outputs[event.request_id] = event
            count(event)
    return [outputs[submission.id] for submission in submissions]


def _check(client: EngineClient, submission: Submission) -> None:
    """Finds what is quick to find before the model starts. That is everything but bad media."""
    rules, prompt = client.builder.rules, Prompt(None, [])
    params = submission.params = client.builder.checked(submission.params)
    submission.priority = checks.integer("priority", submission.priority)
    if not submission.has_media:
        prompt = submission.prepare()
        submission.prepare = lambda: prompt
    if isinstance(params, SamplingParams):
        params.output_kind = RequestOutputKind.FINAL_ONLY
        rules.matcher(params, prompt)
        rules.thinking_budget(params, prompt)


def _check_media(submission: Submission, keeps: bool) -> int:
    """Returns the bytes of the prompt's pixels. Unless they are kept, they are decoded again."""
    prompt = submission.prepare()
    if keeps:
        submission.prepare = lambda: prompt
    return sum(placeholder.item.nbytes for placeholder in prompt.media)


def _groups(submissions: list[Submission]) -> Iterator[list[Submission]]:
    """Neighbouring texts start together. A prompt with media starts as soon as it is decoded."""
    for has_media, run in groupby(submissions, lambda each: each.has_media):
        group = list(run)
        yield from ([each] for each in group) if has_media else [group]
