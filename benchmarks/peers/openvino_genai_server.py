"""Just enough of /v1/completions to measure OpenVINO GenAI, which has no server of its own.

It runs in OpenVINO's environment. Prompts and answers are tokens, and nothing is detokenized.
"""

import argparse
import itertools
import json
import select
import socket
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, HTTPServer
from typing import Any

import numpy as np
import openvino
import openvino_genai

SERVED = {"temperature": 0, "ignore_eos": True, "stream": True}


@dataclass
class Stream:
    connection: socket.socket
    handle: Any  # The package does not export its class.
    prompt_tokens: int
    max_tokens: int
    completion_tokens: int = 0

    def forward(self) -> bool:
        """Sends what the last step made. Returns whether more will follow."""
        while self.handle.can_read():
            for output in self.handle.read().values():
                if output.generated_ids:
                    self.completion_tokens += len(output.generated_ids)
                    reason = "length" if self.completion_tokens == self.max_tokens else None
                    choice = {"token_ids": output.generated_ids, "finish_reason": reason}
                    self._send({"choices": [choice]})
        if self.handle.get_status() == openvino_genai.GenerationStatus.RUNNING:
            return True
        usage = {"prompt_tokens": self.prompt_tokens, "completion_tokens": self.completion_tokens}
        self._send({"choices": [], "usage": usage})
        self.connection.close()
        return False

    def _send(self, chunk: dict[str, Any]) -> None:
        self.connection.sendall(f"data: {json.dumps(chunk)}\n\n".encode())


class Server(HTTPServer):
    """One thread accepts requests between steps, so that none competes with the engine's."""

    request_queue_size = 128

    def __init__(self, port: int, pipeline: openvino_genai.ContinuousBatchingPipeline) -> None:
        super().__init__(("127.0.0.1", port), Handler)
        self._pipeline = pipeline
        self._streams: list[Stream] = []
        self._ids = itertools.count()

    def add(self, connection: socket.socket, prompt: list[int], max_tokens: int) -> None:
        config = openvino_genai.GenerationConfig(max_new_tokens=max_tokens, ignore_eos=True)
        tokens = openvino.Tensor(np.array([prompt], np.int64))
        handle = self._pipeline.add_request(next(self._ids), tokens, config)
        self._streams.append(Stream(connection, handle, len(prompt), max_tokens))

    def shutdown_request(self, request: Any) -> None:
        if all(stream.connection is not request for stream in self._streams):
            super().shutdown_request(request)

    def serve(self) -> None:
        while True:
            while select.select([self], [], [], 0 if self._streams else None)[0]:
                self.handle_request()
            self._pipeline.step()
            self._streams = [stream for stream in self._streams if stream.forward()]


class Handler(BaseHTTPRequestHandler):
    server: Server
    disable_nagle_algorithm = True

    def do_GET(self) -> None:
        self.send_response(200 if self.path == "/health" else 404)
        self.end_headers()

    def do_POST(self) -> None:
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        is_served = all(body.get(key) == value for key, value in SERVED.items())
        if self.path != "/v1/completions" or not is_served or isinstance(body["prompt"], str):
            self.send_error(400, f"only a completion of tokens with {SERVED} is served")
            return
        self.send_response(200)
        self.send_header("content-type", "text/event-stream")
        self.end_headers()
        self.server.add(self.connection, body["prompt"], body["max_tokens"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a folder from `optimum-cli export openvino`")
    parser.add_argument("--port", type=int, required=True)
    parser.add_argument("--threads", type=int, required=True)
    parser.add_argument("--max-num-batched-tokens", type=int, default=8192)
    arguments = parser.parse_args()

    scheduler = openvino_genai.SchedulerConfig()
    scheduler.max_num_batched_tokens = arguments.max_num_batched_tokens
    scheduler.cache_size = 1  # In GB. Otherwise the cache would grow while a round is timed.
    properties = {"INFERENCE_NUM_THREADS": arguments.threads}
    pipeline = openvino_genai.ContinuousBatchingPipeline(
        arguments.model, scheduler, "CPU", properties
    )
    Server(arguments.port, pipeline).serve()


if __name__ == "__main__":
    main()
