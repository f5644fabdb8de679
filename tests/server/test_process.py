"""A server's flags, its door, its queue and its end."""

import base64
import http.client
import json
import shutil
import signal
import socket
import ssl
import subprocess
import sys
from contextlib import ExitStack, closing
from pathlib import Path

import pytest

from foveal.cli import main, serve
from foveal.flags import engine_options
from support.helpers import picture, slow, user
from support.servers import image_part, running_server, said, wait_until

# A step goes on only while the file of the first argument is absent, and takes 5 ms at least.
GATED = """
import os, sys, time
from foveal.cli import main
from foveal.engine.engine import Engine
from foveal.server import http_server, transport

def gated(engine, step=Engine.step, **keywords):
    time.sleep(0.005)
    return [] if os.path.exists(sys.argv[1]) else step(engine, **keywords)

Engine.step = gated
transport.SILENT_SECONDS = float(os.environ.get("SILENT_SECONDS", 600))
http_server.GRACE_SECONDS = float(os.environ.get("GRACE_SECONDS", 600))
sys.exit(main(["serve", *sys.argv[2:]]))
"""
LONG = {"prompt": "a", "max_tokens": 1000, "ignore_eos": True}


@pytest.fixture(scope="module")
def gate(tmp_path_factory):
    return tmp_path_factory.mktemp("gate") / "closed"


def gated_server(folder, gate, *flags):
    return running_server(folder, *flags, program=("-c", GATED, str(gate)))


@pytest.fixture(scope="module")
def narrow(vision_folder, gate):
    flags = [
        "--max-num-seqs",
        1,
        "--max-num-queued-reqs",
        1,
        "--allowed-media-domains",
        "127.0.0.1",
    ]
    with gated_server(vision_folder, gate, *flags) as server:
        yield server
        assert "Traceback" not in server.log


def send(server, body, path="/v1/completions"):
    """A connection whose reply has not been read."""
    connection = http.client.HTTPConnection("127.0.0.1", port(server), timeout=60)
    connection.request("POST", path, json.dumps(body), {"Content-Type": "application/json"})
    return closing(connection)


def port(server):
    return int(server.url.rpartition(":")[2])


def is_closed(server):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port(server)))


def load(server):
    return server.request("/load")[2]["server_load"]


@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_frees_a_running_and_a_queued_request(narrow, gate, stream):
    aborted = narrow.metric("request_success_total", finished_reason="abort")
    with send(narrow, LONG | {"stream": stream}):
        wait_until(lambda: narrow.metric("kv_cache_usage_perc"))
        gate.touch()
        with send(narrow, LONG | {"stream": stream}):
            wait_until(lambda: narrow.metric("num_requests_waiting") == 1)

            status, headers, reply = narrow.request("/v1/completions", LONG)
            assert (status, headers["Retry-After"], reply["error"]["code"]) == (429, "1", 429)

        wait_until(lambda: narrow.metric("num_requests_waiting") == 0)
        assert narrow.metric("num_requests_running") == 1
    wait_until(
        lambda: narrow.metric("request_success_total", finished_reason="abort") == aborted + 2
    )
    gate.unlink()
    wait_until(lambda: narrow.metric("kv_cache_usage_perc") == 0)
    assert load(narrow) == 0


def test_no_chunk_goes_out_before_the_first_token(narrow, gate):
    gate.touch()
    body = {"messages": said("a"), "max_tokens": 1, "stream": True}
    with send(narrow, body, "/v1/chat/completions") as connection:
        wait_until(lambda: narrow.metric("num_requests_waiting") == 1)
        assert connection.sock.recv(1 << 16, socket.MSG_PEEK).partition(b"\r\n\r\n")[1:] == (
            b"\r\n\r\n",
            b"",
        )
        gate.unlink()
        assert b'"role":"assistant"' in connection.getresponse().read()


def test_a_hanging_url_holds_up_nobody_and_its_client_can_leave(narrow):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        part = {"image_url": f"http://127.0.0.1:{silent.getsockname()[1]}/a.png"}
        with send(narrow, {"messages": user(part)}, "/v1/chat/completions"), silent.accept()[0]:
            body = {"messages": user(image_part(picture())), "max_tokens": 1}
            assert narrow.request("/v1/chat/completions", body)[0] == 200
            assert load(narrow) == 1
        wait_until(lambda: load(narrow) == 0)


