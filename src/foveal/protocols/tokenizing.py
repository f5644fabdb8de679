"""/tokenize, /detokenize and /tokenizer_info"""

from dataclasses import asdict
from typing import Any

from foveal.protocols.bodies import DetokenizeBody, TokenizeBody
from foveal.protocols.conversations import prepare_chat
from foveal.protocols.errors import APIError
from foveal.protocols.served import ServedModel
from foveal.utils import checks


def tokenize(served: ServedModel, body: TokenizeBody) -> dict[str, Any]:
    """Tokenizes a prompt or a chat. It may exceed the context, as callers ask to find that out."""
    builder = served.client.builder
    if (body.prompt is None) == (not body.messages):
        raise APIError("give either prompt or messages", "prompt")
    prompts = builder.prompts.for_counting()
    if body.prompt is None:
        body.cache_salt = served.own_salt(body.cache_salt)
        prompt = prepare_chat(served, body, prompts)
    else:
        with checks.about("prompt"):
            prompt = prompts.from_prompt(body.prompt, None, body.tokenization)
    ids, tokenizer = prompt.token_ids, prompts.tokenizer
    return {
        "count": len(ids),
        "max_model_len": builder.rules.max_length,
        "tokens": ids,
        "token_strs": tokenizer.convert_ids_to_tokens(ids) if body.return_token_strs else None,
        "media": [asdict(placeholder.report) for placeholder in prompt.media],
    }


def detokenize(served: ServedModel, body: DetokenizeBody) -> dict[str, Any]:
    rules = served.client.builder.rules
    if (largest := max(body.tokens, default=0)) >= rules.vocab_size:
        raise APIError(f"tokens has id {largest}, beyond the {rules.vocab_size} tokens", "tokens")
    return {"prompt": rules.tokenizer.decode(body.tokens)}


def tokenizer_info(served: ServedModel) -> dict[str, Any]:
    tokenizer = served.client.prompts.tokenizer
    return {
        "tokenizer_class": type(tokenizer).__name__,
        "model_max_length": served.client.builder.rules.max_length,
        "vocab_size": len(tokenizer),
        **tokenizer.named_tokens,
        "chat_template": tokenizer.chat_template,
    }
