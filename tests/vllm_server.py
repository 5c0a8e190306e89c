"""A stand-in for `vllm serve` on loopback, backed by transformers and peft.

Its routes, defaults and refusals follow vLLM 0.32. Its attributes stand for the flags.
"""

import copy
import json
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlsplit

import torch
import transformers
from peft import PeftModel

DEV_ROUTES = {
    "/server_info",
    "/collective_rpc",
    "/reset_prefix_cache",
    "/update_weight_version",
    "/weight_info",
}
LORA_ROUTES = {"/v1/load_lora_adapter", "/v1/unload_lora_adapter"}


class Refusal(Exception):
    """Takes a status and a message. With the status None, the connection closes unanswered."""


class StandInVLLM(ThreadingHTTPServer):
    request_queue_size = 1024

    dev_mode = runtime_lora = True
    max_lora_rank = 16  # None is no --enable-lora.
    logprobs_mode = "processed_logprobs"
    max_model_len = 256
    device = "cuda"
    api_key = None
    delay = 0.0  # The least that a completion takes, in seconds.
    is_down = False
    ignores_weights = False  # It reports that each load has succeeded, and does nothing.
    is_busy = False  # Another client's requests hold the prefix cache.

    def __init__(self, model, **settings):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url, self.model_path = f"http://127.0.0.1:{self.server_port}", str(model)
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(model)
        self.generation_config = {}
        self.before = lambda path, body: None  # May wait, restart the server or raise `Refusal`.
        self.log, self.lock = [], threading.RLock()
        vars(self).update(settings)
        self.restart()

    def restart(self):
        with self.lock:
            self.base = transformers.AutoModelForCausalLM.from_pretrained(self.model_path)
            self.adapters, self.prefix_cache, self.weight_version = {}, {}, "default"

    def bodies(self, path="/v1/completions"):
        return [body for logged, body in self.log if logged == path]

    def answer(self, path, body, authorization):
        deadline = time.monotonic() + self.delay * (path == "/v1/completions")
        self.log.append((path, body))
        self.before(path, body)
        if self.is_down:
            raise Refusal(None, "")
        if self.api_key and path.startswith("/v1") and authorization != f"Bearer {self.api_key}":
            raise Refusal(401, "Unauthorized")
        route = getattr(self, f"on_{path.rpartition('/')[2]}", None)
        is_off = (path in DEV_ROUTES and not self.dev_mode) or (
            path in LORA_ROUTES and not self.runtime_lora
        )
        if route is None or is_off:
            raise Refusal(404, "Not Found")
        with self.lock, torch.no_grad():
            answer = route(**body)
        time.sleep(max(0, deadline - time.monotonic()))
        return answer

    def on_models(self):
        path = self.model_path
        cards = [{"id": path, "root": path, "max_model_len": self.max_model_len}]
        return {"data": cards + [{"id": name, "parent": path} for name in self.adapters]}

    def on_server_info(self):
        lora = self.max_lora_rank and {"max_lora_rank": self.max_lora_rank}
        model = {"logprobs_mode": self.logprobs_mode}
        device = {"device": self.device}
        config = {"model_config": model, "lora_config": lora, "device_config": device}
        variables = {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": self.runtime_lora}
        return {"vllm_config": config, "vllm_env": variables}

    def on_detokenize(self, tokens):
        return {"prompt": self.tokenizer.decode(tokens)}

    def on_load_lora_adapter(self, lora_name, lora_path):
        if lora_name in self.adapters:
            raise Refusal(400, "That name is loaded already.")
        if not (config := Path(lora_path, "adapter_config.json")).exists():
            raise Refusal(404, f"There is no adapter at {lora_path}.")
        if json.loads(config.read_text())["r"] > (self.max_lora_rank or 0):
            raise Refusal(500, "The rank is above max_lora_rank.")
        shared = {id(weight): weight for weight in self.base.parameters()}  # As in vLLM.
        model = copy.deepcopy(self.base, shared)
        if not self.ignores_weights:
            model = PeftModel.from_pretrained(model, lora_path).get_base_model()
        self.adapters[lora_name] = model
        return "Success"

    def on_unload_lora_adapter(self, lora_name):
        if self.adapters.pop(lora_name, None) is None:
            raise Refusal(404, "No adapter has that name.")
        return "Success"

    def on_collective_rpc(self, method, kwargs):
        if method != "reload_weights" or not Path(kwargs["weights_path"]).is_dir():
            raise Refusal(500, "The call failed.")
        if not self.ignores_weights:
            self.base = transformers.AutoModelForCausalLM.from_pretrained(kwargs["weights_path"])
        return {"results": [None]}

    def on_reset_prefix_cache(self):
        if not self.is_busy:
            self.prefix_cache.clear()
        return {"success": not self.is_busy}

    def on_update_weight_version(self, new_version):
        self.weight_version = new_version
        return {"success": True, "new_version": new_version}

    def on_weight_info(self):
        return {"weight_version": self.weight_version}

    def on_completions(self, model, prompt, max_tokens=16, seed=0, cache_salt=None, **options):
        network = self.base if model == self.model_path else self.adapters.get(model)
        if network is None:
            raise Refusal(404, f"There is no model {model}.")
        if len(prompt) + max_tokens > self.max_model_len:
            raise Refusal(400, "The request is longer than max_model_len.")
        if not -(2**63) <= seed < 2**63 or len(options.get("stop", ())) > 4:
            raise Refusal(400, "1 validation error")
        options = self.generation_config | options
        max_tokens = min(max_tokens, options.get("max_new_tokens", max_tokens))
        if (key := (model, cache_salt, tuple(prompt))) not in self.prefix_cache:
            self.prefix_cache[key] = network(torch.tensor([prompt]), logits_to_keep=1)
        output, generator = copy.deepcopy(self.prefix_cache[key]), torch.Generator()
        generator.manual_seed(seed)
        ids, logprobs = [], []
        while True:
            token, logprob = self.draw(output.logits[:, -1], prompt + ids, options, generator)
            ids.append(token)
            logprobs.append(logprob)
            has_stopped, stop_reason = self.stops(ids, options)
            if has_stopped or len(ids) == max_tokens:
                break
            # By position, as versions of transformers name the cache differently.
            output = network(torch.tensor([[token]]), None, None, output.past_key_values)
        choice = {
            "finish_reason": "stop" if has_stopped else "length",
            "stop_reason": stop_reason,
            "token_ids": ids if options.get("return_token_ids") else None,
            "logprobs": {"token_logprobs": logprobs} if "logprobs" in options else None,
        }
        return {"choices": [choice]}

    def draw(self, raw, context, options, generator):
        temperature, logits = options.get("temperature", 1.0), raw
        steps = [
            transformers.RepetitionPenaltyLogitsProcessor(options.get("repetition_penalty", 1.0))
        ]
        if temperature:
            steps += [
                transformers.TemperatureLogitsWarper(float(temperature)),
                transformers.MinPLogitsWarper(options.get("min_p", 0.0)),
                transformers.TopKLogitsWarper(options.get("top_k") or raw.shape[1]),
                transformers.TopPLogitsWarper(options.get("top_p", 1.0)),
            ]
        for step in steps:
            logits = step(torch.tensor([context]), logits)
        noise = torch.empty_like(logits).exponential_(generator=generator).log()
        token = int((logits - noise if temperature else logits).argmax())
        reported = logits if self.logprobs_mode == "processed_logprobs" else raw
        return token, float(reported.log_softmax(-1)[0, token])

    def stops(self, ids, options):
        """Return whether the completion ends here, and vLLM's `stop_reason`."""
        if ids[-1] == self.tokenizer.eos_token_id and not options.get("ignore_eos"):
            return True, None
        if ids[-1] in options.get("stop_token_ids", ()):
            return True, ids[-1]
        text = self.tokenizer.decode(ids, options.get("skip_special_tokens", True))
        found = next((stop for stop in options.get("stop", ()) if stop in text), None)
        return found is not None, found


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
        try:
            path, authorization = urlsplit(self.path).path, self.headers.get("Authorization")
            status, answer = 200, self.server.answer(path, body, authorization)
        except Refusal as refusal:
            status, message = refusal.args
            answer = {"error": {"message": message, "code": status}}
        if status is not None:
            data = (answer if isinstance(answer, str) else json.dumps(answer)).encode()
            with suppress(ConnectionError):  # The client has timed out.
                self.send_response(status)
                self.send_header("Content-Length", len(data))
                self.end_headers()
                self.wfile.write(data)

    do_POST = do_GET

    def log_message(self, *_):
        pass


@contextmanager
def serving(model, **settings):
    with StandInVLLM(model, **settings) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
