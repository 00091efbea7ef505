"""A game-independent search: explore from snapshots, simplify the best plan, and roll it out repeatedly.

Exploration returns to rare cells, as in Go-Explore (Ecoffet et al., 2021). A cell is one value of one byte of
RAM. A plan repeats each action for several steps, which limits the effect of sticky actions.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from hybridrl.core.errors import RunError
from hybridrl.experiments.atari.emulator import MAX_EPISODE_STEPS, Emulator
from hybridrl.experiments.atari.games import ExpertGame

Plan = tuple[tuple[int, int], ...]  # Segments: an action and its repeat count.

_REPEAT_COUNTS = (4, 8, 16, 32)
_TOLERANCE = 0.03  # The fraction of the score that a simpler plan may lose.
_EPSILON = 0.005
_CELL_OFFSETS = np.arange(128) * 256


class _Node(NamedTuple):
    snapshot: Any
    plan: Plan = ()
    steps: int = 0
    score: int = 0
    gain: int = 0  # The score without its penalties.


class _Archive:
    """The visit count of each cell, and the best node that reaches it."""

    def __init__(self) -> None:
        self._visits, self._priorities = np.zeros(128 * 256), np.full(128 * 256, -np.inf)
        self._nodes: dict[int, _Node] = {}

    def add(self, node: _Node, ram: np.ndarray) -> None:
        cells, priority = _CELL_OFFSETS + ram, node.score - node.steps
        self._visits[cells] += 1
        better = cells[self._priorities[cells] < priority]
        self._priorities[better] = priority
        self._nodes |= dict.fromkeys(better.tolist(), node)

    def sample(self, rng: np.random.Generator, count: int) -> Iterator[_Node]:
        """Sample rare cells. A byte with many values is likely a counter, so each of them has less weight."""
        visits = self._visits.reshape(128, 256)
        frequency = visits * (visits > 0).sum(axis=1, keepdims=True)
        weights = np.where(visits > 0, np.maximum(frequency, 1) ** -2, 0).ravel()
        for cell in rng.choice(len(weights), count, p=weights / weights.sum()).tolist():
            self._visits[cell] += 1
            yield self._nodes[cell]


def find_games(env_id: str, budget: int, rng: np.random.Generator) -> Iterator[ExpertGame | None]:
    return roll_out_plan(env_id, *simplify_plan(env_id, explore(env_id, budget, rng)), rng.spawn(1)[0])


def roll_out_plan(
    env_id: str, plan: Plan, plan_score: int, rng: np.random.Generator
) -> Iterator[ExpertGame | None]:
    """Yield, for each attempt, a game up to its highest score, or None below a third of `plan_score`."""
    planned, emulator = np.repeat(*np.transpose(plan)), Emulator(env_id)
    while True:
        emulator.start(seed := int(rng.integers(2**31)))
        is_random = rng.random(len(planned)) < _EPSILON
        actions = np.where(is_random, rng.integers(18, size=len(planned)), planned).tolist()
        scores = np.cumsum([emulator.step(action) for action in actions])
        game = ExpertGame(seed, bytes(actions[: scores.argmax() + 1]), int(scores.max()))
        yield game if 3 * game.score >= plan_score else None


def explore(env_id: str, budget: int, rng: np.random.Generator) -> Plan:
    """Return the best-scoring plan found in `budget` steps, without sticky actions and on one life."""
    emulator = Emulator(env_id, sticky_probability=0)
    emulator.start(0)
    best, lives = _Node(emulator.ale.cloneState()), emulator.ale.lives()
    archives = {0: _Archive()}  # One for each doubling of the gain, since visited cells may give new rewards.
    archives[0].add(best, emulator.ale.getRAM())
    while budget > 0:
        stages = sorted(archives)
        for node in archives[stages[-1] if rng.random() < 0.6 else int(rng.choice(stages))].sample(rng, 4):
            emulator.ale.restoreState(node.snapshot)
            for _ in range(4):
                action, repeats = int(rng.integers(18)), int(rng.choice(_REPEAT_COUNTS))
                rewards = [emulator.step(action) for _ in range(repeats)]
                budget -= repeats
                if (
                    emulator.ale.game_over()
                    or emulator.ale.lives() < lives
                    or node.steps + repeats > MAX_EPISODE_STEPS
                ):
                    break
                node = _Node(
                    emulator.ale.cloneState(),
                    (*node.plan, (action, repeats)),
                    node.steps + repeats,
                    node.score + sum(rewards),
                    node.gain + sum(reward for reward in rewards if reward > 0),
                )
                if (stage := node.gain.bit_length()) not in archives:
                    archives[stage] = _Archive()
                archives[stage].add(node, emulator.ale.getRAM())
                best = node if node.score > best.score else best
    if not best.plan:
        raise RunError(f"The search found no reward in {env_id}. Give it more steps to explore.")
    return best.plan


def simplify_plan(env_id: str, plan: Plan, passes: int = 2) -> tuple[Plan, int]:
    """Drop, merge or halve each segment if the score is kept. The result is more robust to sticky actions."""
    emulator = Emulator(env_id, sticky_probability=0)
    emulator.start(0)
    start = emulator.ale.cloneState()

    def compute_score(snapshot: Any, segment: Plan) -> int:
        emulator.ale.restoreState(snapshot)
        return sum(emulator.step(action) for action, repeats in segment for _ in range(repeats))

    best = compute_score(start, plan)
    for _ in range(passes):
        simplified: Plan = ()
        snapshot, score = start, 0
        for index, (action, repeats) in enumerate(plan, 1):
            edits: list[Plan] = [()]
            edits += [((simplified[-1][0], repeats),)] if simplified and simplified[-1][0] != action else []
            edits += [((action, repeats // 2),)] if repeats > 8 else []
            for edit in edits:
                if (total := score + compute_score(snapshot, edit + plan[index:])) >= (1 - _TOLERANCE) * best:
                    best = max(best, total)
                    break
            else:
                edit = ((action, repeats),)
            simplified, score = simplified + edit, score + compute_score(snapshot, edit)
            snapshot = emulator.ale.cloneState()
        plan = simplified
    return plan, compute_score(start, plan)
