"""`foveal bench serve` against a mock server with known delays."""

import http.server
import json
import shlex
import socket
import subprocess
import sys
import threading
import time
import tracemalloc
from statistics import median

import pytest

from foveal.bench.client import spooled
from foveal.cli import main
from foveal.utils.openai_client import proxy_for

SHORT = "--random-input-len 8 --random-output-len 4"


class Handler(http.server.BaseHTTPRequestHandler):
    """Leaves each answer to the server's `script`. The connection's end is the reply's."""

    def do_GET(self):
        self.reply(200, json.dumps({"data": [{"id": "alias", "root": self.server.model}]}))

    def do_POST(self):
        self.body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append(self)
        self.server.script(self)

    def reply(self, status, text=""):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(text.encode())

    def emit(self, **chunk):
        self.wfile.write(f"data: {json.dumps(chunk)}\n\n".encode())

    def stream(self, delays=(0, 0), tail=0, usage=True):
        """A chunk of two tokens after each delay."""
        self.reply(200)
        self.emit(choices=[])
        for delay in delays:
            time.sleep(delay)
            self.emit(choices=[{"delta": {"content": "~~"}}])
        time.sleep(tail)
        if usage:
            self.emit(choices=[], usage={"prompt_tokens": 99, "completion_tokens": 2 * len(delays)})
        self.wfile.write(b"data: [DONE]\n\n")

    def log_message(self, *_):
        pass


class Mock(http.server.ThreadingHTTPServer):
    request_queue_size = 256


@pytest.fixture
def server(text_folder):
    with Mock(("127.0.0.1", 0), Handler) as server:
        server.model, server.requests, server.script = str(text_folder), [], Handler.stream
        threading.Thread(target=server.serve_forever, args=[0.005]).start()
        yield server
        server.shutdown()


@pytest.fixture
def run(server, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)

    def run(flags):
        status = main(["bench", "serve", "--port", str(server.server_port), *shlex.split(flags)])
        return status, *capsys.readouterr()

    return run


@pytest.fixture
def measure(run, tmp_path):
    def measure(flags):
        status, _, err = run(f"{SHORT} --save-detailed --result-filename r.json {flags}")
        assert status == 0, err
        return json.loads((tmp_path / "r.json").read_text())

    return measure


def rows(report):
    pairs = (line.split(":") for line in report.splitlines() if ":" in line)
    return {label: float(value) for label, value in pairs}


