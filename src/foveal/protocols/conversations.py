"""Builds a prompt from a request's messages, within what the server's flags allow."""

from typing import Any

from foveal.prompts.chat import ChatOptions
from foveal.prompts.multimodal.media import frame_options
from foveal.prompts.processor import Prompt, PromptProcessor
from foveal.protocols.bodies import Conversation
from foveal.protocols.endpoint import ServedModel
from foveal.protocols.errors import APIError
from foveal.utils import checks


def prepare_chat(served: ServedModel, body: Conversation, prompts: PromptProcessor) -> Prompt:
    flags = served.options
    if body.chat_template not in (None, *prompts.tokenizer.templates):
        if not flags.trust_request_chat_template:
            raise APIError("chat_template needs --trust-request-chat-template", "chat_template")
        if "{" not in str(body.chat_template):  # Such a string would be read as a file's path.
            raise APIError("chat_template is not Jinja", "chat_template")
    media = _media_options(served, body)
    with checks.about("messages"):
        options = ChatOptions(
            body.chat_template,
            flags.chat_template_content_format,
            body.add_generation_prompt,
            body.continue_final_message,
            body.tools,
            _template_variables(served, body),
        )
        return prompts.from_chat(body.messages, options, media, body.tokenization, body.cache_salt)


def _media_options(served: ServedModel, body: Conversation) -> dict[str, Any]:
    with checks.about("media_io_kwargs"):
        options = frame_options(body.media_io_kwargs) | body.mm_processor_kwargs
    if body.max_image_tokens:
        options["max_image_tokens"] = body.max_image_tokens
    media = served.client.prompts.media
    if options and media and not served.options.trust_request_mm_kwargs:
        with checks.about("mm_processor_kwargs"):
            media.require_bounded(options)
    return options


def _template_variables(served: ServedModel, body: Conversation) -> dict[str, Any]:
    implied: dict[str, dict[str, Any]] = {}
    if body.documents:
        implied["documents"] = {"documents": body.documents}
    if effort := body.reasoning_effort:
        implied["reasoning_effort"] = {
            "reasoning_effort": effort,
            "enable_thinking": effort != "none",
        }
    variables = dict(served.options.default_chat_template_kwargs or {})
    for field, values in implied.items():
        template = served.client.prompts.tokenizer.template(body.chat_template, body.tools)
        if any(map(template.uses, values)):
            variables |= values
        elif values.get("enable_thinking", True):  # Any model can honour effort "none".
            raise APIError(f"this model's chat template has no place for {field}", field)
    return variables | body.chat_template_kwargs
