"""Q-learning updates a second: deep-hyq against a plain PyTorch loop, on a GPU if there is one.

Both run one-step double Q-learning with the same network, batch and optimizer, and sample each minibatch from
a dataset in host memory. Needs torch.
"""

import copy
import os
import time

import numpy as np
import torch
from gymnasium import spaces
from measuring import print_headings, print_row
from torch import nn

from hybridrl import Dataset
from hybridrl.algorithms.deep_hyq import DeepHyQ, DeepHyQConfig
from hybridrl.algorithms.learner import TaskSpec
from hybridrl.core.transitions import Transitions
from hybridrl.data.buffers.mixed_buffer import MixedBuffer, OfflineRatioSchedule
from hybridrl.data.buffers.transition_buffers import OfflineBuffer, ReplayBuffer
from hybridrl.envs.gym_spaces import describe_spaces

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch shares the card.

ROWS, ACTIONS, SECONDS = 10_000, 4, 3
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
CASES = {
    "8 inputs, 64 x 64, batch 128": (spaces.Box(0, 255, (8,)), (64, 64), 128),
    "8 inputs, 256 x 256, batch 256": (spaces.Box(0, 255, (8,)), (256, 256), 256),
    "4 x 84 x 84 pixels, batch 64": (spaces.Box(0, 255, (4, 84, 84), np.uint8), (128, 64), 64),
}


def measure_update_rate(run_updates):
    """`run_updates` makes some updates, waits for them, and returns their number."""
    run_updates()
    started, updates = time.perf_counter(), 0
    while time.perf_counter() - started < SECONDS:
        updates += run_updates()
    return updates / (time.perf_counter() - started)


def measure_hybridrl(rows, space, hidden, batch_size):
    env_spaces, rng = describe_spaces(space, spaces.Discrete(ACTIONS)), np.random.default_rng(0)
    config = DeepHyQConfig(hidden=hidden, batch_size=batch_size, n_step=1, offline_updates=256)
    learner = DeepHyQ(TaskSpec(env_spaces, None, None), config)
    sources = MixedBuffer(
        OfflineBuffer(Dataset.from_transitions(rows, env_spaces).table),
        ReplayBuffer(env_spaces, 1),
        OfflineRatioSchedule(1),
    )
    states = [learner.init(sources, rng)]

    def run_updates():
        before = states.pop()
        states.append(learner.update(before, sources, rng))
        return learner.metrics(states[0])["updates"] - before.updates

    return measure_update_rate(run_updates)


def measure_pytorch(rows, space, hidden, batch_size):
    layers = [nn.Conv2d(4, 16, 8, 4), nn.ReLU(), nn.Conv2d(16, 32, 4, 2), nn.ReLU(), nn.Flatten()]
    layers = layers if len(space.shape) == 3 else []
    for width in hidden:
        layers += [nn.LazyLinear(width), nn.LayerNorm(width, elementwise_affine=False), nn.ReLU()]
    online = nn.Sequential(*layers, nn.Linear(hidden[-1], 1 + ACTIONS)).to(DEVICE)
    online(torch.zeros(1, *space.shape, device=DEVICE))
    target, optimizer = copy.deepcopy(online), torch.optim.AdamW(online.parameters(), fused=True)
    columns = [
        rows.observations[""],
        rows.actions,
        rows.rewards,
        rows.next_observations[""],
        rows.terminations,
    ]
    rng = np.random.default_rng(0)

    def q(network, observations):
        outputs = network(observations / 255)
        return outputs[:, :1] + outputs[:, 1:] - outputs[:, 1:].mean(1, keepdim=True)

    def run_updates():
        for batch in rng.integers(ROWS, size=(256, batch_size)):
            before, actions, rewards, after, terminations = (
                torch.from_numpy(c[batch]).to(DEVICE) for c in columns
            )
            with torch.no_grad():
                next_values = q(target, after).gather(1, q(online, after).argmax(1, keepdim=True))[:, 0]
            loss = (
                q(online, before).gather(1, actions[:, None])[:, 0]
                - rewards
                - 0.99 * ~terminations * next_values
            ) ** 2
            optimizer.zero_grad()
            loss.mean().backward()
            optimizer.step()
            with torch.no_grad():
                torch._foreach_lerp_(list(target.parameters()), list(online.parameters()), 0.03)
        loss.sum().item()
        return 256

    return measure_update_rate(run_updates)


def main():
    print(torch.cuda.get_device_name() if DEVICE == "cuda" else "CPU", "- PyTorch", torch.__version__)
    print_headings("Network", "deep-hyq", "PyTorch", "Ratio")
    rng = np.random.default_rng(0)
    for name, case in CASES.items():
        before, after = rng.integers(256, size=(2, ROWS, *case[0].shape), dtype=np.uint8).astype(
            case[0].dtype
        )
        actions, rewards = rng.integers(ACTIONS, size=ROWS), rng.random(ROWS, np.float32)
        rows = Transitions({"": before}, actions, rewards, {"": after}, rewards < 0.01, np.zeros(ROWS, bool))
        our_rate, peer_rate = measure_hybridrl(rows, *case), measure_pytorch(rows, *case)
        print_row(name, f"{our_rate:,.0f}", f"{peer_rate:,.0f}", f"{our_rate / peer_rate:.1f}x")


if __name__ == "__main__":
    main()
