"""/tokenize and /detokenize"""

from dataclasses import asdict
from typing import Any

from foveal.protocols.bodies import DetokenizeBody, TokenizeBody
from foveal.protocols.conversations import prepare_chat
from foveal.protocols.endpoint import Served
from foveal.protocols.errors import Refusal
from foveal.utils import checks


def tokenize(served: Served, body: TokenizeBody) -> dict[str, Any]:
    """A prompt may be longer than the context here, since that is what callers want to learn."""
    intake = served.service.intake
    if (body.prompt is None) == (not body.messages):
        raise Refusal("give either prompt or messages", "prompt")
    prompts = intake.prompts.for_counting()
    if body.prompt is None:
        prompt = prepare_chat(served, body, prompts)
    else:
        with checks.about("prompt"):
            prompt = prompts.from_prompt(body.prompt, None, body.tokenization)
    ids, tokenizer = prompt.token_ids, prompts.tokenizer
    return {
        "count": len(ids),
        "max_model_len": intake.rules.max_length,
        "tokens": ids,
        "token_strs": tokenizer.convert_ids_to_tokens(ids) if body.return_token_strs else None,
        "media": [asdict(span.report) for span in prompt.media],
    }


def detokenize(served: Served, body: DetokenizeBody) -> dict[str, Any]:
    rules = served.service.intake.rules
    if (largest := max(body.tokens, default=0)) >= rules.vocab_size:
        raise Refusal(f"tokens has id {largest}, beyond the {rules.vocab_size} tokens", "tokens")
    return {"prompt": rules.tokenizer.decode(body.tokens)}
