"""Just enough of /v1/chat/completions to measure a model in optimum-intel, one request at a time.

It runs in OpenVINO's environment, whose own pipelines take no SmolVLM and give no top logprobs.
"""

import argparse
import base64
import io
import json
from collections.abc import Callable
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from typing import Any

import torch
import transformers
from optimum.intel import OVModelForCausalLM, OVModelForVisualCausalLM
from PIL import Image


class Server(HTTPServer):
    def __init__(self, port: int, folder: Path, threads: int) -> None:
        super().__init__(("127.0.0.1", port), Handler)
        sees = (folder / "preprocessor_config.json").exists()
        kind = OVModelForVisualCausalLM if sees else OVModelForCausalLM
        self.model = kind.from_pretrained(folder, ov_config={"INFERENCE_NUM_THREADS": threads})
        self.processor = transformers.AutoProcessor.from_pretrained(folder)

    def inputs(self, content: str | list[dict[str, Any]]) -> Any:
        parts = [] if isinstance(content, str) else content
        urls = [part["image_url"]["url"] for part in parts if "image_url" in part]
        images = [Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2]))) for url in urls]
        parts = [{"type": "image"} if "image_url" in part else part for part in parts]
        chat = [{"role": "user", "content": parts or content}]
        text = self.processor.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
        return self.processor(
            text=text, return_tensors="pt", **{"images": images} if images else {}
        )


class Handler(BaseHTTPRequestHandler):
    server: Server
    disable_nagle_algorithm = True

    def do_GET(self) -> None:
        self.send_response(200 if self.path == "/health" else 404)
        self.end_headers()

    def do_POST(self) -> None:
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        if self.path != "/v1/chat/completions" or body["temperature"] or not body["stream"]:
            self.send_error(400, "only a greedy chat is served, as a stream")
            return
        self.send_response(200)
        self.send_header("content-type", "text/event-stream")
        self.end_headers()
        [message], count = body["messages"], body["max_tokens"]
        inputs = self.server.inputs(message["content"])
        watch = self._watcher(body.get("top_logprobs", 0))
        self.server.model.generate(
            **inputs,
            do_sample=False,
            max_new_tokens=count,
            eos_token_id=-1,
            logits_processor=[watch],
        )
        usage = {"prompt_tokens": inputs["input_ids"].shape[1], "completion_tokens": count}
        self._send({"choices": [{"delta": {}, "finish_reason": "length"}], "usage": usage})

    def _watcher(self, top: int) -> Callable[[Any, Any], Any]:
        """A logits processor that changes nothing, and sends each token as soon as it is known."""

        def watch(_: Any, logits: Any) -> Any:
            text = self.server.processor.decode([int(logits.argmax())])
            choice: dict[str, Any] = {"delta": {"content": text}, "finish_reason": None}
            if top:
                values = torch.log_softmax(logits[0].float(), 0).topk(top).values.tolist()
                entry = {"token": text, "top_logprobs": [{"logprob": value} for value in values]}
                choice["logprobs"] = {"content": [entry]}
            self._send({"choices": [choice]})
            return logits

        return watch

    def _send(self, chunk: dict[str, Any]) -> None:
        self.wfile.write(f"data: {json.dumps(chunk)}\n\n".encode())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a folder from `optimum-cli export openvino`")
    parser.add_argument("--port", type=int, required=True)
    parser.add_argument("--threads", type=int, required=True)
    arguments = parser.parse_args()
    torch.set_num_threads(1)  # Its idle threads would spin beside OpenVINO's.
    Server(arguments.port, arguments.model, arguments.threads).serve_forever()


if __name__ == "__main__":
    main()
