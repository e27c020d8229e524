"""Time one whole RL step on HotpotQA, here and on TRL's unmodified `GRPOTrainer`.

reflectgym samples the episodes. TRL is then made to write the same tokens, with all the work that they cost.
Each measurement has a process of its own, so that its peak memory is its own. Both sides have the same
allocator. Each makes the step twice, since a process's first step also pays for what happens once in a run.
"""

import argparse
import json
import os
import tempfile
import time
from pathlib import Path

import torch
from processes import apart, peak_gb
from stock_trl import GENERATIONS, peer_step

from reflectgym.algorithms.history import Schedule
from reflectgym.cli.main import QUIET
from reflectgym.cli.memory import HUGE_PAGES, keep_freed_memory
from reflectgym.experiment.builders import build_env, build_local_model
from reflectgym.experiment.keys import parse_arguments
from reflectgym.experiment.layers import load_config
from reflectgym.inference.adapters import load_adapters, unfreeze
from reflectgym.inference.cpu.linear import product, suits_onednn
from reflectgym.inference.models import add_lora, save_adapter
from reflectgym.io.cache import cached, fingerprint
from reflectgym.progress import note
from reflectgym.storage.run_folder import RunFolder
from reflectgym.storage.tracking import Tracker
from reflectgym.trainers.arguments import train_quietly
from reflectgym.trainers.rl.trainer import EpisodeTrainer
from reflectgym.trainers.sft.demonstrations import demonstrations
from reflectgym.trainers.sft.warm_start import warm_start

SETTINGS = {
    "env.name": "hotpotqa",
    "lora.depth": "1",
    "train.steps": "1",
    "train.tasks_per_step": "2",
    "train.group_size": "8",
    "train.updates_per_step": "1",  # with more, TRL would make a pass for the old log-probabilities
    "train.micro_batch": "8",
    "train.learning_rate": "0",  # so that both sides have the same weights in any step
    "train.gradient_checkpointing": "false",
    "warmup.episodes": "64",
    "warmup.batch_size": "2",
    "warmup.mistakes": "0",
}


def warm_adapter(config) -> Path:
    """An untrained model calls no tools, and its episodes would be nothing like a run's."""

    def write(folder):
        keep_freed_memory()
        env = build_env(config, "train")
        policy = build_local_model(config, env)
        policy.model = add_lora(policy.model, config.lora, config.seed)
        shown = demonstrations(env, config.warmup.episodes, config.seed, config.warmup.mistakes, 0)
        with Tracker(RunFolder.create(folder, {}), mode="disabled") as tracker:
            warm_start(
                policy, [one.example(policy.chat) for one in shown], config.warmup, config.seed, tracker
            )
        save_adapter(policy.model, tracker.run.adapter)

    key = fingerprint([config.model, config.env, config.lora, config.warmup, config.seed])
    return cached("benchmark", key, write, lambda folder: RunFolder(folder).adapter)


def timed_step(policy, env, config, marks):
    """Note the time at its start, after its rollout and at its end."""
    tasks, reports = Schedule(env.tasks, config.seed), []
    with tempfile.TemporaryDirectory() as scratch:
        trainer = EpisodeTrainer(
            policy, env, tasks, config.train, config.algo, config.seed, scratch, reports.append
        )
        draw = trainer.batches.draw

        def timed_draw(sampler):
            marks.append(clock())
            batch = draw(sampler)
            marks.append(clock())
            return batch

        trainer.batches.draw = timed_draw
        train_quietly(trainer)
        marks.append(clock())
    return reports[0]


def own_step(config, adapter):
    keep_freed_memory()
    env = build_env(config, "train")
    policy = build_local_model(config, env)
    policy.model = load_adapters(policy.model, adapter)
    unfreeze(policy.model)
    marks = []
    for _ in range(2):
        report = timed_step(policy, env, config, marks)
    sequences = [rollout.sequence() for rollout in report.rollouts]
    return {
        "first_step_seconds": marks[2] - marks[0],
        "rollout_seconds": marks[-2] - marks[-3],
        "update_seconds": marks[-1] - marks[-2],
        "peak_gb": peak_gb(),
        "micro_batch": config.train.pass_size(1),
        "tokens": sum(len(sequence.ids) for sequence in sequences),
        "sampled_tokens": sum(len(sequence.trained) for sequence in sequences),
        "mean_return": sum(rollout.episode.total_reward for rollout in report.rollouts) / len(sequences),
        "grad_norm": report.metrics["grad_norm"],
        "zero_advantage_groups": report.metrics["zero_advantage_groups"],
        "gflop": needed_gflop(policy.model, sequences),
        "script": [(r.episode.task.id, [segment.sampled for segment in r.segments]) for r in report.rollouts],
    }


def stock_step(config, adapter, script, micro_batch, generation):
    return {**peer_step(config, adapter, script, micro_batch, generation, clock), "peak_gb": peak_gb()}


