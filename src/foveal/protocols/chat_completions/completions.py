"""/v1/completions"""

from functools import partial
from typing import Any, ClassVar

from foveal.outputs import CompletionOutput, Logprobs, RequestOutput
from foveal.prompts.processor import Prompt
from foveal.protocols.bodies import CompletionBody
from foveal.protocols.chat_completions.choices import Choice, Choices, constraint, sampling_params
from foveal.protocols.errors import APIError
from foveal.protocols.served import ServedModel
from foveal.serving.pools import pool_of_text
from foveal.utils import checks


class Completions(Choices):
    ID_PREFIX = "cmpl"
    OBJECT = CHUNK_OBJECT = "text_completion"
    DEFAULT_MAX_TOKENS: ClassVar[int | None] = 16
    body: CompletionBody

    def __init__(self, served: ServedModel, body: CompletionBody, request_id: str | None) -> None:
        super().__init__(served, body, request_id)
        self._offsets: dict[int, int] = {}  # The next text offset of each choice that has begun.
        if not body.prompt:
            raise APIError("the prompt is empty", "prompt")
        is_one = isinstance(body.prompt, str) or isinstance(body.prompt[0], int)
        prompts: list[Any] = [body.prompt] if is_one else list(body.prompt)
        self.prepares = [partial(self._prepare, prompt) for prompt in prompts]
        self.pool = pool_of_text(sum(map(len, prompts)))

        settled: dict[str, Any] = {"logprobs": body.logprobs}
        if asked := constraint(body):
            self.constraint_field, settled["structured_outputs"] = asked
        if body.echo and body.logprobs is not None and body.prompt_logprobs is None:
            settled["prompt_logprobs"] = body.logprobs
        if body.echo and body.max_tokens == 0:  # Eval harnesses score text this way.
            self.only_reads, settled["max_tokens"] = True, 1
        self.params = sampling_params(
            body, served.client.builder, self.DEFAULT_MAX_TOKENS, **settled
        )

    def choice(self, index: int, output: RequestOutput, delta: CompletionOutput) -> Choice:
        body, is_first = self.body, index not in self._offsets
        text, ids = delta.text, delta.token_ids
        rows: list[Logprobs | None] = list(delta.logprobs or ())
        if body.echo and is_first:
            is_whole = output.prompt is not None and body.truncate_prompt_tokens is None
            prompt = output.prompt if is_whole else self.tokenizer.decode(output.prompt_token_ids)
            text, ids = f"{prompt}{text}", output.prompt_token_ids + ids
            rows = (output.prompt_logprobs or []) + rows
        logprobs, offset = None, self._offsets.get(index, 0)
        if body.logprobs is not None:
            logprobs, offset = self.logprobs.for_completion(ids, rows, offset)
        self._offsets[index] = offset

        has_ids, has_scores = body.return_token_ids, body.prompt_logprobs is not None and is_first
        scores = self.logprobs.for_prompt(output.prompt_logprobs or ()) if has_scores else None
        return {
            "index": index,
            "text": text,
            "logprobs": logprobs,
            "finish_reason": delta.finish_reason,
            "stop_reason": delta.stop_reason,
            "token_ids": delta.token_ids if has_ids else None,
            "prompt_token_ids": output.prompt_token_ids if has_ids and is_first else None,
            "prompt_logprobs": scores,
        }

    def _prepare(self, prompt: str | list[int]) -> Prompt:
        key = "prompt" if isinstance(prompt, str) else "prompt_token_ids"
        fields = {key: prompt, "cache_salt": self.body.cache_salt}
        with checks.about("prompt"):
            prompts = self._served.client.prompts
            return prompts.from_prompt(fields, None, self.body.tokenization)