def test_vllm_s_old_command_runs_without_torch(server, text_folder):
    command = (
        "bench serve --endpoint-type openai-chat --endpoint /v1/chat/completions "
        f"--model {text_folder} --dataset-name random-mm --random-mm-base-items-per-request 3 "
        f"--tokenizer {text_folder} --trust-remote-code --max-concurrency 1 --num-prompts 4 "
        f"--port {server.server_port}"
    )
    script = (
        "import sys; sys.modules.update(torch=None, transformers=None);"
        "from foveal.cli import main; sys.exit(main())"
    )
    done = subprocess.run(
        [sys.executable, "-c", script, *command.split()], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert "4/4" in done.stderr
    report = rows(done.stdout)
    expected = {
        "Successful requests": 4,
        "Maximum request concurrency": 1,
        "Peak concurrent requests": 1,
        "Total input tokens": 4 * 99,
        "Total generated tokens": 16,
    }
    assert expected.items() <= report.items()
    assert {"Total Token throughput (tok/s)", "Mean TTFT (ms)", "P99 ITL (ms)"} <= report.keys()
    request = server.requests[0]
    [message] = request.body.pop("messages")
    assert [part["type"] for part in message["content"]] == ["text", *["image_url"] * 3]
    assert request.path == "/v1/chat/completions"
    assert request.body == {
        "model": str(text_folder),
        "max_completion_tokens": 128,
        "ignore_eos": True,
        "stream": True,
        "stream_options": {"include_usage": True},
    }


def test_the_figures_match_known_delays(server, measure):
    server.script = lambda request: request.stream([0.3, 0.2, 0.2, 0.2], tail=0.8)
    result = measure("--num-prompts 3")
    # A busy machine only adds time, so the upper bounds are differences that leave 0.5 s of room.
    assert min(result["ttfts"]) >= 0.3  # Not the headers, nor the chunk without choices.
    assert min(result["latencies"]) >= 0.9
    assert result["median_e2el_ms"] / 1000 < result["duration"] - 0.3  # Not the usage chunk.
    decoding = median(map(sum, result["itls"]))
    assert decoding > 0.1  # The stream was read as it came.
    assert [len(gaps) for gaps in result["itls"]] == [3, 3, 3]
    assert result["median_tpot_ms"] == pytest.approx(1000 * decoding / 7)
    assert result["output_throughput"] == pytest.approx(24 / result["duration"])


def test_waiting_for_a_place_is_not_latency(server, measure):
    server.script = lambda request: request.stream([0.05])
    result = measure("--num-prompts 4 --max-concurrency 1")
    assert 0.2 <= sum(result["latencies"]) <= result["duration"]
    assert result["queue_times"][-1] >= 0.15


def test_requests_are_paced_and_do_not_wait_for_answers(server, measure):
    everyone = threading.Barrier(120, timeout=30)  # HTTP libraries stop at 100 by default.
    server.script = lambda request: (everyone.wait(), request.stream())
    result = measure("--num-prompts 120 --request-rate 300 --burstiness inf")
    assert result["completed"] == result["max_concurrent_requests"] == 120
    assert all(start > n / 300 for n, start in enumerate(result["start_times"]))


def test_trials_wait_for_the_server_and_are_not_measured(server, measure):
    server.script = lambda r: r.reply(503) if len(server.requests) == 1 else r.stream()
    result = measure("--num-prompts 2 --num-warmups 3 --ready-check-timeout-sec 30")
    assert (result["completed"], result["failed"], len(server.requests)) == (2, 0, 7)
    assert len({request.body["prompt"] for request in server.requests}) == 6


def test_flags_reach_the_request(server, measure, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "secret")
    measure(
        "--num_prompts 1 --header X-A=1=2 X-B=0 --header X-B=3 --temperature 0 --top-k 5 "
        """--extra-body '{"seed": 1}' --extra-body.priority 2"""
    )
    [request] = server.requests
    sent = [request.headers[name] for name in ("Authorization", "X-A", "X-B", "Content-Type")]
    assert sent == ["Bearer secret", "1=2", "3", "application/json"]
    expected = {"model": "alias", "max_tokens": 4, "temperature": 0, "top_k": 5, "seed": 1}
    assert (expected | {"priority": 2}).items() <= request.body.items()
    assert request.path == "/v1/completions"


def test_a_custom_dataset_may_end_its_answers(server, run, tmp_path):
    (tmp_path / "d.jsonl").write_text('{"prompt": "Hi", "output_tokens": 7}')
    flags = "--backend openai-chat --served-model-name m --dataset-name custom --num-prompts 1"
    assert run(f"{flags} --dataset-path d.jsonl")[0] == 0
    body = server.requests[0].body
    assert body["messages"] == [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}]
    assert (body["model"], body["max_completion_tokens"], "ignore_eos" in body) == ("m", 7, False)


def test_the_report_and_the_result_file(run, tmp_path, text_folder):
    status, out, err = run(
        f"{SHORT} --num-prompts 2 --max-concurrency 2 --goodput e2el:1e9 --disable-tqdm "
        "--percentile-metrics e2el --metric-percentiles 50,99.9 "
        "--result-dir new --label mine --metadata cpu=zen"
    )
    [path] = (tmp_path / "new").iterdir()
    result, report = json.loads(path.read_text()), rows(out)
    assert (status, err) == (0, f"Saved in new/{path.name}\n")
    assert path.name == f"mine-infqps-concurrency2-{text_folder.name}-{result['date']}.json"
    expected = {"format_version": 1, "cpu": "zen", "request_rate": "inf", "num_prompts": 2}
    assert expected.items() <= result.items()
    assert result["request_goodput"] == result["request_throughput"]
    assert "ttfts" not in result
    assert report["P99.9 E2EL (ms)"] == round(result["p99.9_e2el_ms"], 2)
    assert "Mean TTFT (ms)" not in report


def test_results_can_be_appended(run, tmp_path):
    (tmp_path / "r.json").write_text('{"completed": 9}')
    for count in (1, 2):
        run(f"{SHORT} --num-prompts {count} --append-result --result-filename r.json")
    lines = (tmp_path / "r.json").read_text().splitlines()
    assert [json.loads(line)["completed"] for line in lines] == [9, 1, 2]


def test_without_usage_the_text_is_counted(server, run):
    server.script = lambda request: request.stream(usage=False)
    _, out, err = run(f"{SHORT} --num-prompts 2")
    assert (rows(out)["Total input tokens"], rows(out)["Total generated tokens"]) == (16, 8)
    assert "2 replies had no usage" in err


