"""The peer of train_step.py: TRL's `GRPOTrainer` as it comes, with each of its ways to generate."""

import tempfile
from functools import partial

import torch
from datasets import Dataset
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig
from trl import GRPOConfig, GRPOTrainer

from reflectgym.cli.memory import keep_freed_memory
from reflectgym.experiment.builders import build_env
from reflectgym.inference.chat import ChatFormat
from reflectgym.inference.engines.continuous import flash_package


class Follow:
    """A logits processor that leaves each row only the next token of its script. The sampling still runs."""

    def __init__(self, actions, start, end_of_turn):
        self.actions, self.start, self.end_of_turn = actions, start, end_of_turn

    def __call__(self, ids, scores):
        place = ids.shape[1] - self.start
        tokens = [action[place] if place < len(action) else self.end_of_turn for action in self.actions]
        scores[range(len(tokens)), tokens] += 1e4
        return scores


def with_generate(trainer, chat, config, contexts, actions):
    """One batched call for the episodes that are still open."""
    model = trainer.model
    inputs = chat.tokenizer.pad({"input_ids": contexts}, padding_side="left", return_tensors="pt")
    start = inputs["input_ids"].shape[1]
    written = model.generate(
        **inputs.to(model.device),
        do_sample=True,
        temperature=config.train.temperature,
        top_k=0,
        top_p=1.0,
        max_new_tokens=config.policy.max_action_tokens,
        eos_token_id=chat.end_of_turn,
        pad_token_id=chat.tokenizer.pad_token_id,
        use_cache=True,
        logits_processor=[Follow(actions, start, chat.end_of_turn)],
    )
    assert [
        row[start : start + len(one)] for row, one in zip(written.tolist(), actions, strict=True)
    ] == actions


def with_continuous_batching(trainer, chat, config, contexts, actions):
    """This is `generate_batch`, with a length for each request. It writes as many tokens as the script."""
    sampling = GenerationConfig(do_sample=True, temperature=config.train.temperature, eos_token_id=-1)
    with trainer.model.continuous_batching_context_manager(
        sampling, continuous_batching_config=trainer.continuous_batching_config, warmup=False
    ) as manager:
        for context, action in zip(contexts, actions, strict=True):
            manager.add_request(context, max_new_tokens=len(action))
        lengths = [len(manager.get_result(timeout=600).generated_tokens) for _ in actions]
    trainer.model.train()
    assert sorted(lengths) == sorted(map(len, actions))


def with_vllm(trainer, chat, config, contexts, actions):
    """It writes as many tokens as the script. They are other tokens, so the next turn reads them again."""
    from vllm import SamplingParams

    options = {"temperature": config.train.temperature, "ignore_eos": True, "logprobs": 0}
    written = trainer.vllm_generation.llm.generate(
        [{"prompt_token_ids": context} for context in contexts],
        [SamplingParams(**options, max_tokens=len(action)) for action in actions],
        use_tqdm=False,
    )
    assert [len(one.outputs[0].token_ids) for one in written] == list(map(len, actions))


GENERATIONS = {"generate": with_generate, "continuous": with_continuous_batching, "vllm": with_vllm}


def roll_out(write, chat, env, script):
    tasks = {task.id: task for task in env.tasks}
    sessions = [env.begin(tasks[task_id]) for task_id, _ in script]
    prompts = [chat.opening(session.episode.prompt) for session in sessions]
    completions, masks = [[] for _ in sessions], [[] for _ in sessions]
    for turn in range(max(len(actions) for _, actions in script)):
        playing = [index for index, (_, actions) in enumerate(script) if turn < len(actions)]
        written = [script[index][1][turn] for index in playing]
        if write:
            write([prompts[index] + completions[index] for index in playing], written)
        for index, action in zip(playing, written, strict=True):
            observation, *_ = sessions[index].step(chat.text(action))
            goes_on = turn + 1 < len(script[index][1])
            between = chat.continuation(action, observation) if goes_on else []
            completions[index] += action + between
            masks[index] += [1] * len(action) + [0] * len(between)
    return {
        "prompt_ids": prompts,
        "completion_ids": completions,
        "env_mask": masks,
        "logprobs": None,
        "returns": [session.episode.total_reward for session in sessions],
    }


def peer_step(config, adapter, script, micro_batch, generation, clock):
    """Time a step twice. With no `generation`, only the update is real, to choose a micro-batch by."""
    keep_freed_memory()
    env, chat = build_env(config, "train"), ChatFormat(AutoTokenizer.from_pretrained(config.model))
    # Hub kernels need a network, and neither side has them.
    dtype = getattr(torch, config.policy.dtype)
    base = AutoModelForCausalLM.from_pretrained(config.model, dtype=dtype, use_kernels=False)
    torch.backends.cuda.enable_cudnn_sdp(False)  # a short run would mostly time cuDNN's plans
    model = PeftModel.from_pretrained(base.to(config.policy.device), adapter, is_trainable=True)
    marks, played = [], {}

    def rollout_func(prompts, trainer):
        marks.append(clock())
        write = generation and partial(GENERATIONS[generation], trainer, chat, config)
        played.update(roll_out(write, chat, env, script))
        marks.append(clock())
        return dict(played)

    with tempfile.TemporaryDirectory() as scratch:
        arguments = GRPOConfig(
            output_dir=scratch,
            use_cpu=config.policy.device == "cpu",
            bf16=False,
            activation_checkpointing=False,
            optim="adamw_torch_fused",
            max_steps=(steps := 2 if generation else 1),
            num_generations=config.train.group_size,
            per_device_train_batch_size=micro_batch,
            gradient_accumulation_steps=len(script) // micro_batch,
            learning_rate=config.train.learning_rate,
            temperature=config.train.temperature,
            max_completion_length=config.policy.max_tokens,
            loss_type="grpo",
            beta=0,
            logging_steps=1,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
            use_transformers_continuous_batching=generation == "continuous",
            transformers_continuous_batching_config={"auto_switch_to_flash": flash_package() is not None},
            use_vllm=generation == "vllm",
            vllm_mode="colocate",
            vllm_max_model_length=config.policy.max_tokens,
            vllm_importance_sampling_correction=False,
        )
        trainer = GRPOTrainer(
            model=model,
            reward_funcs=lambda returns, **_: returns,
            args=arguments,
            train_dataset=Dataset.from_dict({"prompt": [""] * config.train.tasks_per_step * steps}),
            processing_class=chat.tokenizer,
            rollout_func=rollout_func,
        )
        trainer.train()
        marks.append(clock())
    return {
        "first_step_seconds": marks[2] - marks[0],
        "rollout_seconds": marks[-2] - marks[-3],
        "update_seconds": marks[-1] - marks[-2],
        "micro_batch": micro_batch,
        "tokens": sum(map(len, played["prompt_ids"] + played["completion_ids"])),
        "sampled_tokens": sum(map(sum, played["env_mask"])),
        "mean_return": sum(played["returns"]) / len(script),
        "grad_norm": trainer.state.log_history[steps - 1]["grad_norm"],
    }
