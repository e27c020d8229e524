"""Write the data files for SkyRL's trainer, and play one of their rows as its generator does.

python examples/skyrl_tasks.py data/skyrl
"""

import sys
from pathlib import Path

import skyrl_gym
from datasets import Dataset

from reflectgym.envs import make_env
from reflectgym.integrations.skyrl import register, task_rows

folder = Path(sys.argv[1])
folder.mkdir(parents=True, exist_ok=True)
train = make_env("toolworld", tools=5)
for env in (train, train.with_split("validation")):
    name = f"toolworld_{env.split}"
    register(name, env)  # to train, do this in the Ray task that starts SkyRL's experiment
    Dataset.from_list(task_rows(name, env)).to_parquet(folder / f"{env.split}.parquet")

row = Dataset.from_parquet(str(folder / "train.parquet"))[0]
with skyrl_gym.make(row["env_class"], env_config={}, extras=row) as episode:
    messages, _ = episode.init(row["prompt"])
    print(messages[0]["content"])
    done = False
    while not done:
        step = episode.step("I guess.<answer>Nobody</answer>")  # a model would write this
        done = step["done"]
    print(f"reward {step['reward']:+.2f}, success {episode.get_metrics()['success']}")
