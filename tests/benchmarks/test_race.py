"""The benchmark that compares Foveal with its peers: its workloads, arithmetic and guards."""

import json
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

from benchmarks import race
from benchmarks.common import engines
from benchmarks.common.workloads import LM, WORKLOADS
from benchmarks.race.chart import svg
from benchmarks.race.results import Results
from benchmarks.race.table import markdown
from foveal.bench.limits import HardwareLimits
from foveal.errors import InputError

# Answers at once, and reports as many tokens as were asked for, less its second argument.
FAKE_SERVER = """
import json, sys
from http.server import BaseHTTPRequestHandler, HTTPServer

class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        print("prompt", hash(tuple(body["prompt"])), flush=True)
        written = body["max_tokens"] - int(sys.argv[2])
        usage = {"prompt_tokens": len(body["prompt"]), "completion_tokens": written}
        chunk = {"choices": [{"text": "", "finish_reason": "length"}], "usage": usage}
        self.do_GET()
        self.wfile.write(f"data: {json.dumps(chunk)}\\n\\n".encode())

HTTPServer(("127.0.0.1", int(sys.argv[1])), Handler).serve_forever()
"""


@pytest.mark.parametrize(
    ("name", "prompt", "output", "gflop", "megabytes"),
    [
        ("photo", 882, 64, 3010, 290),
        ("three-photos", 3594, 64, 9600, 353),
        ("chat", 510, 128, 117, 282),
        ("long", 4030, 64, 1415, 362),
        ("batch", 270, 128, 1910 / 32, 100_000 / (32 * 128)),
        ("4-bit", 512, 32, 4.05 * 512, 2320),
    ],
)
def test_the_work_is_the_specified_work(name, prompt, output, gflop, megabytes):
    workload = WORKLOADS[name]
    assert (workload.prompt_tokens, workload.output_tokens) == (prompt, output)
    assert workload.first_token_flops == pytest.approx(gflop * 1e9, rel=0.01)
    assert workload.bytes_per_token == pytest.approx(megabytes * 1e6, rel=0.01)


@pytest.fixture
def results():
    def rounds(engine, workload, *times):
        keys = "first_token", "per_token", "duration"
        own = {"engine": engine, "workload": workload}
        return [own | dict(zip(keys, each, strict=True)) for each in times]

    isas = {"Foveal": "wide", "Foveal-narrow": "narrow", "a": None, "b&c": None}
    return Results(
        "2026-01-01",
        "a processor",
        2,
        "wide",
        ["chat", "batch", "4-bit"],
        [{"name": name, "isa": isa, "version": "1", "note": ""} for name, isa in isas.items()],
        limits=[
            {"isa": "wide", "flops": 900e9, "bandwidth": 31e9},
            {"isa": "wide", "flops": 700e9, "bandwidth": 40e9},
            {"isa": "narrow", "flops": 225e9, "bandwidth": 40e9},
        ],
        servers=[{"engine": "a", "model": "lm", "ready": 1.5, "peak_resident": 2_340_000_000}],
        rounds=[
            *rounds("Foveal", "chat", (0.19, 0.0125, 2), (0.2, 0.0125, 2), (0.27, 0.0125, 2)),
            *rounds("Foveal-narrow", "chat", (1, 0.02, 4)),
            *rounds("a", "chat", (0.3, 0.02, 3)),
            *rounds("b&c", "chat", (0.4, 0.01, 2)),
            *rounds("Foveal", "batch", (1, 1, 8)),
            *rounds("a", "batch", (1, 1, 16)),
            *rounds("b&c", "batch", (1, 1, 1)),
            *rounds("Foveal", "4-bit", (4, 0.05, 6)),
        ],
        blanks=[{"engine": "b&c", "workload": "batch", "reason": "it broke"}],
    )


def test_the_table_holds_shares_of_the_limits_and_ratios_to_the_best_peer(results, tmp_path):
    results.save(tmp_path / "results.json")
    lines = markdown(Results.load(tmp_path / "results.json")).splitlines()
    for line in [
        "| chat, first token (ms) | 1 | 130 | **200** ±20% | 65% | 73% | 1.50x | 300 | 400 |",
        "| chat, per token (ms) | 1 | 7.05 | 12.5 ±0% | 56% | 64% | 0.80x | 20.0 | **10.0** |",
        "| batch output (tokens/s) | 1 | 883 | **512** | 58% | 65% | 2.00x | 256 |  |",
        "| 4-bit prefill (tokens/s) | 1 | 222 | 128 | 58% | 65% |  |  |  |",
        "| 4-bit decode (tokens/s) | 1 | 17.3 | 20.0 | 116% | 131% |  |  |  |",
        "| chat, first token (ms) | 1 | 521 | 1,000 | 52% | 52% | 0.30x | **300** | 400 |",
        "| lm, ready to serve (s) |  |  | 1.50 |  |",
        "| lm, peak RSS (GB) |  |  | 2.34 |  |",
        "- b&c 1. No batch: it broke.",
    ]:
        assert line in lines


