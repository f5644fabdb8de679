"""Times an option with and without, in turns. The model is SmolLM2-135M, for most.

With --baseline, it times this Foveal against another install or other settings, over HTTP. The
cases are then the race's workloads, and `ready`, which is the start of a server.
"""

import itertools
import json
import tempfile
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from statistics import fmean, median
from typing import Any

import numpy as np
from safetensors.numpy import save_file

from benchmarks.common.checkpoints import locate
from benchmarks.common.engines import foveal_engine
from benchmarks.common.flags import new_parser
from benchmarks.common.measuring import heading, in_turns, per_token, ratios, row, spread, timed
from benchmarks.common.rounds import run_round, warm_up
from benchmarks.common.servers import NO_ACCESS_LOG, NO_DRAFTS, Server, foveal_server
from benchmarks.common.workloads import (
    DOCLING,
    LARGER_LM,
    LM,
    VLM,
    WORKLOADS,
    Workload,
    token_request,
)
from foveal import LLM, FovealError, InputError, LoRARequest, SamplingParams
from foveal.hub import download as hub

CODE = '''def read_scores(path):
    """Reads a file of names and scores, and returns the mean score of each name."""
    totals, counts = {}, {}
    with open(path, encoding="utf-8") as file:
        for number, line in enumerate(file, start=1):
            name, _, score = line.strip().partition(",")
            if not score:
                raise ValueError(f"line {number} of {path} has no score")
            totals[name] = totals.get(name, 0) + float(score)
            counts[name] = counts.get(name, 0) + 1
    return {name: totals[name] / counts[name] for name in totals}
'''
QUESTIONS = [
    "Explain how the tides work.",
    "Write a Python function that merges two sorted lists.",
    "Give me a recipe for bread.",
    f"Add type annotations to this function:\n\n{CODE}",
]
PLAIN = {"device": "cpu", "speculative_config": {"method": "none"}}
ADAPTERS, RANK, AT_ONCE = 8, 16, 16
sampling = partial(SamplingParams, temperature=0, seed=0, max_tokens=96, ignore_eos=True)


def report(name: str, times: Sequence[Sequence[float]], pick: Callable = median) -> None:
    without, with_ = (f"{pick(side):.4g}" for side in times)
    print(row(name, len(times[0]), without, with_, spread(ratios(*times), ".3f")))


def pair(without: dict[str, Any], with_: dict[str, Any], model: str = LM) -> list[LLM]:
    return [LLM(model, disable_log_stats=False, **PLAIN | own) for own in (without, with_)]


def check_answers(name: str, outputs: Sequence[Sequence[Any]]) -> None:
    without, with_ = ([each.outputs[0].token_ids for each in side] for side in outputs)
    if without != with_:
        raise FovealError(f"{name}: the answer has changed")


def decode(
    name: str, llms: list[LLM], prompt: Any, rounds: int, is_exact: bool = True, **fields: Any
) -> None:
    def run(llm: LLM, _: int) -> Any:
        return llm.generate([prompt], sampling(**fields), use_tqdm=False)[0]

    outputs = in_turns(run, llms, 1 + rounds)  # The first warms up.
    if is_exact:
        check_answers(name, outputs)
    report(f"{name}, per token", [[*map(per_token, side[1:])] for side in outputs])


def screened_head(rounds: int) -> None:
    """It gains the most where the head is a large share of the bytes that a step reads."""
    prompt = token_request(0, 64).prompt
    for model, quantization in (LM, None), (LM, "w4a16"), (DOCLING, None):
        own = {"quantization": quantization}
        name = f"The screened head, {Path(model).name}, {quantization or 'bf16'}"
        decode(name, pair(own | {"screened_head": False}, own, model), prompt, rounds)


