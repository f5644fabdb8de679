"""Just enough of /v1/chat/completions to score transformers: greedy, in float32, one at a time."""

import argparse
import base64
import io
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

import torch
import transformers
from PIL import Image


class Model:
    def __init__(self, folder: str, longest_edge: int) -> None:
        self._processor = transformers.AutoProcessor.from_pretrained(
            folder, backend="pil", size={"longest_edge": longest_edge}
        )
        self._model = transformers.AutoModelForImageTextToText.from_pretrained(
            folder, dtype=torch.float32
        )
        self._lock = threading.Lock()

    def reply(self, body: dict[str, Any]) -> dict[str, Any]:
        messages = [
            {"role": message["role"], "content": [_part(part) for part in message["content"]]}
            for message in body["messages"]
        ]
        with self._lock:
            inputs = self._processor.apply_chat_template(
                messages,
                add_generation_prompt=True,
                tokenize=True,
                return_dict=True,
                return_tensors="pt",
            )
            [ids] = self._model.generate(
                **inputs, do_sample=False, max_new_tokens=body["max_tokens"]
            )
            asked = inputs["input_ids"].shape[1]
            text = self._processor.decode(ids[asked:], skip_special_tokens=True)
        return {
            "choices": [{"index": 0, "message": {"role": "assistant", "content": text}}],
            "usage": {"prompt_tokens": asked, "completion_tokens": len(ids) - asked},
        }


def _part(part: dict[str, Any]) -> dict[str, Any]:
    if part["type"] != "image_url":
        return part
    data = base64.b64decode(part["image_url"]["url"].partition(",")[2])
    return {"type": "image", "image": Image.open(io.BytesIO(data))}


class Server(ThreadingHTTPServer):
    def __init__(self, port: int, model: Model) -> None:
        super().__init__(("127.0.0.1", port), Handler)
        self.model = model


class Handler(BaseHTTPRequestHandler):
    server: Server

    def do_GET(self) -> None:
        self.send_response(200 if self.path == "/health" else 404)
        self.end_headers()

    def do_POST(self) -> None:
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        if self.path != "/v1/chat/completions" or body.get("temperature") != 0:
            self.send_error(400, "only a chat at temperature 0 is served")
            return
        reply = json.dumps(self.server.model.reply(body)).encode()
        self.send_response(200)
        self.send_header("content-type", "application/json")
        self.send_header("content-length", str(len(reply)))
        self.end_headers()
        self.wfile.write(reply)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--port", type=int, required=True)
    parser.add_argument("--threads", type=int, required=True)
    parser.add_argument("--longest-edge", type=int, required=True)
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    Server(arguments.port, Model(arguments.model, arguments.longest_edge)).serve_forever()


if __name__ == "__main__":
    main()
