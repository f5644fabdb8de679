"""The options that several commands share."""

from dataclasses import dataclass
from typing import Any

from foveal.parsers.calls import FORMATS
from foveal.sampling_params import SamplingParams
from foveal.utils.options import Options, option


@dataclass
class ProtocolOptions(Options):
    """How a body is read, by the server and by a batch job."""

    served_model_name: list[str] | None = option(None, list, "its names (default: MODEL)")
    chat_template_content_format: str = option(
        "auto", str, "what a template is given", choices=("auto", "string", "openai")
    )
    default_chat_template_kwargs: dict[str, Any] | None = option(
        None, dict, "variables for every chat's template"
    )
    trust_request_chat_template: bool = option(False, bool, "let a request bring a template")
    trust_request_mm_kwargs: bool = option(False, bool, "let a request ask for larger images")
    enable_auto_tool_choice: bool = option(True, bool, "let the model choose to call a tool")
    exclude_tools_when_tool_choice_none: bool = option(
        False, bool, "then leave them out of the prompt"
    )
    return_tokens_as_token_ids: bool = option(False, bool, "write logprobs' tokens as token_id:N")
    enable_force_include_usage: bool = option(False, bool, "put the usage in every chunk")
    tool_call_parser: str | None = option(
        None, str, "the format of calls (default: the model's)", choices=tuple(FORMATS)
    )
    truncate_prompt_tokens: int | None = option(
        None, int, "cut a longer text to embed or score; -1 is to the context", low=-1
    )
    openai_token_ids: bool = option(
        False, bool, "read all token ids to embed as OpenAI's, which LangChain sends"
    )


@dataclass
class AnswerOptions(Options):
    """What `foveal chat` and a batch job ask of every answer."""

    system_prompt: str | None = option(None, str, "the system message")
    max_tokens: int | None = option(None, int, "(default: the model's, else the context)")
    temperature: float | None = option(None, float, "0 to 2 (default: the model's, else greedy)")
    top_p: float | None = option(None, float, "the mass to draw within (default: the model's)")
    top_k: int | None = option(None, int, "the tokens to draw among (default: the model's)")
    no_repeat_ngram_size: int | None = option(None, int, "let no run of so many tokens repeat")

    def __post_init__(self) -> None:
        super().__post_init__()
        SamplingParams(**self.sampling)

    @property
    def sampling(self) -> dict[str, Any]:
        names = "max_tokens", "temperature", "top_p", "top_k", "no_repeat_ngram_size"
        return {name: value for name in names if (value := getattr(self, name)) is not None}
