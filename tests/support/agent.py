"""A vision model with a script: it thinks and calls a tool if it has one, and else it answers."""

import ast
import re
from itertools import pairwise

from tokenizers import Tokenizer

from support import checkpoints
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
    longer = {"text_config": checkpoints.TEXT_CONFIG | {"max_position_embeddings": 4096}}
    checkpoints.copy_with(source, folder, config=longer, chat_template={"chat_template": TEMPLATE})
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_tokens([token for script in SCRIPTS for token in script])
    tokenizer.save(str(folder / "tokenizer.json"))
    steps = [pair for s in SCRIPTS for pair in pairwise([*map(tokenizer.token_to_id, s), 2])]

    def recite(tensors):
        for name, values in tensors.items():
            values.fill_("norm" in name)
        for feature, (token, following) in enumerate(steps):
            tensors["model.text_model.embed_tokens.weight"][token, feature] = 1
            tensors["lm_head.weight"][following, feature] = 10
        # Where a schema rules out the script's answer, the model must still not start a thought.
        tensors["lm_head.weight"][tokenizer.token_to_id("<think>"), len(SCRIPTS[0])] = -10

    return checkpoints.copy_with(folder, folder, recite)


def running_agent(folder, *flags):
    compact = ["--structured-outputs-config.disable_any_whitespace", "true"]
    logs = ["--enable-log-requests", "--max-log-len", 9999]
    named = ["--served-model-name", NAME, "--reasoning-parser", "qwen3"]
    return running_server(folder, *named, *compact, *logs, *flags)


def last_prompt(server):
    return ast.literal_eval(re.findall(r"prompt of '.*?': (.*)", server.log)[-1])
