"""Tokens a second on natural tasks, over HTTP: with drafts off, by default, and for peers.

The model is SmolLM2-1.7B. A figure is the tokens after each answer's first, over the time that they
took. Every engine first answers some other questions, and is then left idle for a moment.
A peer is started by its `commands.lm`.
"""

import calendar
import colorsys
import fnmatch
import inspect
import json
import shlex
import textwrap
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.common.engines import FOVEAL, foveal_engine, read_peers
from benchmarks.common.flags import new_parser
from benchmarks.common.measuring import heading, in_turns, row
from benchmarks.common.servers import Server
from benchmarks.common.workloads import LARGER_LM, LM
from foveal import FovealError
from foveal.hub import download as hub

Body = dict[str, Any]

OFF, TOKENS = f"{FOVEAL}, drafts off", 100
WARM_UP = ["Describe a thunderstorm.", "What does a compiler do?", "How is cheese made?"]
QUESTIONS = [
    "Why did the Roman Republic become an empire?",
    "Write a short story about a lighthouse keeper who loses her glasses.",
    "How should I prepare for my first half marathon?",
    "Explain the difference between weather and climate to a teenager.",
    "Draft an email that asks my landlord to repair the heating.",
]
# Functions of Python's own library, each with a change to make.
EDITS = [
    (colorsys.rgb_to_hsv, "Rename the variable maxc to brightest"),
    (calendar.monthrange, "Rename the variable ndays to length"),
    (fnmatch.filter, "Rename the variable result to kept"),
    (textwrap.indent, "Add type annotations to the parameters"),
    (shlex.quote, "Rename the parameter s to word"),
]
# These are others, since a peer's drafts would remember the answers to those.
PREDICTED_EDITS = [
    (colorsys.rgb_to_hls, "Rename the variable minc to darkest"),
    (calendar.leapdays, "Rename the parameter y1 to first"),
    (fnmatch.fnmatch, "Rename the parameter pat to pattern"),
    (textwrap.shorten, "Add type annotations to the parameters"),
    (shlex.split, "Rename the variable lex to lexer"),
]
LISTINGS = [
    "Harbor View Apartments at 18 Quay Street in Portsmouth has a bright two-bedroom flat for "
    "1450 a month. It comes with a balcony, a dishwasher and covered parking. Call the letting "
    "office on 555-0142. No smoking, and no dogs.",
    "For rent in Leeds: a three-bedroom terraced house, 7 Alder Grove, at 1100 monthly. There is "
    "a small garden, gas heating and a new kitchen. The building is known as Alder Cottages. "
    "Students are not accepted. Phone 555-0177.",
    "The Old Mill, 240 River Road, Shrewsbury. This converted one-bedroom loft has exposed beams, "
    "a lift and secure bicycle storage, for 925 a month. The minimum stay is twelve months. "
    "Enquiries to 555-0119.",
    "A four-bedroom farmhouse called Windrush, at 2 Mill Lane outside Cirencester, is free from "
    "March at 2300 a month. It offers a wood stove, two paddocks and fast broadband. Tenants must "
    "keep up the hedges. Ring 555-0163.",
    "Studio with one bedroom in Tower Court, 55 Canal Walk, Manchester, 850 per month, including "
    "a gym, a concierge and underfloor heating. No pets, and no parties after eleven. Contact "
    "555-0108.",
]
TEXT, TEXTS = {"type": "string"}, {"type": "array", "items": {"type": "string"}}
FIELDS = {"building_name": TEXT, "street_address": TEXT, "city": TEXT}
FIELDS |= {"number_of_bedrooms": {"type": "integer"}, "monthly_rent": {"type": "integer"}}
FIELDS |= {"amenities": TEXTS, "restrictions": TEXTS, "phone_number": TEXT}
SCHEMA = {"type": "object", "properties": FIELDS, "required": [*FIELDS]}
TOOLS = {
    "search_files": {"folder": "string", "pattern": "string", "ignore_case": "boolean"},
    "write_file": {"path": "string", "content": "string"},
    "run_command": {"command": "string", "working_folder": "string"},
    "create_ticket": {"title": "string", "description": "string", "priority": "string"},
}
# The tools are in the prompt, in the form that the model was taught, so all engines get one text.
AGENT = f"""You have these tools:
<tools>{json.dumps([{"name": name, "parameters": own} for name, own in TOOLS.items()])}</tools>

Answer with nothing but calls, in this form:
<tool_call>[{{"name": "tool", "arguments": {{"parameter": "value"}}}}]</tool_call>"""
JOBS = [
    "Search services/billing/invoices for the pattern deprecated_tax_rate, in any case, and then "
    "run `pytest tests/test_invoices.py -x` in services/billing.",
    "Create a ticket of high priority, titled 'Export fails for large reports', with the "
    "description 'The CSV export times out once a report has more than fifty thousand rows.'",
    "Write 'Backups run every night at two, and are kept for thirty days.' to the file "
    "docs/operations/backups.md, and then run `git add docs/operations/backups.md` in the root.",
    "Run `npm install --save-dev eslint-plugin-import` in frontend/dashboard, and then search "
    "frontend/dashboard/src for the pattern useLegacyTheme.",
    "Open a low-priority ticket with the title 'Typo on the pricing page' and the description "
    "'The word annually is misspelled in the second column of the comparison table.'",
]


