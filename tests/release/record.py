"""Writes the folder for a new release, with that release installed: `python record.py`."""

import argparse
import base64
import contextlib
import dataclasses
import importlib
import json
import re
import shutil
import sys
import tempfile
from pathlib import Path
from unittest import mock

import surface

import foveal
from foveal import cli, options
from foveal.batch.options import SERVER_OPTIONS, BatchOptions
from foveal.server.options import ServerOptions

MODULES = {
    "foveal": None,  # Its `__all__`.
    "foveal.plugin": None,
    "foveal.sampling_params": None,
    "foveal.engine.arg_utils": None,
    "foveal.entrypoints.llm": None,
    "foveal.v1.engine.async_llm": None,
    "foveal.engine.async_llm_engine": None,
    "foveal.inputs": ["PromptType", "TextPrompt", "TokensPrompt"],
    "foveal.outputs": ["CompletionOutput", "Logprob", "RequestMetrics", "RequestOutput"],
}
# State whose types are not exported, so that no program has a use for it.
INTERNAL = ("Weights.checkpoint", "Weights.quantizer", "Weights.sharding", "Weights.slim_scopes")
# Each with the arguments that it cannot do without.
COMMANDS = [
    *("serve M", "chat M", "batch M IN -o OUT", "quantize M OUT", "verify M"),
    *("bench serve", "bench latency --model M", "bench throughput --model M", "bench limits"),
]
TOKENIZER_MEMBERS = (
    r"(en|de)code|(apply_)?chat_template|convert_|all_special|(bos|eos|pad)_|__len__"
)
SAMPLE_VALUES = ("1", "{}", "a=1", "ttft:1", "ttft", "{(1,1,1):1}")

