"""Just enough of OpenAI's API to measure the libraries that have no server. It is always greedy.

It runs in the library's own environment, so it imports nothing of Foveal's.
"""

import argparse
import base64
import io
import itertools
import json
import select
from collections.abc import Callable, Iterator
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from typing import Any

Body = dict[str, Any]
Send = Callable[[Body], None]


class GenAi:
    """OpenVINO GenAI, in batches. Prompts and answers are tokens, and nothing is detokenized."""

    def __init__(self, flags: argparse.Namespace) -> None:
        from openvino_genai import ContinuousBatchingPipeline, SchedulerConfig

        scheduler, properties = SchedulerConfig(), {"INFERENCE_NUM_THREADS": flags.threads}
        scheduler.max_num_batched_tokens = 8192
        scheduler.cache_size = 1  # In GB. Otherwise the cache would grow while a round is timed.
        self._pipeline = ContinuousBatchingPipeline(flags.model, scheduler, "CPU", properties)
        self._ids, self.step = itertools.count(), self._pipeline.step

    def serves(self, body: Body) -> bool:
        return isinstance(body.get("prompt"), list) and body.get("ignore_eos") and body["stream"]

    def answer(self, body: Body, send: Send) -> Iterator[bool]:
        """Yields whenever it waits for a step."""
        from numpy import array
        from openvino import Tensor
        from openvino_genai import GenerationConfig, GenerationStatus

        config, made = GenerationConfig(max_new_tokens=body["max_tokens"], ignore_eos=True), 0
        tokens = Tensor(array([body["prompt"]], "int64"))
        handle = self._pipeline.add_request(next(self._ids), tokens, config)
        while handle.get_status() == GenerationStatus.RUNNING:
            yield True
            while handle.can_read():
                for ids in filter(None, (each.generated_ids for each in handle.read().values())):
                    made += len(ids)
                    reason = "length" if made == body["max_tokens"] else None
                    send({"choices": [{"token_ids": ids, "finish_reason": reason}]})
        usage = {"prompt_tokens": len(body["prompt"]), "completion_tokens": made}
        send({"choices": [], "usage": usage})


class Transformers:
    """Chats, one at a time, in float32 or in optimum-intel. GenAI takes no SmolVLM."""

    def __init__(self, flags: argparse.Namespace) -> None:
        import torch
        from transformers import AutoModelForImageTextToText, AutoProcessor

        settings = {"size": {"longest_edge": flags.longest_edge}} if flags.longest_edge else {}
        if flags.library == "optimum":
            from optimum.intel import OVModelForCausalLM, OVModelForVisualCausalLM

            sees = (flags.model / "preprocessor_config.json").exists()
            kind = OVModelForVisualCausalLM if sees else OVModelForCausalLM
            options = {"ov_config": {"INFERENCE_NUM_THREADS": flags.threads}}
            torch.set_num_threads(1)  # Its idle threads would spin beside OpenVINO's.
        else:
            kind, options = AutoModelForImageTextToText, {"dtype": torch.float32}
            settings["backend"] = "pil"
            torch.set_num_threads(flags.threads)
        self._model = kind.from_pretrained(flags.model, **options)
        self._processor = AutoProcessor.from_pretrained(flags.model, **settings)

    def serves(self, body: Body) -> bool:
        return len(body.get("messages", ())) == 1

    def answer(self, body: Body, send: Send) -> Iterator[bool]:
        """Does all its work at once."""

        def watch(_: Any, logits: Any) -> Any:
            """A logits processor that changes nothing, and sends each token once it is known."""
            text = self._processor.decode([int(logits.argmax())])
            choice: Body = {"delta": {"content": text}, "finish_reason": None}
            if top := body.get("top_logprobs"):
                values = logits[0].float().log_softmax(0).topk(top).values.tolist()
                entry = {"token": text, "top_logprobs": [{"logprob": value} for value in values]}
                choice["logprobs"] = {"content": [entry]}
            send({"choices": [choice]})
            return logits

        inputs = self._inputs(body["messages"][0]["content"])
        rules = {"do_sample": False, "max_new_tokens": body["max_tokens"]}
        rules |= {"eos_token_id": -1} if body.get("ignore_eos") else {}
        rules |= {"logits_processor": [watch]} if body.get("stream") else {}
        asked = inputs["input_ids"].shape[1]
        ids = self._model.generate(**inputs, **rules)[0, asked:]
        text = self._processor.decode(ids, skip_special_tokens=True)
        choice = {"message": {"role": "assistant", "content": text}, "finish_reason": "stop"}
        usage = {"prompt_tokens": asked, "completion_tokens": len(ids)}
        send({"choices": [choice], "usage": usage})
        return iter(())

    def _inputs(self, content: str | list[Body]) -> Any:
        from PIL import Image

        parts = [] if isinstance(content, str) else content
        urls = [part["image_url"]["url"] for part in parts if "image_url" in part]
        images = [Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2]))) for url in urls]
        parts = [{"type": "image"} if "image_url" in part else part for part in parts]
        chat = [{"role": "user", "content": parts or content}]
        text = self._processor.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
        media = {"images": images} if images else {}
        return self._processor(text=text, return_tensors="pt", **media)


class Server(HTTPServer):
    """One thread accepts requests between steps, so that none competes with the library's."""

    request_queue_size = 128

    def serve(self, library: GenAi | Transformers) -> None:
        self.library, self.answers = library, {}
        while True:
            while select.select([self], [], [], 0 if self.answers else None)[0]:
                self.handle_request()
            if self.answers:
                library.step()
            for connection, answer in [*self.answers.items()]:
                if not next(answer, False):
                    del self.answers[connection]
                    self.shutdown_request(connection)

    def shutdown_request(self, request: Any) -> None:
        if request not in self.answers:
            super().shutdown_request(request)


class Handler(BaseHTTPRequestHandler):
    server: Server
    disable_nagle_algorithm = True

    def do_GET(self) -> None:
        self.send_response(200 if self.path == "/health" else 404)
        self.end_headers()

    def do_POST(self) -> None:
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        if body.get("temperature") != 0 or not self.server.library.serves(body):
            self.send_error(400, "this kind of request is not served")
            return
        streams = body.get("stream")
        self.send_response(200)
        self.send_header("content-type", "text/event-stream" if streams else "application/json")
        self.end_headers()
        frame, send = "data: %s\n\n" if streams else "%s", self.connection.sendall
        answer = self.server.library.answer(body, lambda c: send((frame % json.dumps(c)).encode()))
        if next(answer, False):
            self.server.answers[self.connection] = answer


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("library", choices=["genai", "optimum", "transformers"])
    parser.add_argument("model", type=Path, help="for OpenVINO, from `optimum-cli export openvino`")
    parser.add_argument("--port", type=int, required=True)
    parser.add_argument("--threads", type=int, required=True)
    parser.add_argument("--longest-edge", type=int, help="of an image")
    flags = parser.parse_args()
    library = GenAi(flags) if flags.library == "genai" else Transformers(flags)
    Server(("127.0.0.1", flags.port), Handler).serve(library)
