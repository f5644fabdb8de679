"""`foveal chat`: one streamed answer, or a conversation."""

import argparse
import contextlib
import re
import sys
from typing import TYPE_CHECKING, Any

from foveal.cli.flags import add_engine_flags, engine_options, flag
from foveal.cli.media import read_part
from foveal.cli.parsing import QUOTE_THE_QUESTION, Parser
from foveal.errors import FovealError
from foveal.sampling_params import RequestOutputKind, SamplingParams

if TYPE_CHECKING:
    from foveal.engine.engine import Engine

SAMPLING_FLAGS = {
    "temperature": (float, "from 0, which is greedy, to 2"),
    "top_p": (float, "draw from the likeliest tokens that add up to this probability"),
    "top_k": (int, "draw from this many of the likeliest tokens"),
    "max_tokens": (int, "the longest answer"),
}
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
    parser.add_argument("--system-prompt", metavar="TEXT", help="the system message")
    sampling = parser.add_argument_group(
        "sampling", "The defaults are the model's own. If it has none, the answer is greedy."
    )
    for name, (kind, meaning) in SAMPLING_FLAGS.items():
        sampling.add_argument(
            flag(name), type=kind, metavar="N" if kind is int else "X", help=meaning
        )
    add_engine_flags(parser)
    return parser


def run(arguments: argparse.Namespace) -> None:
    from foveal.engine.engine import open_engine

    given = {k: v for k, v in vars(arguments).items() if k in SAMPLING_FLAGS and v is not None}
    # Slips in these should not wait for a model to load.
    SamplingParams(**given)
    media = [read_part(source) for source in arguments.image]

    engine = open_engine(engine_options(arguments))
    chosen: dict[str, Any] = {"max_tokens": None} | engine.builder.sampling_defaults | given
    chosen.setdefault("temperature", 1.0 if chosen.keys() & {"top_p", "top_k"} else 0.0)
    params = SamplingParams(**chosen, output_kind=RequestOutputKind.DELTA)
    conversation = ChatSession(engine, params, arguments.system_prompt, media)
    if arguments.question is None:
        _converse(conversation)
    else:
        conversation.ask(arguments.question)


class ChatSession:
    def __init__(
        self, engine: "Engine", params: SamplingParams, system: str | None, media: list[Any]
    ) -> None:
        self._engine = engine
        self._params = params
        self._opening: list[Any] = [{"role": "system", "content": system}] if system else []
        self._messages = self._opening
        self.media = media  # For the next question.

    def clear(self) -> None:
        self._messages, self.media = self._opening, []

    def ask(self, question: str) -> None:
        """Prints the answer as it comes. A turn that fails or is interrupted is forgotten."""
        from foveal.prompts.chat import ChatOptions

        content = [*self.media, {"type": "text", "text": question}]
        messages = [*self._messages, {"role": "user", "content": content}]
        self._engine.add(
            "chat", self._engine.prompts.from_chat(messages, ChatOptions()), self._params
        )
        answer, reason = "", None
        try:
            while self._engine.busy:
                for output in self._engine.step():
                    text, reason = output.outputs[0].text, output.outputs[0].finish_reason
                    text = text if answer else text.lstrip()
                    answer += text
                    shown = CONTROL_CHARACTERS.sub("", text) if sys.stdout.isatty() else text
                    print(shown, end="", flush=True)
        finally:
            self._engine.abort("chat")
            print(flush=True)
        if reason == "error":
            raise FovealError("the model's logits are not finite, so its weights may be damaged")
        if reason == "length":
            print("foveal: the answer was cut off by --max-tokens or the context", file=sys.stderr)
        self._messages, self.media = [*messages, {"role": "assistant", "content": answer}], []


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