def needed_gflop(model, sequences):
    """In linear layers, with each distinct prefix once: a pass to sample, and two to train a LoRA."""
    head = model.get_output_embeddings().weight.numel()
    linears = (layer for name, layer in model.named_modules() if "lora" not in name)
    body = sum(layer.weight.numel() for layer in linears if isinstance(layer, torch.nn.Linear)) - head
    tree, read, predicted = {}, 0, set()
    for sequence in sequences:
        node, trained = tree, set(sequence.trained)
        for position, token in enumerate(sequence.ids[:-1], 1):
            read += token not in node
            node = node.setdefault(token, {})
            predicted |= {id(node)} if position in trained else set()
    return 3 * 2 * (body * read + head * len(predicted)) / 1e9


def matrix_rate(config):
    """The best GFLOP/s of a large product, by any kernel at hand."""
    size = 1536 if config.policy.device == "cpu" else 8192
    matrix = torch.randn(size, size, device=config.policy.device, dtype=getattr(torch, config.policy.dtype))
    times = []
    # A shorter trial can fall within a slow spell of a shared CPU.
    while sum(times) < (10 if matrix.is_cpu else 1):
        for multiply in [torch.mm, *([product] if suits_onednn(matrix) else [])]:
            start = clock()
            multiply(matrix, matrix)
            times.append(clock() - start)
    return 2 * size**3 / min(times) / 1e9


def clock():
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def configured(function, given, *arguments):
    """A `Config` can't be pickled, so each process makes its own."""
    return function(load_config(given), *arguments)


def best_micro_batch(given, adapter, script):
    """Doubling while the update of one group gets faster."""
    group, group_size = {**given, "train.tasks_per_step": "1"}, int(given["train.group_size"])
    size, seconds = 1, {}
    while group_size % size == 0:
        try:
            trial = apart(configured, stock_step, group, adapter, script[:group_size], size, None)
        except torch.OutOfMemoryError:
            break
        seconds[size] = trial["update_seconds"]
        note(f"TRL updates on one group in {seconds[size]:.1f} s at micro-batch {size}.")
        if seconds[size] > min(seconds.values()):
            break
        size *= 2
    return min(seconds, key=seconds.get)


def fitting_step(given, adapter, script, size, generation):
    """TRL's step, at half the micro-batch wherever the whole runs out of memory."""
    try:
        return apart(configured, stock_step, given, adapter, script, size, generation)
    except torch.OutOfMemoryError:
        if size == 1:
            raise
        return fitting_step(given, adapter, script, size // 2, generation)


def measure(given, generations, peer_micro_batch):
    os.environ.update({**HUGE_PAGES, **os.environ})  # torch reads it as each process starts
    config, adapter = load_config(given), apart(configured, warm_adapter, given)
    sides = {"reflectgym": (own := apart(configured, own_step, given, adapter))}
    script, gflop, rate = own.pop("script"), own.pop("gflop"), apart(configured, matrix_rate, given)
    size = generations and (peer_micro_batch or best_micro_batch(given, adapter, script))
    for generation in generations:
        sides[f"trl_{generation}"] = peer = fitting_step(given, adapter, script, size, generation)
        for name in ("tokens", "sampled_tokens", "mean_return"):
            if abs(peer[name] - own[name]) > 1e-6:
                raise SystemExit(f"The sides did other work: {name} is {own[name]} and {peer[name]}.")
    for side in sides.values():
        side["seconds"] = side["rollout_seconds"] + side["update_seconds"]
        side["episodes_per_second"] = len(script) / side["seconds"]
        side["share_of_matrix_rate"] = gflop / side["seconds"] / rate
    peers = [side for side in sides.values() if side is not own]
    ratio = {
        f"{step}speedup": min(peer[f"{step}seconds"] for peer in peers) / own[f"{step}seconds"]
        for step in ("first_step_", "")
        if peers
    }
    setup = {"model": config.model, "device": config.policy.device, "dtype": config.policy.dtype}
    return {**setup, "episodes": len(script), "matrix_gflops": rate, **ratio, **sides}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("settings", nargs="*", help="key=value, as for train.py")
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--save", type=Path, help="a file for the JSON, since libraries print too")
    parser.add_argument("--no-peer", action="store_true", help="time reflectgym alone")
    parser.add_argument("--peer-micro-batch", type=int, help="skip the search for TRL's best")
    parser.add_argument(
        "--peer-generation",
        action="append",
        choices=GENERATIONS,
        help="how TRL samples. Of several, the fastest counts. The default is generate",
    )
    options = parser.parse_args()
    os.environ.update({**QUIET, "TRL_EXPERIMENTAL_SILENCE": "1", **os.environ})
    given = {**SETTINGS, **parse_arguments(options.settings)}
    generations = [] if options.no_peer else options.peer_generation or ["generate"]
    results = measure(given, generations, options.peer_micro_batch)
    if options.save:
        options.save.write_text(json.dumps(results, indent=2))
    if options.json:
        print(json.dumps(results, indent=2))
        return
    sides = {name: value for name, value in results.items() if isinstance(value, dict)}
    print(f"{'':24}" + "".join(f"{name:>16}" for name in sides))
    for row in sides["reflectgym"]:
        print(f"{row:24}" + "".join(f"{side[row]:16.5g}" for side in sides.values() if row in side))
    print(*(f"{name}: {value}" for name, value in results.items() if name not in sides), sep="\n")


if __name__ == "__main__":
    main()