def test_a_signal_lets_requests_finish_and_takes_no_new_ones(vision_folder, tmp_path):
    gate = tmp_path / "closed"
    gate.touch()
    with (
        gated_server(vision_folder, gate) as server,
        send(server, LONG | {"max_tokens": 9}) as sent,
    ):
        wait_until(lambda: load(server) == 1)
        server.process.send_signal(signal.SIGTERM)

        wait_until(lambda: is_closed(server))
        gate.unlink()
        assert json.load(sent.getresponse())["usage"]["completion_tokens"] == 9
        assert server.process.wait(60) == 0


# A stand-in for a GPU, which has a fault once the file of the first argument is there.
FAULTY = """
import os, sys, torch
sys.path.append(sys.argv.pop(1))
from foveal.cli import main
from foveal.worker.inputs import StepInputs
from gpu.stand_in import StandIn

def fail_if(condition):
    if condition:
        raise RuntimeError("CUDA error: an illegal memory access was encountered")

with StandIn().installed():
    torch.cuda.synchronize = lambda _: fail_if(os.path.exists(sys.argv[1]))
    values = StepInputs.values
    StepInputs.values = lambda *_: fail_if(_[1][0].token_ids == [77]) or values(*_)
    sys.exit(main(["serve", *sys.argv[2:]]))
"""


def test_a_gpu_s_fault_ends_the_server_and_another_error_does_not(text_folder, tmp_path):
    pytest.importorskip("triton")
    program = "-c", FAULTY, str(Path(__file__).parents[1]), str(fault := tmp_path / "fault")
    flags = ["--device", "cuda", "--enforce-eager", "--dtype", "float32", "--max-model-len", 64]
    with running_server(text_folder, *flags, program=program) as server:
        for health in (200, 503):
            assert server.request("/v1/completions", {"prompt": [77]})[0] >= 500
            assert server.request("/health")[0] == health
            fault.touch()
        assert server.process.wait(60) == 1
        assert "stand-in has failed: CUDA error: an illegal memory access" in server.log


def test_draining_ends_at_the_timeout(text_folder, tmp_path):
    gate = tmp_path / "closed"
    gate.touch()
    with (
        gated_server(text_folder, gate, "--shutdown-timeout", 0.1) as server,
        send(server, LONG) as sent,
    ):
        wait_until(lambda: load(server) == 1)
        server.process.send_signal(signal.SIGINT)
        assert sent.getresponse().status == 503
        assert server.process.wait(60) == 0
        assert "Traceback" not in server.log


def test_a_stream_that_waits_gets_comments(vision_folder, tmp_path, monkeypatch):
    monkeypatch.setenv("SILENT_SECONDS", "0.05")
    (gate := tmp_path / "closed").touch()
    with (
        gated_server(vision_folder, gate, "--allowed-media-domains", "127.0.0.1") as server,
        socket.create_server(("127.0.0.1", 0)) as silent,
    ):
        with send(server, LONG | {"max_tokens": 1, "stream": True}) as queued:
            reply = queued.getresponse()
            assert [reply.readline() for _ in range(4)] == [b": keep-alive\n", b"\n"] * 2
            gate.unlink()
            assert reply.read().endswith(b"data: [DONE]\n\n")

        # Once a comment has gone out, an error can only be an event.
        part = {"image_url": f"http://127.0.0.1:{silent.getsockname()[1]}/a.png"}
        body = {"messages": user(part), "stream": True}
        with send(server, body, "/v1/chat/completions") as preparing:
            with silent.accept()[0]:
                reply = preparing.getresponse()
                assert reply.readline() == b": keep-alive\n"
            assert b"could not be fetched" in reply.read()
        assert "Traceback" not in server.log


