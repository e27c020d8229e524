"""A declared stand-in for vLLM, whose wheels need a GPU. tests/vllm has the tests of the real one.

It samples from a plain copy of the model, whose weights come only by being sent. As a script, it runs the
command line with the stand-in in place.
"""

import sys
from importlib.machinery import ModuleSpec
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoModelForCausalLM
from trl.generation import vllm_client, vllm_generation
from trl.generation.vllm_client import VLLMClient

from reflectgym.inference import ranks
from reflectgym.inference.engines import vllm


class Engine:
    def __init__(self, model, sharpness):
        self.model = AutoModelForCausalLM.from_pretrained(model).eval()
        self.sharpness = sharpness  # other than 1, its arithmetic is not the trainer's
        self.generator, self.requests = torch.Generator().manual_seed(0), {}

    @torch.no_grad()
    def load_weights(self, weights):
        for name, value in weights:
            self.model.get_parameter(name).copy_(value)

    @torch.no_grad()
    def complete(self, prompt, temperature, max_tokens, stop_token_ids, ignore_eos, seed=None, **rest):
        assert (ignore_eos, rest.get("top_p", 1), rest.get("top_k", 0)) == (True, 1, 0)
        generator = self.generator if seed is None else torch.Generator().manual_seed(seed)
        ids, logprobs = [], []
        while len(ids) < max_tokens and not set(ids) & set(stop_token_ids):
            logits = self.model(torch.tensor([prompt + ids])).logits[0, -1]
            scores = (logits * self.sharpness / (temperature or 1)).log_softmax(-1)
            drawn = (
                torch.multinomial(scores.exp(), 1, generator=generator) if temperature else scores.argmax()
            )
            ids.append(drawn.item())
            logprobs.append(scores[ids[-1]].item())
        return ids, logprobs

    def add_request(self, name, prompt, sampling):
        self.requests[name] = prompt["prompt_token_ids"], sampling

    def step(self):
        """The latest request is answered first."""
        name, (prompt, sampling) = self.requests.popitem()
        ids, values = self.complete(prompt, **sampling)
        logprobs = [{i: SimpleNamespace(logprob=v)} for i, v in zip(ids, values, strict=True)]
        return [SimpleNamespace(request_id=name, outputs=[SimpleNamespace(token_ids=ids, logprobs=logprobs)])]

    def abort_request(self, names):
        self.requests = {name: one for name, one in self.requests.items() if name not in names}


def install(patch, folder, sharpness=1.0):
    """`patch` is a `pytest.MonkeyPatch`."""
    engine = Engine(folder, sharpness)

    class LLM:
        llm_engine = engine

        def __init__(self, model, logprobs_mode, **_):
            assert (model, logprobs_mode) == (str(folder), "processed_logprobs")

        def reset_prefix_cache(self):
            pass

        def collective_rpc(self, method, kwargs):
            assert method == "reload_weights"
            engine.load_weights(kwargs["weights_iterator"])

    class Client(VLLMClient):
        """TRL's own request and its reading of the reply, with no server between them."""

        def __init__(self, base_url, **_):
            self.base_url, self.model = base_url, str(folder)

        def init_communicator(self, device):
            pass

        def reset_prefix_cache(self):
            pass

        def get_server_info(self):
            return {"model_config": {"logprobs_mode": "processed_logprobs"}}

        def update_named_params(self, metadata, weights):
            engine.load_weights(weights)
            torch.save(engine.model.state_dict(), f"{folder}.served")

        def _post(self, url, json):
            if ranks.index():  # a real server is one for all ranks, and only the first sends it weights
                engine.load_weights(torch.load(f"{folder}.served").items())
            assert url.endswith("/v1/completions") and json["prompt"]
            choices = []
            for prompt in json["prompt"]:
                ids, values = engine.complete(**{**json, "prompt": prompt})
                tokens = [f"token_id:{token}" for token in ids]
                top = [{token: value} for token, value in zip(tokens, values, strict=True)]
                logprobs = {"tokens": tokens, "token_logprobs": values, "top_logprobs": top}
                choices.append({"prompt_token_ids": prompt, "token_ids": ids, "logprobs": logprobs})
            return {"choices": choices}

    modules = {
        "vllm": {"LLM": LLM, "SamplingParams": dict},
        "vllm.distributed": {"get_tp_group": None},
        "vllm.sampling_params": {"RequestOutputKind": SimpleNamespace(FINAL_ONLY=2)},
    }
    for name, parts in modules.items():
        patch.setitem(sys.modules, name, SimpleNamespace(**parts, __spec__=ModuleSpec(name, None)))
    for module in (vllm_client, vllm_generation):
        patch.setattr(module, "VLLMClient", Client)
    patch.setattr(vllm_generation, "is_vllm_available", lambda min_version=None: True)
    patch.setattr("reflectgym.experiment.launch.check_vllm_is_there", lambda settings: None)
    for name in ("_start", "_connect"):  # nothing of this is kept for another test
        patch.setattr(vllm, name, getattr(vllm, name).__wrapped__)
    return engine


if __name__ == "__main__":
    from reflectgym.cli.main import main

    model = next(word for word in sys.argv if word.startswith("model=")).removeprefix("model=")
    install(pytest.MonkeyPatch(), model)
    main(["train", *sys.argv[1:]])
