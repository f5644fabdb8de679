"""`foveal chat`: one streamed answer, or a conversation."""

import argparse
import contextlib
import re
import sys
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TextIO

from foveal.cli.flags import add_engine_flags, add_flags, engine_options, options_from
from foveal.cli.media import read_part
from foveal.cli.parsing import QUOTE_THE_QUESTION, Parser
from foveal.errors import FovealError
from foveal.protocols.options import AnswerOptions
from foveal.sampling_params import RequestOutputKind, SamplingParams

if TYPE_CHECKING:
    from foveal.serving.client import EngineClient

HELP = "/image PATH adds an image, a PDF or a video, /clear starts over, Ctrl-D leaves."
# A model's text must not drive the terminal.
CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def parser() -> Parser:
    parser = Parser(
        "chat",
        "MODEL [--image PATH]... [flags] [QUESTION]",
        "Streams a model's answer.",
        surplus=QUOTE_THE_QUESTION,
    )
    parser.add_model()
    parser.add_argument(
        "question", metavar="QUESTION", nargs="?", help="with none, it starts a conversation"
    )
    parser.add_argument(
        "--image",
        "--file",
        action="append",
        default=[],
        metavar="PATH",
        help="an image, a PDF, a TIFF or a video, or the URL of one; repeat it for several",
    )
    add_flags(parser, "answer", AnswerOptions)
    add_engine_flags(parser)
    return parser


def run(arguments: argparse.Namespace) -> None:
    from foveal.serving.client import EngineClient

    # A bad flag or file is reported before the model loads.
    asked = options_from(arguments, AnswerOptions)
    media = [read_part(source) for source in arguments.image]

    client = EngineClient(engine_options(arguments).for_one_request())
    chosen: dict[str, Any] = (
        {"max_tokens": None} | client.builder.sampling_defaults | asked.sampling
    )
    chosen.setdefault("temperature", 1.0 if chosen.keys() & {"top_p", "top_k"} else 0.0)
    params = SamplingParams(**chosen, output_kind=RequestOutputKind.DELTA)
    conversation = ChatSession(client, params, asked.system_prompt, media)
    if arguments.question is None:
        _converse(conversation)
    else:
        conversation.ask(arguments.question)


class ChatSession:
    def __init__(
        self, client: "EngineClient", params: SamplingParams, system: str | None, media: list[Any]
    ) -> None:
        self._client = client
        self._params = params
        self._opening: list[Any] = [{"role": "system", "content": system}] if system else []
        self._messages = self._opening
        self.media = media  # For the next question.

    def clear(self) -> None:
        self._messages, self.media = self._opening, []

    def ask(self, question: str) -> None:
        """Prints the answer as it comes, and its thought to stderr. A failed turn is forgotten."""
        from foveal.parsers.splitter import Splitter, hides_markers
        from foveal.prompts.chat import ChatOptions
        from foveal.serving.client import Submission

        content = [*self.media, {"type": "text", "text": question}]
        messages = [*self._messages, {"role": "user", "content": content}]
        prompt = self._client.prompts.from_chat(messages, ChatOptions())
        reasoning = self._client.builder.rules.grammars.reasoning
        splitter, answer, reason = Splitter.after(prompt.token_ids, reasoning), "", None
        hides = hides_markers(self._client.prompts.tokenizer, reasoning, None)
        params, was_thinking = replace(self._params, skip_special_tokens=not hides), False
        try:
            with self._client.stream() as stream:
                stream.add([Submission("chat", lambda: prompt, params)])
                for output in stream:
                    text, reason = output.outputs[0].text, output.outputs[0].finish_reason
                    piece = splitter.feed(text, reason is not None, reason != "stop")
                    text = piece.content if answer else piece.content.lstrip()
                    was_thinking |= bool(piece.reasoning)
                    ends_thought = was_thinking and bool(text) and not answer
                    _show(piece.reasoning + "\n\n" * ends_thought, sys.stderr)
                    _show(text, sys.stdout)
                    answer += text
        finally:
            print(flush=True)
        if reason == "error":
            raise FovealError("the model's logits are not finite, so its weights may be damaged")
        if reason == "length":
            print("foveal: the answer was cut off by --max-tokens or the context", file=sys.stderr)
        self._messages, self.media = [*messages, {"role": "assistant", "content": answer}], []


def _show(text: str, file: TextIO) -> None:
    print(
        CONTROL_CHARACTERS.sub("", text) if file.isatty() else text, end="", file=file, flush=True
    )


def _converse(conversation: ChatSession) -> None:
    interactive = sys.stdin.isatty()
    if interactive:
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401  (gives input() editing and history)
        print(HELP, file=sys.stderr)
    while True:
        try:
            line = input("> " if interactive and sys.stdout.isatty() else "").strip()
        except EOFError:
            return
        command, _, rest = line.partition(" ")
        try:
            if command in ("/image", "/file"):
                conversation.media.append(read_part(rest.strip().strip("'\"")))
            elif line == "/clear":
                conversation.clear()
            elif line:
                conversation.ask(line)
        except (FovealError, KeyboardInterrupt) as error:
            if not interactive:
                raise
            print(f"foveal: {str(error) or 'interrupted'}", file=sys.stderr)
