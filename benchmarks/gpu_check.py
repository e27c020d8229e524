"""All that should be run on a GPU, within ten minutes: doctor, the tests, the benchmark and a HotpotQA run.

Each part has a time limit, and a part that fails does not stop the next. The logs and summary.json go to OUT.
Download the model and the data first. To rehearse on a CPU, add --rehearse.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import time
from importlib.util import find_spec
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
SECONDS = {"doctor": 60, "tests": 70, "benchmark": 290, "train": 170}
REHEARSAL_SLOWDOWN = 4
ON_A_GPU = {
    "all": [f"model={MODEL}", "profile=gpu", "env=hotpotqa"],
    "benchmark": ["train.tasks_per_step=8", "warmup.batch_size=8", "policy.max_action_tokens=192"],
    "train": [
        *("warmup.episodes=400", "correction.episodes=0", "train.steps=4", "train.tasks_per_step=8"),
        *("policy.max_action_tokens=192", "eval.limit=128", "eval.untrained=false"),
    ],
}
ON_A_CPU = {
    "all": [
        "profile=gpu",
        "policy.device=cpu",
        "policy.dtype=float32",
        "policy.engine=transformers",
        "env=hotpotqa",
    ],
    "benchmark": [
        *("train.tasks_per_step=1", "train.group_size=2", "warmup.episodes=2"),
        *("policy.max_action_tokens=8", "policy.max_tokens=400"),
    ],
    "train": [
        *("warmup.episodes=2", "correction.episodes=0", "train.steps=1", "train.tasks_per_step=1"),
        *("train.group_size=2", "policy.max_action_tokens=8", "eval.limit=2", "eval.untrained=false"),
    ],
}


def commands(out, rehearses, given):
    sizes = ON_A_CPU if rehearses else ON_A_GPU
    model = ["model=HuggingFaceTB/SmolLM2-135M-Instruct"] * rehearses

    def settings(part):
        """A later setting replaces an earlier one of the same key."""
        words = [*model, *sizes["all"], *sizes.get(part, []), *given]
        return list({word.partition("=")[0]: word for word in words}.values())

    # TRL is given its fastest way that is installed. Without flash attention, that is plain generate.
    has_flash = find_spec("flash_attn") or find_spec("flash_attn_interface")
    ways = ["vllm"] if find_spec("vllm") else ["generate", *["continuous"] * bool(has_flash or rehearses)]
    peers = [f"--peer-micro-batch={2 if rehearses else 4}", *(f"--peer-generation={way}" for way in ways)]
    return {
        "doctor": ["-m", "reflectgym.cli", "doctor", *settings("doctor")],
        # Each of vLLM's own tests takes a minute to start it. make test-gpu runs them too.
        "tests": ["-m", "pytest", "-q", str(ROOT / "tests/gpu/test_device.py")],
        "benchmark": [
            str(ROOT / "benchmarks/train_step.py"),
            f"--save={out / 'benchmark.json'}",
            *peers,
            *settings("benchmark"),
        ],
        "train": [str(ROOT / "train.py"), *settings("train"), "wandb.mode=disabled", f"out={out / 'run'}"],
    }


def run(name, words, out, limit, variables):
    """Run one part, and end it with all that it started if it is late."""
    start = time.monotonic()
    with (out / f"{name}.out").open("w") as output, (out / f"{name}.log").open("w") as log:
        part = subprocess.Popen(
            [sys.executable, *words], stdout=output, stderr=log, env=variables, start_new_session=True
        )
        try:
            status = "failed" if part.wait(limit) else "passed"
        except subprocess.TimeoutExpired:
            status = "out of time"
        finally:
            if part.poll() is None:
                os.killpg(part.pid, signal.SIGKILL)
                part.wait()
    return {"status": status, "seconds": round(time.monotonic() - start)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument(
        "settings", nargs="*", help="key=value for every part, such as model=DIR env.data=DIR"
    )
    parser.add_argument("--rehearse", action="store_true")
    parser.add_argument("--only", action="append", choices=SECONDS, help="these parts share the ten minutes")
    options = parser.parse_intermixed_args()
    (out := options.out).mkdir(parents=True, exist_ok=True)
    variables = {**os.environ, "REFLECTGYM_TEST_DEVICE": "cpu" if options.rehearse else "cuda"}
    parts = {
        k: v
        for k, v in commands(out, options.rehearse, options.settings).items()
        if k in (options.only or SECONDS)
    }
    left, summary = sum(SECONDS.values()) * (REHEARSAL_SLOWDOWN if options.rehearse else 1), {}
    for name, words in parts.items():
        # What a part leaves of its time goes to those after it.
        limit = left * SECONDS[name] / sum(SECONDS[other] for other in parts if other not in summary)
        summary[name] = done = run(name, words, out, limit, variables)
        left -= done["seconds"]
        print(
            f"{name}: {done['status']} in {done['seconds']} s\n{(out / f'{name}.out').read_text()}",
            flush=True,
        )
        if done["status"] == "passed" and name == "benchmark":
            done["figures"] = json.loads((out / "benchmark.json").read_text())
        if done["status"] == "passed" and name == "train":
            stages = json.loads((out / "run/results.json").read_text())["stages"]
            done["figures"] = {stage: results["metrics"] for stage, results in stages.items()}
        (out / "summary.json").write_text(json.dumps(summary, indent=2))
    raise SystemExit(any(done["status"] != "passed" for done in summary.values()))


if __name__ == "__main__":
    main()
