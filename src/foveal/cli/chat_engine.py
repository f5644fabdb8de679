"""The model of `foveal chat`, in its own process."""

from collections.abc import Generator
from typing import Any

from foveal.options import EngineOptions
from foveal.parsers.splitter import Splitter, hides_markers
from foveal.prompts.chat import ChatOptions
from foveal.prompts.processor import Prompt
from foveal.sampling_params import RequestOutputKind, SamplingParams
from foveal.serving.client import EngineClient, Submission

Deltas = Generator[tuple[str, str, str | None], None, None]


class LocalModel:
    def __init__(self, options: EngineOptions, sampling: dict[str, Any]) -> None:
        self._client = client = EngineClient(options)
        client.builder.require_generation()
        self._reasoning = client.builder.rules.grammars.reasoning
        chosen: dict[str, Any] = {"max_tokens": None} | client.builder.sampling_defaults | sampling
        chosen.setdefault("temperature", 1.0 if chosen.keys() & {"top_p", "top_k"} else 0.0)
        if hides_markers(client.prompts.tokenizer, self._reasoning, None):
            chosen["skip_special_tokens"] = False
        self._params = SamplingParams(**chosen, output_kind=RequestOutputKind.DELTA)

    def __call__(self, messages: list[Any]) -> Deltas:
        return self._deltas(self._client.prompts.from_chat(messages, ChatOptions()))

    def _deltas(self, prompt: Prompt) -> Deltas:
        splitter = Splitter.after(prompt.token_ids, self._reasoning)
        with self._client.stream() as stream:
            stream.add([Submission("chat", lambda: prompt, self._params)])
            for output in stream:
                text, reason = output.outputs[0].text, output.outputs[0].finish_reason
                piece = splitter.feed(text, reason is not None, reason != "stop")
                yield piece.reasoning, piece.content, reason
