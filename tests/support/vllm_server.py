"""A stand-in for a vLLM server on loopback, which speaks to TRL's own client and samples greedily from what it is sent.

Only the transfer of the tensors differs. vLLM takes them over NCCL, and this server over HTTP.
"""

import json
import queue
import threading
from contextlib import ExitStack, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from unittest import mock

import safetensors.torch
import torch
from trl.generation import vllm_client, vllm_generation
from trl.trainer import distillation_trainer

_INFO = {"model_config": {"logprobs_mode": "processed_logprobs", "return_sampling_mask": False}}
_ANSWERS = {"/v1/models": {"data": [{"id": "tiny"}]}, "/server_info": {"vllm_config": _INFO}}


class Server(ThreadingHTTPServer):
    def __init__(self, model):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.model, self.url = model.eval(), f"http://127.0.0.1:{self.server_port}"
        self.updates, self.prompts, self.arriving = [], [], queue.Queue()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, daemon=True).start()
        return self

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()

    def update_weights(self, update_info):
        weights = {}
        for name, dtype, shape in zip(*map(update_info.get, ("names", "dtype_names", "shapes")), strict=True):
            ((sent_as, tensor),) = self.arriving.get(timeout=60).items()
            assert (sent_as, tensor.dtype, [*tensor.shape]) == (name, getattr(torch, dtype), shape)
            assert name not in weights
            self.model.get_parameter(name).data.copy_(weights.setdefault(name, tensor))
        self.updates.append(weights)
        return {}

    @torch.no_grad()
    def completions(self, prompt, n, max_tokens, **_):
        self.prompts.append(prompt)
        return {
            "choices": [self._choice(ids, 4 + 7 * number, max_tokens - number) for ids in prompt for number in range(n)]
        }

    def _choice(self, prompt, first, length):
        ids, logprobs = [], []
        while len(ids) < length:
            scores = self.model(torch.tensor([prompt + ids])).logits[0, -1].log_softmax(-1)
            ids.append(int(scores.argmax()) if ids else first)
            logprobs.append(float(scores[ids[-1]]))
        tokens = {"tokens": [f"token_id:{each}" for each in ids], "top_logprobs": [None] * length}
        return {"prompt_token_ids": prompt, "token_ids": ids, "logprobs": {**tokens, "token_logprobs": logprobs}}


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self._answer(_ANSWERS.get(self.path.partition("?")[0], {}))

    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.path == "/tensor":
            self.server.arriving.put(safetensors.torch.load(body))
        method = {"/update_weights": self.server.update_weights, "/v1/completions": self.server.completions}
        self._answer(method[self.path](**json.loads(body)) if self.path in method else {})

    def _answer(self, value):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(value).encode())

    def log_message(self, *_):
        pass


@contextmanager
def as_if_vllm_were_installed():
    def connect(client, device):
        client.session.trust_env, client.communicator = False, client

    def send(iterator, trainer_args):
        for name, tensor in iterator:
            client = trainer_args.group
            client.session.post(f"{client.base_url}/tensor", safetensors.torch.save({name: tensor.contiguous()}))

    with ExitStack() as stack:
        stack.enter_context(mock.patch.dict("os.environ", no_proxy="127.0.0.1"))
        stack.enter_context(mock.patch.object(vllm_client.VLLMClient, "init_communicator", connect))
        for file in (vllm_client, vllm_generation, distillation_trainer):
            stack.enter_context(mock.patch.object(file, "is_vllm_available", lambda: True))
        engine = {"NCCLWeightTransferEngine": SimpleNamespace(trainer_send_weights=send)}
        stack.enter_context(mock.patch.dict(vars(vllm_client), engine, NCCLTrainerSendWeightsArgs=SimpleNamespace))
        yield