PICTURE = base64.b64encode((surface.INPUTS / "1.png").read_bytes()).decode()
IMAGE = {"type": "image_url", "image_url": {"url": f"data:;base64,{PICTURE}", "detail": "low"}}
CHAT = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 3}
SEEN = {"messages": [{"role": "user", "content": [IMAGE, {"type": "text", "text": "What?"}]}]}
STREAM = {"stream": True, "stream_options": {"include_usage": True, "continuous_usage_stats": True}}
SAMPLING = {
    "model": "model",
    "n": 2,
    "best_of": 2,
    "seed": 1,
    "temperature": 0.5,
    "top_p": 0.9,
    "top_k": 9,
    "min_p": 0.1,
    "presence_penalty": 0.1,
    "frequency_penalty": 0.1,
    "repetition_penalty": 1.1,
    "logit_bias": {"60": 1},
    "allowed_token_ids": [70, 71, 72],
    "bad_words": ["dog"],
    "stop": ["dog"],
    "stop_token_ids": [9],
    "max_tokens": 3,
    "min_tokens": 1,
    "ignore_eos": True,
    "include_stop_str_in_output": True,
    "skip_special_tokens": False,
    "spaces_between_special_tokens": False,
    "user": "a",
    "prompt_logprobs": 1,
    "add_special_tokens": False,
    "cache_salt": "a",
    "priority": 1,
    "request_id": "a",
    "return_token_ids": True,
    "return_tokens_as_token_ids": True,
    "repetition_detection": {"max_pattern_size": 4, "min_count": 9},
    "echo": True,
}
CHAT_FIELDS = {
    "logprobs": True,
    "top_logprobs": 2,
    "max_completion_tokens": 3,
    "max_image_tokens": 9,
    "add_generation_prompt": True,
    "continue_final_message": False,
    "include_reasoning": True,
    "chat_template_kwargs": {"a": 1},
    "mm_processor_kwargs": {"do_image_splitting": False},
    "media_io_kwargs": {},
    "documents": [],
    "reasoning_effort": "none",
}
CALL = {
    "tools": [{"type": "function", "function": {"name": "rain"}}],
    "tool_choice": "required",
    "parallel_tool_calls": False,
    "max_tokens": 200,
    "seed": 0,
}
COMPLETION = {"prompt": "The cat", "logprobs": 2, "truncate_prompt_tokens": 9}
CONSTRAINTS = [
    {"response_format": {"type": "json_object"}},
    {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": {}}}},
    {"structured_outputs": {"regex": "a+"}},
    {"guided_json": {"type": "object"}, "guided_whitespace_pattern": " "},
    {"guided_regex": "a+"},
    {"guided_choice": ["a"]},
    {"guided_grammar": 'root ::= "a"'},
]
CHATS = [CHAT, SEEN | SAMPLING | CHAT_FIELDS, CHAT | CALL]
COMPLETIONS = [{"prompt": [[70, 71]]}, SAMPLING | COMPLETION]
REQUESTS = [
    *(("POST", "/v1/chat/completions", body | how) for body in CHATS for how in ({}, STREAM)),
    *(("POST", "/v1/chat/completions", CHAT | constraint) for constraint in CONSTRAINTS),
    *(("POST", "/v1/completions", body | how) for body in COMPLETIONS for how in ({}, STREAM)),
    ("POST", "/v1/chat/completions", CHAT | {"temperature": -1}),
    ("POST", "/v1/completions", {"prompt": "a", "model": "other"}),
    ("POST", "/tokenize", {"prompt": "The cat", "return_token_strs": True}),
    ("POST", "/tokenize", SEEN),
    ("POST", "/detokenize", {"tokens": [70]}),
    *(("GET", path, None) for path in ("/", "/health", "/ping", "/version", "/load", "/metrics")),
    *(("GET", path, None) for path in ("/v1/models", "/v1/models/model")),
    *(("HEAD", "/health", None), ("POST", "/ping", None)),
]


def names():
    return {
        module: {
            path: found
            for name in listed or importlib.import_module(module).__all__
            for path, found in surface.describe(module, name).items()
            if path not in INTERNAL
        }
        for module, listed in MODULES.items()
    }


def keywords():
    def defaults(kind, only=()):
        fields = [f for f in dataclasses.fields(kind) if f.metadata]
        return {f.name: f.default for f in fields if not only or f.name in only}

    engine = defaults(options.EngineOptions) | dict.fromkeys(
        [*options.NO_EFFECT, *options.SYNONYMS]
    )
    engine |= {name: values[0] for name, values in options.FIXED.items()}
    return {
        "LLM": engine,
        "run_batch": defaults(BatchOptions) | defaults(ServerOptions, SERVER_OPTIONS),
    }


def flags(command):
    """Each spelling, hidden ones too, with a value that it takes."""
    parse = "parse_known_intermixed_args"
    with (
        mock.patch.object(argparse.ArgumentParser, parse, autospec=True) as parsing,
        contextlib.suppress(SystemExit),
    ):
        parsing.side_effect = SystemExit
        cli.main(command.split())
    return [
        " ".join([spelling, *_sample(action)])
        for action in parsing.call_args.args[0]._actions
        for spelling in action.option_strings
        if action.dest != "help"
    ]


def _sample(action):
    if action.nargs == 0:
        return []
    for text in action.choices or SAMPLE_VALUES:
        with contextlib.suppress(ValueError, argparse.ArgumentTypeError):
            (action.type or str)(text)
            return [text]
    raise AssertionError(f"no sample value suits {action.dest}")


def record(work, out):
    plugin = Path(__file__).parents[2] / "examples" / "plugin"
    shutil.copy(plugin / "patchwork.py", out)
    sys.path.append(str(plugin))
    foveal.register_model("PatchworkForCausalLM", "patchwork:FAMILY")
    surface.run(work, "quantize", "model", out / "nf4")
    for name, arguments in surface.OFFLINE_BENCHMARKS.items():
        surface.run(work, "bench", name, *arguments, "--output-json", out / f"{name}.json")
    with surface.server(work) as (url, _):
        replies = [[*asked, sorted(surface.reply_shape(url, *asked))] for asked in REQUESTS]
        surface.run(work, *surface.SERVING_BENCHMARK, "--base-url", url, "--result-dir", out)

    surface.run(work, *surface.JOB, "--max-num-seqs", "1")
    shutil.copy(work / "rows.jsonl", out / "finished.jsonl")
    shutil.copy(work / "rows.jsonl.job.json", out)
    rows = (work / "rows.jsonl").read_text().splitlines(keepends=True)
    (out / "rows.jsonl").write_text("".join(rows[:3]) + rows[3][:20])  # As `kill -9` may leave it.

    tokenizer = foveal.LLM(work / "model").get_tokenizer()
    facts = {
        "names": names(),
        "keywords": keywords(),
        "tokenizer": [n for n in dir(tokenizer) if re.match(TOKENIZER_MEMBERS, n)],
        "flags": {command: flags(command) for command in COMMANDS},
        "replies": replies,
        "logprobs": {
            "nf4": surface.logprobs(out / "nf4", "<image>"),
            "patchwork": surface.logprobs(work / "patchwork", "<picture>"),
        },
    }
    (out / "surface.json").write_text(json.dumps(facts, indent=1) + "\n")


if __name__ == "__main__":
    (folder := Path(__file__).resolve().with_name(foveal.__version__)).mkdir()
    with tempfile.TemporaryDirectory() as scratch:
        record(Path(shutil.copytree(surface.INPUTS, f"{scratch}/work")), folder)