@pytest.mark.parametrize(
    ("path", "body", "waiting", "last"),
    [
        ("/v1/responses", {"input": "a", "max_output_tokens": 1}, "in_progress", "incomplete"),
        ("/v1/messages", {"messages": user("a"), "max_tokens": 1}, "ping", "message_stop"),
    ],
)
def test_an_agent_s_stream_that_waits_gets_events(
    vision_folder, tmp_path, monkeypatch, path, body, waiting, last
):
    monkeypatch.setenv("SILENT_SECONDS", "0.05")
    (gate := tmp_path / "closed").touch()
    with (
        gated_server(vision_folder, gate) as server,
        send(server, body | {"stream": True}, path) as queued,
    ):
        reply = queued.getresponse()
        lines = [reply.readline() for _ in range(12)]
        gate.unlink()
        lines += reply.read().splitlines()
    events = [json.loads(line[6:]) for line in lines if line.startswith(b"data: ")]
    kinds = [event["type"].removeprefix("response.") for event in events]
    assert kinds[1:4] == [waiting] * 3 and kinds[-1] == last
    assert kinds.count("created") + kinds.count("message_start") == 1
    assert [e.get("sequence_number", at) for at, e in enumerate(events)] == [*range(len(events))]


@pytest.mark.parametrize("signals", [slow(1), 2])
def test_no_client_keeps_a_server_that_was_told_to_stop(
    vision_folder, tmp_path, monkeypatch, signals
):
    monkeypatch.setenv("GRACE_SECONDS", "0.2" if signals == 1 else "600")
    monkeypatch.setenv("VLLM_IMAGE_FETCH_TIMEOUT", "600")
    flags = ["--allowed-media-domains", "127.0.0.1"]
    with ExitStack() as stack:
        server = stack.enter_context(gated_server(vision_folder, tmp_path / "open", *flags))
        # Its stream is far more than the buffers between the two can hold.
        flood = {"prompt": ["a" * 900] * 24, "echo": True, "logprobs": 20, "max_tokens": 1}
        stack.enter_context(send(server, flood | {"stream": True}))
        wait_until(lambda: server.metric("request_success_total") == 24)
        assert load(server) > 0  # These outputs are still waiting to be written.
        unfinished = stack.enter_context(socket.create_connection(("127.0.0.1", port(server))))
        unfinished.sendall(
            b"POST /tokenize HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\n{"
        )
        if signals == 2:
            silent = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
            part = {"image_url": f"http://127.0.0.1:{silent.getsockname()[1]}/a.png"}
            stack.enter_context(send(server, {"messages": user(part)}, "/v1/chat/completions"))
            stack.enter_context(silent.accept()[0])
        for _ in range(signals):
            server.process.send_signal(signal.SIGTERM)
            wait_until(lambda: is_closed(server))
        assert server.process.wait(60) == 0
        assert "Traceback" not in server.log


def test_no_image_waits_behind_slow_urls(vision_folder, monkeypatch):
    monkeypatch.setenv("VLLM_IMAGE_FETCH_TIMEOUT", "600")
    with ExitStack() as stack:
        flags = ["--allowed-media-domains", "127.0.0.1"]
        server = stack.enter_context(running_server(vision_folder, *flags))
        silent = stack.enter_context(socket.create_server(("127.0.0.1", 0), backlog=256))
        stalled = {"messages": user({"image_url": f"http://127.0.0.1:{silent.getsockname()[1]}/"})}
        for _ in range(200):
            stack.enter_context(send(server, stalled, "/v1/chat/completions"))
        wait_until(lambda: load(server) == 200)
        body = {"messages": user(image_part(picture())), "max_tokens": 1}
        with send(server, body, "/v1/chat/completions") as quick:
            assert quick.getresponse().status == 200


HELD_LOGPROBS = """
import os, sys, time
from foveal.cli import main
from foveal.protocols.chat_completions.choices import LogprobWriter

def held(*arguments, write=LogprobWriter.for_chat):
    open(sys.argv[1] + ".begun", "w").close()
    while os.path.exists(sys.argv[1]):
        time.sleep(0.01)
    return write(*arguments)

LogprobWriter.for_chat = held
sys.exit(main(["serve", *sys.argv[2:]]))
"""


def test_others_are_served_while_a_large_reply_is_written(text_folder, tmp_path):
    (gate := tmp_path / "closed").touch()
    body = {"messages": said("a"), "n": 16, "max_tokens": 300, "ignore_eos": True}
    with (
        running_server(text_folder, program=("-c", HELD_LOGPROBS, str(gate))) as server,
        send(
            server, body | {"logprobs": True, "top_logprobs": 20}, "/v1/chat/completions"
        ) as large,
    ):
        wait_until((tmp_path / "closed.begun").exists)
        with send(server, LONG | {"max_tokens": 1}) as small:
            assert small.getresponse().status == 200
        gate.unlink()
        choices = json.load(large.getresponse())["choices"]
        assert [len(choice["logprobs"]["content"]) for choice in choices] == [300] * 16


