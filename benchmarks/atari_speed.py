"""Agent steps a second, and memory, of training on Montezuma's Revenge beside Stable-Baselines3's DQN.

python benchmarks/atari_speed.py --peers PYTHON [--steps 100000]

The peer needs ale-py. Both sides have the guided preset's network, batch size and replay ratio, eight of
ale-py's vector games, and a replay buffer that holds every step. Our offline dataset is tiny, so the
replay buffer dominates memory. The time is that of collecting and learning, and ours includes checkpoints.
"""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
import time

from measuring import get_peak_bytes

ENV_COUNT, BATCH_SIZE, STEPS_PER_UPDATE = 8, 128, 32


def time_hybridrl(steps: int) -> float:
    import hybridrl
    from hybridrl.experiments.atari.logs import make_dataset

    # A short dataset, since nothing is fitted until a reward has been seen.
    settings = {"preset": "guided", "offline_updates": 8, "replay_size": steps + 5000}
    with tempfile.TemporaryDirectory() as out:
        arguments = {"steps": steps, "evaluation_steps": 0, "settings": settings, "out": out}
        run = hybridrl.train("ALE/MontezumaRevenge-v5", make_dataset("easy", steps=1500), **arguments)
    return run.summary["seconds"] - run.summary["seconds_by_phase"]["starting"]


def time_peer(steps: int) -> float:
    import ale_py
    import numpy as np
    from stable_baselines3 import DQN
    from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
    from stable_baselines3.common.vec_env import VecEnv
    from torch import nn

    class AtariVecEnv(VecEnv):
        """Faster than the peer's own Atari wrappers."""

        def __init__(self):
            protocol = {"repeat_action_probability": 0.25, "full_action_space": True, "use_fire_reset": False}
            self.games = ale_py.AtariVectorEnv(
                "montezuma_revenge", ENV_COUNT, autoreset_mode="SameStep", **protocol
            )
            super().__init__(ENV_COUNT, self.games.single_observation_space, self.games.single_action_space)

        def reset(self):
            return self.games.reset(seed=0)[0]

        def step_async(self, actions):
            self.games.send(actions.astype(np.int32))

        def step_wait(self):
            observations, rewards, terminations, truncations, _ = self.games.recv()
            return observations, rewards, terminations | truncations, [{} for _ in range(ENV_COUNT)]

        def get_attr(self, *_, **__):
            return [None] * ENV_COUNT

        set_attr = env_method = env_is_wrapped = close = get_attr

    class PatchEncoder(BaseFeaturesExtractor):
        def __init__(self, space):
            super().__init__(space, 49 * 32)
            layers = nn.Conv2d(4, 16, 4, 4), nn.ReLU(), nn.Conv2d(16, 32, 3, 3), nn.ReLU(), nn.Flatten()
            self.layers = nn.Sequential(*layers)

        def forward(self, images):
            return self.layers(images)

    model = DQN(
        "CnnPolicy",
        AtariVecEnv(),
        buffer_size=steps,
        learning_starts=1000,
        batch_size=BATCH_SIZE,
        train_freq=STEPS_PER_UPDATE // ENV_COUNT,
        exploration_fraction=0.001,
        policy_kwargs={"features_extractor_class": PatchEncoder, "net_arch": [256, 256]},
    )
    started = time.perf_counter()
    model.learn(steps)
    return time.perf_counter() - started


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", metavar="PYTHON")
    parser.add_argument("--steps", type=int, default=100_000)
    parser.add_argument("--side", choices=["ours", "peer"], help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.side:
        seconds = {"ours": time_hybridrl, "peer": time_peer}[options.side](options.steps)
        print(json.dumps([seconds, get_peak_bytes(resource.getrusage(resource.RUSAGE_SELF)) / 1e9]))
        sys.exit()
    print("| Learner | Agent steps a second | Peak GB |\n|---|---|---|")
    for name, side, python in [
        ("deep-hyq, guided", "ours", sys.executable),
        ("Stable-Baselines3 DQN", "peer", options.peers),
    ]:
        if python:
            output = subprocess.check_output(
                [python, __file__, "--side", side, "--steps", str(options.steps)]
            )
            seconds, memory = json.loads(output.splitlines()[-1])
            print(f"| {name} | {options.steps / seconds:,.0f} | {memory:.2f} |", flush=True)
