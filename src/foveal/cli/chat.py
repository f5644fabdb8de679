"""`foveal chat`: one streamed answer, or a conversation."""

import argparse
import contextlib
import re
import sys
from collections.abc import Callable
from typing import Any, TextIO

from foveal.cli.media import piped_parts, read_part
from foveal.cli.table import suggestions, table
from foveal.errors import FovealError
from foveal.flags import (
    MODEL_HELP,
    QUOTE_THE_QUESTION,
    Parser,
    add_engine_flags,
    add_flags,
    engine_options,
    options_from,
)
from foveal.hub.names import size_text
from foveal.options import EngineOptions
from foveal.protocols.options import AnswerOptions
from foveal.utils.options import flag

# It takes messages, shows each piece's thought and text, and returns the finish reason.
Answer = Callable[[list[Any], Callable[[str, str], None]], str | None]

GREETING = "/? lists the commands, and /bye leaves."
HELP = """\
/file PATH   adds an image, a PDF, a video, a recording or a text to the next question
/image PATH  does the same, but takes no text
/clear       starts over
/bye         leaves, as Ctrl-D does
/?           shows this
Ctrl-C stops an answer."""
# A model's text must not drive the terminal.
CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def parser() -> Parser:
    parser = Parser(
        "chat",
        "(MODEL | --url URL) [--image PATH]... [--file PATH]... [flags] [QUESTION]",
        "Streams a model's answer. What is piped in goes before the question.",
        surplus=QUOTE_THE_QUESTION,
    )
    parser.add_argument("model", metavar="MODEL", nargs="?", help=MODEL_HELP)
    parser.add_argument(
        "question", metavar="QUESTION", nargs="?", help="with none, it starts a conversation"
    )
    for name, help_ in (
        ("--image", "an image, a PDF, a TIFF or a video, or the URL of one; repeat it for several"),
        ("--file", "any of those, or a text"),
    ):
        parser.add_argument(
            name,
            action="append",
            dest="files",
            default=[],
            type=lambda source, name=name: (source, name == "--file"),
            metavar="PATH",
            help=help_,
        )
    parser.add_argument("--quick", help=argparse.SUPPRESS)
    parser.add_argument("--url", help="talk to a server instead, such as http://127.0.0.1:8000/v1")
    parser.add_argument(
        "--model-name", metavar="NAME", help="that server's model (default: one that chats)"
    )
    parser.add_argument("--api-key", metavar="KEY", help="its key (default: VLLM_API_KEY)")
    add_flags(parser, "answer", AnswerOptions)
    add_engine_flags(parser)
    return parser


def parse(words: list[str]) -> argparse.Namespace:
    flags = parser()
    arguments = flags.parse(words)
    if arguments.url:  # The server has the model, so the first word is the question.
        if arguments.question is not None:
            flags.error("with --url there is no MODEL; --model-name chooses among the server's")
        arguments.question, arguments.model = arguments.model, None
        if given := vars(arguments).keys() & set(EngineOptions.keywords()) - {
            "model",
            "skip_special_tokens",
        }:
            flags.error(
                f"{flag(min(given))} has no use with --url, since the server has the engine"
            )
    elif not arguments.model:
        choices = _choices(getattr(arguments, "download_dir", None))
        flags.error(f"MODEL is missing; name one, or a server with --url.{choices}")
    elif arguments.model_name or arguments.api_key:
        flags.error("--model-name and --api-key need --url")
    if arguments.quick is not None:
        if arguments.question is not None:
            flags.error("QUESTION and --quick are the same thing; give one")
        arguments.question = arguments.quick
    return arguments


def _choices(cache_dir: str | None) -> str:
    from foveal.hub.stores import stored_models
    from foveal.serving.description import describe
    from foveal.worker.weights_plan import machine_bytes

    options = EngineOptions("", download_dir=cache_dir)
    found = {model.name: describe(model, options) for model in stored_models(cache_dir)}
    rows = [
        (name, size_text(about.memory), ", ".join(("text", *about.modalities)))
        for name, about in found.items()
        if about.kind == "chat" and about.fits
    ]
    lists = {
        "These are on this machine": table(rows, indent="  "),
        "These are downloaded when you name one": suggestions(found, machine_bytes(options)),
    }
    return "".join(f"\n\n{title}:\n{lines}" for title, lines in lists.items() if lines)