def test_failures_are_counted_and_explained(server, run):
    def script(request):
        if len(server.requests) == 1:
            request.stream()
        elif len(server.requests) == 2:
            request.reply(200)
            request.emit(choices=[{"text": "a"}])
            request.emit(error={"message": "no memory"})
        else:
            request.reply(429, json.dumps({"error": {"message": "\x1b[2Jtoo\nbusy"}}))

    server.script = script
    status, out, err = run(f"{SHORT} --num-prompts 4 --max-concurrency 1")
    assert (status, rows(out)["Successful requests"], rows(out)["Failed requests"]) == (0, 1, 3)
    assert "1 of 4 requests failed: the stream reported an error: no memory" in err
    assert "2 of 4 requests failed: /v1/completions answered 429: [2Jtoo busy" in err


@pytest.mark.parametrize(
    ("status", "flags", "cause"),
    [
        (401, "", "every request failed: /v1/completions answered 401: {}"),
        (200, "", "every request failed: the reply is not a stream"),
        (500, "--num-warmups 1", "every warm-up failed"),
        (503, "--ready-check-timeout-sec 0.1", "not ready within 0.1 s"),
    ],
)
def test_a_run_without_a_success_is_an_error(server, run, tmp_path, status, flags, cause):
    server.script = lambda request: request.reply(status, "{}")
    exit_status, out, err = run(f"{SHORT} --model {server.model} --num-prompts 2 --label x {flags}")
    assert (exit_status, out, list(tmp_path.iterdir())) == (1, "", [])
    assert cause in err


def test_an_absent_server_is_named(run):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        port = unheard.getsockname()[1]
        status, _, err = run(f"--port {port}")
    assert status == 1
    assert f"nothing listens on 127.0.0.1:{port}; start the server" in err


def test_only_other_machines_are_reached_through_a_proxy(server, measure, monkeypatch):
    proxy = f"http://127.0.0.1:{server.server_port}"
    monkeypatch.setenv("http_proxy", proxy)
    monkeypatch.setenv("no_proxy", "direct.invalid")
    measure("--num-prompts 1")
    assert server.requests[0].path == "/v1/completions"  # A proxy would get the whole URL.
    assert proxy_for("http://far.invalid") == proxy
    for host in ("localhost", "127.0.0.2", "[::1]", "0.0.0.0", "direct.invalid"):
        assert proxy_for(f"http://{host}:1") is None


def test_bodies_wait_outside_memory():
    tracemalloc.start()
    with spooled({"image": "x" * 2**18} for _ in range(40)) as bodies:
        peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < sum(body.size for body in bodies) / 5


MM = "--backend openai-chat --dataset-name random-mm"


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--dataset-name random-mm", "needs --backend openai-chat"),
        ("--endpoint /v1/chat/completions", "needs --backend openai-chat"),
        ("--dataset-path d.jsonl", "--dataset-path does not apply to --dataset-name random"),
        ("--random-mm-base-items-per-request 2", "does not apply"),
        ("--dataset-name custom", "needs --dataset-path"),
        ("--dataset-name custom --dataset-path gone", "gone cannot be read"),
        ("--output-len 3 --random-output-len 4", "disagree"),
        ("--random-range-ratio 1", "must be below 1"),
        (f"{MM} --random-mm-bucket-config '{{(8, 8): 1}}'", "not (height, width, frames)"),
        (f"{MM} --random-mm-bucket-config '{{(8, 8, 1): 0}}'", "a weight above 0"),
        (f"{MM} --random-mm-limit-mm-per-prompt.image 0", "allows 0"),
        ("--request-rate 0", "--request-rate must be above 0"),
        ("--max-concurrency 0", "--max-concurrency must be at least 1"),
        ("--metric-percentiles 101", "must be at most 100"),
        ("--percentile-metrics ttfb", "'ttfb' is not supported"),
        ("--goodput itl:5", "does not support 'itl'"),
        ("--goodput ttft:fast", "'fast' where a number belongs"),
        ("--header 'a b=c'", "HTTP does not allow"),
        ("--header a", "--header takes pairs of the form NAME=VALUE"),
        ("--input-len 0", "--random-input-len must be at least 1"),
        ("--temperature nan", "--temperature must be a finite number"),
        ("--metadata completed=1", "cannot set completed"),
        ("--base-url nowhere", "cannot be combined"),
        ("--result-filename .", "cannot be written"),
        ("--tokenizer ./gone", "--tokenizer names one"),
    ],
)
def test_a_bad_flag_is_refused_before_any_request(server, run, flags, cause):
    status, out, err = run(flags)
    assert (status, out, err.count("\n"), server.requests) == (1, "", 1, [])
    assert cause in err


def test_another_dataset_is_refused_by_name(run, capsys):
    with pytest.raises(SystemExit):
        run("--dataset-name sharegpt --hf-split train")
    assert "'sharegpt'" in capsys.readouterr().err