def failing_drafts(rounds: int) -> None:
    """The answer is noise. One engine runs both sides, as two differ by more than drafts cost."""
    from tests.support.engines import engine_of

    engine, seeds = engine_of(llm := LLM(LM, device="cpu")), itertools.count()

    def run(streams: int, speculator: Any, _: int) -> float:
        engine.speculator = speculator
        prompts = [token_request(seed, 510).prompt for seed in range(streams)]
        params = [sampling(temperature=2, seed=next(seeds), max_tokens=48) for _ in prompts]
        return fmean(map(per_token, llm.generate(prompts, params, use_tqdm=False)))

    sides = None, engine.speculator
    for streams in 1, 4, AT_ONCE:
        times = in_turns(partial(run, streams), sides, 1 + rounds)
        report(f"Drafts that fail, {streams} at once, per token", [side[1:] for side in times])


def kv_cache(rounds: int) -> None:
    llms, prompt = pair({}, {"kv_cache_dtype": "int8"}), token_request(0, 4000).prompt
    decode("An 8-bit KV cache, after 4,000", llms, prompt, rounds, is_exact=False, max_tokens=33)


def draft_model(_: int) -> None:
    """SmolLM2-135M drafts for SmolLM2-1.7B. A row is the sum over one answer to each question."""
    llms = pair({}, {"speculative_config": {"model": LM, "num_speculative_tokens": 3}}, LARGER_LM)

    def run(params: SamplingParams, llm: LLM, number: int) -> tuple[float, Any]:
        llm.reset_prefix_cache()
        chat = [{"role": "user", "content": QUESTIONS[number]}]
        seconds, [output] = timed(llm.chat, chat, params, use_tqdm=False)
        return seconds, output

    def drafts() -> np.ndarray:
        values = {metric.name: getattr(metric, "value", 0) for metric in llms[1].get_metrics()}
        return np.array([values[f"vllm:spec_decode_num_{k}_tokens"] for k in ("accepted", "draft")])

    in_turns(partial(run, sampling(max_tokens=1)), llms, 1)  # Warms up.
    # In this order, the first pays for finding that drafts fail, and the second for their return.
    for fields in {"temperature": 2}, {"temperature": 0}, {"temperature": 0.7, "top_p": 0.9}:
        before, name = drafts(), f"A draft model, at temperature {fields['temperature']}"
        sides = in_turns(partial(run, sampling(**fields)), llms, len(QUESTIONS))
        check_answers(name, [[output for _, output in side] for side in sides])
        name += ", {:.0f} of {:.0f} accepted".format(*drafts() - before)
        report(name, [[seconds for seconds, _ in side] for side in sides], sum)