def run(arguments: argparse.Namespace) -> None:
    # A bad flag or file is reported before the model loads.
    asked = options_from(arguments, AnswerOptions)
    parts = [read_part(source, takes_text) for source, takes_text in arguments.files]
    if arguments.question is not None and "/dev/stdin" not in dict(arguments.files):
        parts += piped_parts()
    answer: Answer
    if arguments.url:
        from foveal.cli.chat_server import RemoteModel

        own = {k: v for k, v in vars(arguments).items() if k == "skip_special_tokens"}
        answer = RemoteModel(
            arguments.url, arguments.model_name, arguments.api_key, asked.sampling | own
        )
    else:
        from foveal.cli.chat_engine import LocalModel

        answer = LocalModel(engine_options(arguments).for_one_request(), asked.sampling)
    conversation = ChatSession(answer, asked.system_prompt, parts)
    if arguments.question is None:
        _converse(conversation)
    else:
        conversation.ask(arguments.question)


class ChatSession:
    def __init__(self, answer: Answer, system: str | None, parts: list[Any]) -> None:
        self._answer = answer
        self._opening: list[Any] = [{"role": "system", "content": system}] if system else []
        self._messages = self._opening
        self.parts = parts  # For the next question.

    def clear(self) -> None:
        self._messages, self.parts = self._opening, []

    def ask(self, question: str) -> None:
        """Prints the answer as it comes, and its thought to stderr. A failed turn is forgotten."""
        content = _with_texts_joined([*self.parts, {"type": "text", "text": question}])
        messages = [*self._messages, {"role": "user", "content": content}]
        answer, was_thinking = "", False

        def show(thought: str, text: str) -> None:
            nonlocal answer, was_thinking
            text = text if answer else text.lstrip()
            was_thinking |= bool(thought)
            ends_thought = was_thinking and bool(text) and not answer
            _show(thought + "\n\n" * ends_thought, sys.stderr)
            _show(text, sys.stdout)
            answer += text

        try:
            reason = self._answer(messages, show)
        except BaseException:
            if answer or was_thinking:
                print(flush=True)
            raise
        print(flush=True)
        if reason == "error":
            raise FovealError("the model's logits are not finite, so its weights may be damaged")
        if reason == "length":
            print("foveal: the answer was cut off by --max-tokens or the context", file=sys.stderr)
        self._messages, self.parts = [*messages, {"role": "assistant", "content": answer}], []


def _with_texts_joined(parts: list[Any]) -> list[Any]:
    """Many templates put nothing between one text and the next."""
    joined: list[Any] = []
    for part in parts:
        if joined and joined[-1]["type"] == part["type"] == "text":
            joined[-1] = part | {"text": f"{joined[-1]['text']}\n\n{part['text']}"}
        else:
            joined.append(part)
    return joined


def _show(text: str, file: TextIO) -> None:
    print(
        CONTROL_CHARACTERS.sub("", text) if file.isatty() else text, end="", file=file, flush=True
    )


def _converse(conversation: ChatSession) -> None:
    interactive = sys.stdin.isatty()
    if interactive:
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401  (gives input() editing and history)
        print(GREETING, file=sys.stderr)
    while True:
        try:
            line = input("> " if interactive and sys.stdout.isatty() else "").strip()
        except EOFError:
            return
        command, _, rest = line.partition(" ")
        try:
            if command in ("/image", "/file"):
                conversation.parts.append(read_part(rest.strip().strip("'\""), command == "/file"))
            elif line in ("/bye", "/exit", "/quit"):
                return
            elif line in ("/?", "/help"):
                print(HELP, file=sys.stderr)
            elif line == "/clear":
                conversation.clear()
            elif line:
                conversation.ask(line)
        except (FovealError, KeyboardInterrupt) as error:
            if not interactive:
                raise
            print(f"foveal: {str(error) or 'interrupted'}", file=sys.stderr)
