"""Step four copies of an environment through GEM, with random actions.

python examples/gem_vector.py
"""

import gem

from reflectgym.envs import make_env
from reflectgym.integrations.gem import register

register("toolworld", make_env("toolworld", tools=5))

envs = gem.make_vec(["toolworld"] * 4, async_mode=True, seed=0)
observations, _ = envs.reset()
ended = 0
while ended < 8:
    actions = [env.sample_random_action() for env in envs.envs]  # a model would write these
    observations, rewards, terminated, truncated, _ = envs.step(actions)
    ended += (terminated | truncated).sum()
    print(f"rewards {rewards.round(2)}, episodes {ended}")
