"""The model of `foveal chat`, in its own process."""

from collections.abc import Callable
from typing import Any

from foveal.options import EngineOptions
from foveal.parsers.splitter import Splitter, hides_markers
from foveal.prompts.chat import ChatOptions
from foveal.sampling_params import RequestOutputKind, SamplingParams
from foveal.serving.client import EngineClient, Submission
from foveal.worker.model_spec import ModelSpec


class LocalModel:
    def __init__(self, options: EngineOptions, sampling: dict[str, Any]) -> None:
        self._client = client = EngineClient(ModelSpec.resolve(options))
        client.builder.require_generation()
        self._reasoning = client.builder.rules.grammars.reasoning
        chosen: dict[str, Any] = {"max_tokens": None} | client.builder.sampling_defaults | sampling
        chosen.setdefault("temperature", 1.0 if chosen.keys() & {"top_p", "top_k"} else 0.0)
        if hides_markers(client.prompts.tokenizer, self._reasoning, None):
            chosen["skip_special_tokens"] = False
        self._params = SamplingParams(**chosen, output_kind=RequestOutputKind.DELTA)

    def __call__(self, messages: list[Any], show: Callable[[str, str], None]) -> str | None:
        prompt, reason = self._client.prompts.from_chat(messages, ChatOptions()), None
        splitter = Splitter.after(prompt.token_ids, self._reasoning)
        with self._client.stream() as stream:
            stream.add([Submission("chat", lambda: prompt, self._params)])
            for output in stream:
                text, reason = output.outputs[0].text, output.outputs[0].finish_reason
                piece = splitter.feed(text, reason is not None, reason != "stop")
                show(piece.reasoning, piece.content)
        return reason