@pytest.fixture(scope="module")
def guarded(text_folder, tmp_path_factory):
    config = tmp_path_factory.mktemp("config") / "serve.yaml"
    config.write_text(
        "api_key: [0123, second]\nallowed-origins: http://app.test\nroot-path: /under\n"
        "trust-request-chat-template: true\nenable-prompt-tokens-details: false\n"
        "override-generation-config: {max_new_tokens: 2}\nmax-model-len: 99\n"
    )
    program = ("-m", "foveal.entrypoints.openai.api_server", "--model")
    with running_server(
        text_folder, "--config", config, "--max-model-len=64", program=program
    ) as s:
        yield s


KEY = {"Authorization": "Bearer second"}
PATHS = ["/", "/playground/app.js", "/v1/models", "/metrics", "/version", "/ping", "/load"]


@pytest.mark.parametrize("prefix", ["", "/under"])
def test_the_key_guards_everything_but_health(guarded, prefix):
    basic = {"Authorization": "Basic " + base64.b64encode(b"anyone:0123").decode()}
    for path in [*PATHS, "/tokenize", "/v1/chat/completions", "/nothing", "/health/../metrics"]:
        assert guarded.request(prefix + path)[::2] == (401, {"error": "Unauthorized"})
    for path in PATHS:
        assert [guarded.request(prefix + path, None, key)[0] for key in (KEY, basic)] == [200, 200]
    assert guarded.request(prefix + "/health")[0] == 200


@pytest.mark.parametrize("key", ["second", "Bearer ", "Bearer secon", "Bearer sécond", "Basic ?="])
def test_a_wrong_key_is_refused(guarded, key):
    assert guarded.request("/v1/models", None, {"Authorization": key})[0] == 401


def test_cors_lets_only_the_named_origin_in(guarded):
    def allowed(origin):
        headers = {"Origin": origin, "Access-Control-Request-Method": "POST"}
        return guarded.request("/v1/completions", None, headers, "OPTIONS")[1].get(
            "Access-Control-Allow-Origin"
        )

    assert [allowed("http://app.test"), allowed("http://other.test")] == ["http://app.test", None]


def test_the_config_file_applies_and_the_command_line_wins(guarded, text_folder):
    assert guarded.request("/v1/models", None, KEY)[2]["data"][0]["max_model_len"] == 64
    body = {"messages": said("a"), "chat_template": "{{ messages[0].content }}", "ignore_eos": True}
    assert guarded.request("/v1/chat/completions", body, KEY)[2]["usage"] == {
        "prompt_tokens": 1,
        "completion_tokens": 2,
        "total_tokens": 3,
        "prompt_tokens_details": None,
    }
    path = {"chat_template": str(text_folder / "config.json")}
    assert guarded.request("/v1/chat/completions", body | path, KEY)[0] == 400


@pytest.mark.skipif(not shutil.which("openssl"), reason="openssl makes the certificate")
def test_tls(text_folder, tmp_path):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    words = (
        "openssl req -x509 -newkey ed25519 -nodes -subj /CN=a -addext subjectAltName=IP:127.0.0.1"
    )
    subprocess.run([*words.split(), "-keyout", key, "-out", certificate], check=True)
    with running_server(text_folder, "--ssl-keyfile", key, "--ssl-certfile", certificate) as server:
        context = ssl.create_default_context(cafile=certificate)
        host = server.url.removeprefix("https://")
        with closing(http.client.HTTPSConnection(host, context=context)) as connection:
            connection.request("GET", "/health")
            assert connection.getresponse().status == 200


def parsed(*words):
    return serve.parse([str(word) for word in words])