def chat(text: str, system: str = "You are a helpful assistant.", **fields: Any) -> Body:
    messages = [{"role": "system", "content": system}, {"role": "user", "content": text}]
    # Peers have other defaults for these.
    plain = {"temperature": 0, "top_k": 0, "top_p": 1, "min_p": 0, "seed": 0}
    streamed = {"stream": True, "stream_options": {"include_usage": True}}
    return {"messages": messages, "max_tokens": TOKENS, **plain, **streamed, **fields}


def edits(predicts: bool) -> Iterator[Body]:
    for function, change in PREDICTED_EDITS if predicts else EDITS:
        code = inspect.getsource(function)
        body = chat(
            f"```python\n{code}```\n\n{change}. Reply with the whole function, and no more."
        )
        yield body | {"prediction": {"type": "content", "content": code}} if predicts else body


def extraction(text: str) -> Body:
    form = {"type": "json_schema", "json_schema": {"name": "listing", "schema": SCHEMA}}
    return chat(
        f"Extract this listing as JSON: {', '.join(FIELDS)}.\n\n{text}", response_format=form
    )


TASKS: dict[str, Callable[[], Iterator[Body]]] = {
    "prose": partial(map, chat, QUESTIONS),
    "prose-0.7": partial(map, partial(chat, temperature=0.7), QUESTIONS),
    "editing": partial(edits, False),
    "prediction": partial(edits, True),
    "json": partial(map, extraction, LISTINGS),
    "tools": partial(map, partial(chat, system=AGENT), JOBS),
}


class Answer(NamedTuple):
    text: str
    tokens: int
    seconds: float


def ask(server: Server, body: Body) -> Answer:
    texts, times, tokens = [], [], 0
    with server.turn():
        for event in server.events("/v1/chat/completions", body):
            tokens = (event.get("usage") or {}).get("completion_tokens", tokens)
            if event["choices"] and (text := event["choices"][0]["delta"].get("content")):
                texts.append(text)
            if texts:
                times.append(time.monotonic())
    return Answer("".join(texts), tokens - 1, times[-1] - times[0])


parser = new_parser(__doc__, "--peers", rounds=len(QUESTIONS))
parser.add_argument("tasks", nargs="+", choices=TASKS, metavar="TASK", help=", ".join(TASKS))
parser.add_argument("--model", default=LARGER_LM, help="or a GGUF file of it")
parser.add_argument("--idle", type=float, default=15, help="in seconds (default: %(default)s)")


def main(tasks: list[str], model: str, peers: Path | None, rounds: int, idle: float) -> None:
    engines = [
        foveal_engine(OFF),
        foveal_engine(drafts=True),
        *(read_peers(peers) if peers else []),
    ]
    with ExitStack() as stack:
        servers = [stack.enter_context(e.started(LM, hub.locate(model))) for e in engines]
        # Only Foveal's drafts have anything to learn, or to make while it is idle.
        for server in servers:
            for question in WARM_UP if server is servers[1] else WARM_UP[:1]:
                ask(server, chat(question, max_tokens=2 * TOKENS if server is servers[1] else 8))
        with servers[1].turn():
            time.sleep(idle)
        print(heading("Task", "Tokens", *(e.name for e in engines), "Against off", "Against peers"))
        for task in tasks:
            # A salt for each task keeps one's answers from being drafts for the next.
            bodies = [body | {"cache_salt": task} for body in TASKS[task]()][:rounds]
            sides = in_turns(lambda server, n, b=bodies: ask(server, b[n]), servers, len(bodies))
            if [each.text for each in sides[0]] != [each.text for each in sides[1]]:
                raise FovealError(f"{task}: drafts have changed an answer")
            tokens = [sum(each.tokens for each in side) for side in sides]
            off, on, *others = (
                n / sum(a.seconds for a in s) for n, s in zip(tokens, sides, strict=True)
            )
            best = f"{on / max(others):.2f}x" if others else ""
            print(
                row(
                    task,
                    tokens[0],
                    *(f"{x:.1f}" for x in (off, on, *others)),
                    f"{on / off:.2f}x",
                    best,
                )
            )
