"""Builds a prompt from a request's messages, within what the server's flags allow."""

from typing import Any

from foveal.constraints.reasoning import HARMONY
from foveal.prompts.chat import ChatOptions
from foveal.prompts.modalities import io_options
from foveal.prompts.processor import Prompt, PromptProcessor
from foveal.protocols.bodies import Conversation
from foveal.protocols.errors import APIError
from foveal.protocols.served import ServedModel
from foveal.utils import checks

BUDGETS = {"none": 0, "minimal": 256, "low": 1024}  # In tokens. A higher effort has no limit.
# No open model has a setting for this, so it is told in words.
VERBOSITIES = {
    "low": "Keep your answers short.",
    "medium": "",
    "high": "Give thorough and detailed answers.",
}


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
            body.tools and [_without_hints(tool) for tool in body.tools],
            _template_variables(served, body),
            VERBOSITIES[body.verbosity],
        )
        return prompts.from_chat(body.messages, options, media, body.tokenization, body.cache_salt)


def budget_of_effort(served: ServedModel, body: Conversation) -> int | None:
    """Limits the thought, where the template has no word for so low an effort."""
    grammars = served.client.builder.rules.grammars
    if not (grammars.splits_reasoning and body.reasoning_effort in BUDGETS and grammars.thinking):
        return None
    template = served.client.prompts.tokenizer.template(body.chat_template, body.tools)
    is_told = template.uses("reasoning_effort") and body.reasoning_effort == "low"
    return None if is_told else BUDGETS[str(body.reasoning_effort)]


def _without_hints(tool: dict[str, Any]) -> dict[str, Any]:
    """A template would write a hint for another server's cache into the prompt."""
    return {key: value for key, value in tool.items() if key != "cache_control"}


def _media_options(served: ServedModel, body: Conversation) -> dict[str, Any]:
    with checks.about("media_io_kwargs"):
        options = io_options(body.media_io_kwargs) | body.mm_processor_kwargs
    if body.max_image_tokens:
        options["max_image_tokens"] = body.max_image_tokens
    media = served.client.prompts.media
    if options and media and not served.options.trust_request_mm_kwargs:
        with checks.about("mm_processor_kwargs"):
            media.require_bounded(options)
    return options


def _template_variables(served: ServedModel, body: Conversation) -> dict[str, Any]:
    implied: dict[str, dict[str, Any]] = {}
    grammars = served.client.builder.rules.grammars
    thinking = grammars.thinking if grammars.splits_reasoning else None
    if body.documents:
        implied["documents"] = {"documents": body.documents}
    if effort := body.reasoning_effort:
        is_harmony = thinking and thinking.markers is HARMONY  # It knows nothing below "low".
        implied["reasoning_effort"] = {
            "reasoning_effort": "low" if is_harmony and effort in BUDGETS else effort,
            "enable_thinking": effort != "none",
        }
    variables = dict(served.options.default_chat_template_kwargs or {})
    for field, values in implied.items():
        template = served.client.prompts.tokenizer.template(body.chat_template, body.tools)
        if any(map(template.uses, values)):
            variables |= values
        elif field != "reasoning_effort":  # An effort sets a budget, or means nothing to the model.
            raise APIError(f"this model's chat template has no place for {field}", field)
    return variables | body.chat_template_kwargs