def test_vllm_s_flags_are_taken_in_its_spellings():
    arguments = parsed(
        *["M", "--no-enable-log-requests", "--mm_processor_cache_gb", "0"],
        *["--enable_auto_tool_choice", "--tool-call-parser", "hermes"],
        *["--reasoning-parser", "qwen3"],
        *["--structured-outputs-config.disable_any_whitespace", "true", "--interleave-mm-strings"],
        *["--allowed-origins", '["a", "b"]', "--hf-overrides.rope_scaling", '{"factor": 2}'],
    )
    options = engine_options(arguments)
    assert (arguments.allowed_origins, arguments.enable_log_requests) == (["a", "b"], False)
    assert (options.mm_processor_cache_gb, options.public_media_only) == (0, True)
    assert options.hf_overrides == {"rope_scaling": {"factor": 2}}
    assert options.structured_outputs_config == {"disable_any_whitespace": True}


YAML = "model: M # A\n\nport: 81\nserved-model-name:\n- é\nno-enable-prefix-caching: on\nseed:\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_config_file_as_people_save_it(tmp_path, encoding, newline):
    (tmp_path / "a.yaml").write_text(YAML, encoding, newline=newline)
    found = parsed("--config", tmp_path / "a.yaml")
    assert (found.model, found.port, found.served_model_name) == ("M", 81, ["é"])
    assert found.enable_prefix_caching is False


@pytest.mark.parametrize(
    ("config", "flags", "words"),
    [
        ("port: 0\nhost:\n\t- a", [], "line 3"),
        ("- port", [], "must hold lines such as"),
        ("prot: 1", [], "a.yaml, line 1: --prot is not a flag; did you mean --port?"),
        ("\nport: many", [], "a.yaml, line 2: argument --port: 'many' is not a whole number"),
        ("", ["--model", "other"], "MODEL and --model disagree"),
        ("", ["--api-key", ""], "api_key is empty"),
        ("api-key: ' '", [], "api_key is empty"),
        ("port: 0\napi-key:", [], "a.yaml, line 2: api-key is blank"),
        ("ssl_certfile:  # Later.", [], "ssl-certfile is blank"),
        ("allowed-media-domains:", [], "allowed-media-domains is blank"),
        ("", ["--ssl-keyfile", "k"], "need ssl_certfile"),
        ("", ["--ssl-certfile", "absent.pem"], "absent.pem"),
        ("", ["--tool-call-parser", "jamba"], "'hermes', 'mistral'"),
        ("", ["--port", "TAKEN"], "in use. Choose another --port"),
    ],
)
def test_a_bad_start_names_its_cause_before_any_model_loads(tmp_path, capsys, config, flags, words):
    (tmp_path / "a.yaml").write_text(config)
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(SystemExit, match=r"1|2"):
        flags = [flag.replace("TAKEN", str(taken.getsockname()[1])) for flag in flags]
        sys.exit(
            main(["serve", "/absent", "--port=0", "--config", str(tmp_path / "a.yaml"), *flags])
        )
    assert words in capsys.readouterr().err


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere, the second bind fails")
def test_a_port_that_is_taken_while_the_model_loads(text_folder):
    program = """
import socket, sys
from foveal.cli import main
from foveal.worker.model_spec import ModelSpec

rival = socket.socket()
rival.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
rival.bind(("127.0.0.1", 0))
ModelSpec.resolve = lambda *given, resolve=ModelSpec.resolve: rival.listen() or resolve(*given)
sys.exit(main(["serve", sys.argv[1], f"--port={rival.getsockname()[1]}"]))
"""
    command = [sys.executable, "-c", program, text_folder]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    loaded, refusal = (line for line in done.stderr.splitlines() if " loading " not in line)
    assert done.returncode == 1 and " loaded " in loaded and "Choose another --port" in refusal


def test_more_clients_than_the_shell_allows_files(text_folder):
    program = (
        "import resource as r, sys; from foveal.cli import main; "
        "r.setrlimit(r.RLIMIT_NOFILE, (64, r.getrlimit(r.RLIMIT_NOFILE)[1])); main(sys.argv[1:])"
    )
    with (
        running_server(text_folder, program=("-c", program, "serve")) as server,
        ExitStack() as stack,
    ):
        for _ in range(100):
            connection = http.client.HTTPConnection(server.url.removeprefix("http://"), timeout=30)
            stack.enter_context(closing(connection)).request("GET", "/health")
            assert connection.getresponse().status == 200
