"""The peer of train_step.py: TRL's `GRPOTrainer` as it comes, with a `rollout_func` that calls `generate`."""

import tempfile

import torch
from datasets import Dataset
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import GRPOConfig, GRPOTrainer

from reflectgym.experiment.builders import build_env
from reflectgym.inference.chat import ChatFormat


class Follow:
    """A logits processor that leaves each row only the next token of its script. The sampling still runs."""

    def __init__(self, actions, start, end_of_turn):
        self.actions, self.start, self.end_of_turn = actions, start, end_of_turn

    def __call__(self, ids, scores):
        place = ids.shape[1] - self.start
        tokens = [action[place] if place < len(action) else self.end_of_turn for action in self.actions]
        scores[range(len(tokens)), tokens] += 1e4
        return scores


def write_turn(model, chat, contexts, actions, config):
    """One batched call for the episodes that are still open."""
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
    return [row[start : start + len(action)] for row, action in zip(written.tolist(), actions, strict=True)]


def roll_out(model, chat, env, script, config, generate):
    tasks = {task.id: task for task in env.tasks}
    sessions = [env.begin(tasks[task_id]) for task_id, _ in script]
    prompts = [chat.opening(session.episode.prompt) for session in sessions]
    completions, masks = [[] for _ in sessions], [[] for _ in sessions]
    for turn in range(max(len(actions) for _, actions in script)):
        playing = [index for index, (_, actions) in enumerate(script) if turn < len(actions)]
        written = [script[index][1][turn] for index in playing]
        if generate:
            written = write_turn(model, chat, [prompts[i] + completions[i] for i in playing], written, config)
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


def peer_step(config, adapter, script, micro_batch, generate, clock):
    """Without `generate`, only the update is real, which is enough to choose a micro-batch."""
    env, chat = build_env(config, "train"), ChatFormat(AutoTokenizer.from_pretrained(config.model))
    base = AutoModelForCausalLM.from_pretrained(config.model, dtype=getattr(torch, config.policy.dtype))
    model = PeftModel.from_pretrained(base.to(config.policy.device), adapter, is_trainable=True)
    marks, played = [], {}

    def rollout_func(prompts, trainer):
        marks.append(clock())
        played.update(roll_out(model, chat, env, script, config, generate))
        marks.append(clock())
        return dict(played)

    with tempfile.TemporaryDirectory() as scratch:
        arguments = GRPOConfig(
            output_dir=scratch,
            use_cpu=config.policy.device == "cpu",
            bf16=False,
            activation_checkpointing=False,
            optim="adamw_torch_fused",
            max_steps=1,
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
        )
        trainer = GRPOTrainer(
            model=model,
            reward_funcs=lambda returns, **_: returns,
            args=arguments,
            train_dataset=Dataset.from_dict({"prompt": [""] * config.train.tasks_per_step}),
            processing_class=chat.tokenizer,
            rollout_func=rollout_func,
        )
        trainer.train()
        marks.append(clock())
    return {
        "rollout_seconds": marks[1] - marks[0],
        "update_seconds": marks[2] - marks[1],
        "micro_batch": micro_batch,
        "tokens": sum(map(len, played["prompt_ids"] + played["completion_ids"])),
        "sampled_tokens": sum(map(sum, played["env_mask"])),
        "mean_return": sum(played["returns"]) / len(script),
        "grad_norm": trainer.state.log_history[0]["grad_norm"],
    }
