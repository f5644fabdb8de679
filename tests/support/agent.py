"""A vision model with a script: it thinks and calls a tool if it has one, and else it answers."""

import ast
import re

from support.scripted import save_scripted
from support.servers import running_server

THOUGHT, ANSWER, ARGUMENTS = "I will look it up.", "It is sunny.", {"city": "Paris"}
SCRIPTS = [
    [
        *("<CALL>", "<think>", "I will", " look it up.", "</think>", "<tool_call>"),
        *('\n{"name": "weather", "arguments": {"ci', 'ty": "Paris"}}\n', "</tool_call>"),
    ],
    ["<SAY>", "It is", " sunny."],
]
TEMPLATE = (
    "{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}<|im_start|>{{ m.role }}:"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{% for part in m.content %}{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}"
    "{% for call in m.tool_calls %}<tool_call>{{ call.function.name }}"
    "{{ call.function.arguments | tojson }}</tool_call>{% endfor %}"
    "<end_of_utterance>{% endfor %}"
    "{{ '<CALL>' if tools and messages[-1].role != 'tool' else '<SAY>' }}"
)
NAME = "agent"


def save_agent(source, folder):
    return save_scripted(source, folder, TEMPLATE, SCRIPTS, shunned=["<think>"])


def running_agent(folder, *flags):
    compact = ["--structured-outputs-config.disable_any_whitespace", "true"]
    logs = ["--enable-log-requests", "--max-log-len", 9999]
    named = ["--served-model-name", NAME, "--reasoning-parser", "qwen3"]
    return running_server(folder, *named, *compact, *logs, *flags)


def last_prompt(server):
    return ast.literal_eval(re.findall(r"prompt of '.*?': (.*)", server.log)[-1])
