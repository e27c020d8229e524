"""A declared stand-in for vLLM, which needs a GPU. TRL's own `VLLMGeneration` runs on top of it, unchanged.

It samples from a plain copy of the model, whose weights come only through TRL's synchronisation. As a script,
it runs the command line with the stand-in in place.
"""

import sys
from types import SimpleNamespace

import torch
from transformers import AutoModelForCausalLM
from trl.generation import vllm_generation
from trl.generation.vllm_client import VLLMClient


class Engine:
    def __init__(self, model, sharpness):
        self.model = AutoModelForCausalLM.from_pretrained(model).eval()
        self.sharpness = sharpness  # other than 1, its arithmetic is not the trainer's
        self.generator = torch.Generator().manual_seed(0)

    @torch.no_grad()
    def load_weights(self, weights):
        for name, value in weights:
            self.model.get_parameter(name).copy_(value)

    @torch.no_grad()
    def complete(self, prompt, temperature, max_tokens, stop_token_ids, ignore_eos, top_p, top_k, **_):
        assert (ignore_eos, top_p, top_k) == (True, 1, 0)
        ids, logprobs = [], []
        while len(ids) < max_tokens and not set(ids) & set(stop_token_ids):
            logits = self.model(torch.tensor([prompt + ids])).logits[0, -1]
            scores = (logits * self.sharpness / temperature).log_softmax(-1)
            ids.append(torch.multinomial(scores.exp(), 1, generator=self.generator).item())
            logprobs.append(scores[ids[-1]].item())
        return ids, logprobs


def install(patch, folder, sharpness=1.0):
    """`patch` is such as `monkeypatch.setattr`."""
    engine = Engine(folder, sharpness)

    class LLM:
        def __init__(self, model, logprobs_mode, **_):
            assert (model, logprobs_mode) == (str(folder), "processed_logprobs")
            worker = SimpleNamespace(model_runner=SimpleNamespace(model=engine))
            self.llm_engine = SimpleNamespace(model_executor=SimpleNamespace(driver_worker=worker))

        def reset_prefix_cache(self):
            pass

        def generate(self, prompts, sampling_params, use_tqdm):
            return list(self._outputs(prompts, sampling_params))

        def _outputs(self, prompts, sampling_params):
            for prompt in (row["prompt_token_ids"] for row in prompts):
                ids, values = engine.complete(prompt, **sampling_params)
                logprobs = [{i: SimpleNamespace(rank=1, logprob=v)} for i, v in zip(ids, values, strict=True)]
                output = SimpleNamespace(token_ids=ids, logprobs=logprobs)
                yield SimpleNamespace(prompt_token_ids=prompt, outputs=[output])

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

        def _post(self, url, json):
            assert url.endswith("/v1/completions") and json["prompt"]
            choices = []
            for prompt in json["prompt"]:
                ids, values = engine.complete(**{**json, "prompt": prompt})
                tokens = [f"token_id:{token}" for token in ids]
                top = [{token: value} for token, value in zip(tokens, values, strict=True)]
                logprobs = {"tokens": tokens, "token_logprobs": values, "top_logprobs": top}
                choices.append({"prompt_token_ids": prompt, "token_ids": ids, "logprobs": logprobs})
            return {"choices": choices}

    parts = {"LLM": LLM, "SamplingParams": dict, "VLLMClient": Client}
    for name, value in {**parts, "is_vllm_available": lambda min_version=None: True}.items():
        patch(vllm_generation, name, value)


if __name__ == "__main__":
    from reflectgym.cli.main import main
    from reflectgym.experiment import launch

    install(setattr, next(word for word in sys.argv if word.startswith("model=")).removeprefix("model="))
    launch.check_vllm_is_there = lambda settings: None
    main(["train", *sys.argv[1:]])