def lora(rounds: int) -> None:
    prompts = [token_request(seed, 64).prompt for seed in range(AT_ONCE)]

    def run(side: tuple[LLM, list[LoRARequest] | None], _: int) -> float:
        (llm, loras), params = side, sampling(max_tokens=64)
        llm.reset_prefix_cache()
        return timed(llm.generate, prompts, params, lora_request=loras, use_tqdm=False)[0]

    with tempfile.TemporaryDirectory() as root:
        loras = [save_adapter(Path(root, str(n)), n) for n in range(ADAPTERS)]
        base, adapted = pair({}, {"enable_lora": True})
        times = in_turns(run, [(base, None), (adapted, loras * (AT_ONCE // ADAPTERS))], 1 + rounds)
    report(f"{ADAPTERS} adapters of rank {RANK}, {AT_ONCE} requests", [t[1:] for t in times])


def http(rounds: int) -> None:
    """The machine's speed changes within seconds, so the turns are short."""
    request, tokens = token_request(0, 510), 33  # It is cached after the first round.

    def run(side: LLM | Server, _: int) -> float:
        if isinstance(side, LLM):
            return per_token(side.generate(request.prompt, params, use_tqdm=False)[0])
        times = [*side.token_times(request, tokens)]
        return (times[-1] - times[0]) / (tokens - 1)

    llm, params = LLM(LM, **PLAIN), sampling(max_tokens=tokens)
    with foveal_server(LM, NO_ACCESS_LOG, NO_DRAFTS) as server:
        report("HTTP, per token", in_turns(run, [llm, server], rounds))


def ranks(rounds: int) -> None:
    """On SmolVLM's photo, with one core for each rank."""
    for mode in "data", "weights":
        settings = "--num-threads 1", f"--num-threads 1 -tp 2 --mm-encoder-tp-mode {mode}"
        race(f"Two ranks, `{mode}`", settings, WORKLOADS["photo"], hub.locate(VLM), rounds)


def save_adapter(folder: Path, seed: int) -> LoRARequest:
    """It changes every linear layer."""
    config = json.loads((hub.locate(LM) / "config.json").read_text())
    width, inner = config["hidden_size"], config["intermediate_size"]
    kv = width * config["num_key_value_heads"] // config["num_attention_heads"]
    shapes = {f"self_attn.{p}": (kv if p in "kv" else width, width) for p in "qkvo"}
    shapes |= {"mlp.gate": (inner, width), "mlp.up": (inner, width), "mlp.down": (width, inner)}
    normal = partial(np.random.default_rng(seed).standard_normal, dtype=np.float32)
    tensors = {
        f"model.layers.{layer}.{name}_proj.lora_{half}.weight": normal(size) / 100
        for layer in range(config["num_hidden_layers"])
        for name, (outputs, inputs) in shapes.items()
        for half, size in (("A", (RANK, inputs)), ("B", (outputs, RANK)))
    }
    folder.mkdir()
    settings = {"peft_type": "LORA", "base_model_name_or_path": LM}
    (folder / "adapter_config.json").write_text(json.dumps(settings))
    save_file(tensors, folder / "adapter_model.safetensors")
    return LoRARequest(folder.name, seed + 1, str(folder))


def starts(settings: Sequence[str], rounds: int) -> None:
    def ready(own: str, _: int) -> float:
        with foveal_engine(settings=own).started(model, hub.locate(model)) as server:
            return server.ready

    for model in LM, VLM:
        report(f"{model}, ready", in_turns(ready, settings, rounds))


def race(name: str, settings: Sequence[str], workload: Workload, path: Path, rounds: int) -> None:
    servers, seeds = [], itertools.count()
    with ExitStack() as stack:
        for own in settings:
            starting = foveal_engine(settings=own).started(workload.model, path)
            servers.append(stack.enter_context(starting))
            warm_up(servers[-1], [workload], seeds)
        requests = [workload.new_round(seeds) for _ in range(rounds)]
        sides = in_turns(lambda one, n: run_round(one, workload, requests[n]), servers, rounds)
    for time in ["duration"] if workload.at_once > 1 else ["first_token", "per_token"]:
        times = [[getattr(each, time) for each in side] for side in sides]
        report(f"{name}, {time.replace('_', ' ')}", times)


OPTIONS = {
    case.__name__.replace("_", "-"): case
    for case in (screened_head, failing_drafts, draft_model, lora, kv_cache, http, ranks)
}
parser = new_parser(__doc__, "--checkpoints", rounds=12)
parser.add_argument("cases", nargs="+", choices=[*OPTIONS, "ready", *WORKLOADS], metavar="CASE")
parser.add_argument("--baseline", metavar="SETTINGS", help="environment variables, then flags")
parser.epilog = f"The options: {', '.join(OPTIONS)}."


def main(cases: list[str], baseline: str | None, rounds: int, checkpoints: Path) -> None:
    if any((case in OPTIONS) == (baseline is not None) for case in cases):
        raise InputError("a workload or `ready` needs --baseline, and an option takes none")
    print(heading("", "Pairs", "Without (s)", "With (s)", "Faster by: median pair (range)"))
    for case in cases:
        if case in OPTIONS:
            OPTIONS[case](rounds)
        elif case == "ready":
            starts([baseline, ""], rounds)
        else:
            path = locate(WORKLOADS[case].model, checkpoints)
            race(case, [baseline, ""], WORKLOADS[case], path, rounds)