def test_a_bar_is_as_long_as_its_share_of_the_limit(results):
    panel = ElementTree.fromstring(svg(results)).find("{*}g")
    widths = [float(bar.get("width")) for bar in panel.findall("{*}rect")]
    shares = [bar / track for track, bar in zip(widths[::2], widths[1::2], strict=True)]
    assert shares == pytest.approx([130 / 200, 130 / 300, 130 / 400], rel=0.01)


def test_peers_take_turns_and_a_faulty_one_leaves_a_blank(tmp_path, monkeypatch):
    (script := tmp_path / "fake.py").write_text(FAKE_SERVER)
    fake = f"{sys.executable} -S {script} {{port}}"
    commands = {"a": f"{fake} 0", "short": f"{fake} 1", "dead": f"{fake}x 0", "b": f"{fake} 0"}
    (peers := tmp_path / "peers.toml").write_text(
        "".join(f"[{name}]\nversion='1'\ncommands.lm='{c}'\n" for name, c in commands.items())
    )
    monkeypatch.setattr(race, "locate", lambda *_: tmp_path)
    monkeypatch.setattr(race, "in_new_process", lambda *_: HardwareLimits(1e12, 1e10))
    monkeypatch.setattr("benchmarks.common.servers.SETTLE_SECONDS", 0)
    flags = [f"--peers={peers}", f"--out={tmp_path}", "--workload=chat", "--rounds=2"]
    flags += [f"--engine={name}" for name in commands]
    race.Race(race.parser.parse_args(flags)).run()

    saved = json.loads((tmp_path / "results.json").read_text())
    assert [round_["engine"] for round_ in saved["rounds"]] == ["a", "b", "b", "a"]
    assert {blank["engine"]: blank["reason"] for blank in saved["blanks"]} == {
        "dead": "the server exited with status 1; its log says why",
        "short": "it read 510 tokens and wrote 127, not 510 and 128",
    }
    log = (tmp_path / "a-lm.log").read_text().splitlines()
    assert len({line for line in log if line.startswith("prompt")}) == 3  # With the warm-up.
    assert str(tmp_path) not in json.dumps(saved)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--engine=other"], "--engine='other'"),
        (["--workload=chat", "--engine=Foveal=long"], "the workload='long'"),
        (["--workload=chat", "--rounds=long=2"], "the workload='long'"),
        (["--rounds=0"], "at least 1"),
        (["--variant=FOVEAL_ISA=avx2"], "a variant is written like"),
    ],
)
def test_an_option_that_cannot_be_honoured_is_refused(flags, message):
    with pytest.raises(InputError, match=message):
        race.Race(race.parser.parse_args(flags))


def test_a_variant_has_its_own_environment_flags_and_limit(monkeypatch):
    flags = ["--variant=x: FOVEAL_ISA=portable --seed 1", "--engine=Foveal-x"]
    [engine] = race.Race(race.parser.parse_args(flags)).engines
    assert (engine.isa, engine.env) == ("portable", {"FOVEAL_ISA": "portable"})
    monkeypatch.setattr(engines, "started", lambda command, env: (command[-2:], env))
    assert engine.started(LM, Path("model")) == (["--seed", "1"], engine.env)


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("commands.lm = 'serve {port}'", "version"),
        ("version = '1'\ncommands.lm = 'serve'", "port"),
        ("version = '1'\ncommands.llm = 'serve {port}'", "llm"),
        ("version = '1'\ncommands.lm = 'serve {port}'\nenvs.A = '1'", "envs"),
        ("version = '1'\ncommands.lm = 'serve {port}'\nisa = 'avx2'", "isa"),
    ],
)
def test_a_faulty_file_of_peers_is_refused(tmp_path, table, message):
    (peers := tmp_path / "peers.toml").write_text(f"[peer]\n{table}")
    with pytest.raises(InputError, match=f"(?s)cannot be read.*{message}"):
        engines.all_engines([], peers)
