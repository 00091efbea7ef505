"""Follow the scripted route in Montezuma's Revenge, and simulate each risky move from a snapshot first.

The real episode is never restored to a snapshot, so no score depends on selected random outcomes.
"""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from hybridrl.experiments.atari.emulator import MAX_EPISODE_STEPS, Emulator, LookaheadEmulator
from hybridrl.experiments.atari.games import ExpertGame
from hybridrl.experiments.atari.route import NOOP, GameState, select_move

ENV_ID = "ALE/MontezumaRevenge-v5"
_LOOKAHEAD_SAMPLES = 6  # Samples of the sticky actions. A move must survive all of them.
_EPSILONS = (0.005, 0.02, 0.05)  # Each game has one rate of random actions, so the dataset has recoveries.
_UNCHECKED_FRACTION = 0.15  # Of random actions, taken without lookahead, so the dataset has lost lives.
_RECOVERY_STEPS = 26  # A death within this many steps of a random action is attributed to it.
_REWARD_TIMEOUT_STEPS = 900  # Steps without a reward, after which an attempt fails.


def find_games(rng: np.random.Generator) -> Iterator[ExpertGame | None]:
    """Yield, for each attempt, a game up to the start of the second level, or None if it failed."""
    emulator, lookahead = Emulator(ENV_ID), LookaheadEmulator(ENV_ID, rng)
    while True:
        yield _roll_out_route(emulator, lookahead, rng)


def _roll_out_route(
    emulator: Emulator, lookahead: LookaheadEmulator, rng: np.random.Generator
) -> ExpertGame | None:
    seed, epsilon = int(rng.integers(2**31)), rng.choice(_EPSILONS)
    emulator.start(seed)
    actions: list[int] = []
    state, score, last_reward_step = GameState(emulator.get_ram()), 0, 0

    def survives(prefix: Sequence[int], steps: int) -> bool:
        lookahead.restore(emulator.ale.cloneState(), actions[-1] if actions else NOOP)
        predicted_state = state
        for action in itertools.chain(prefix, [None] * steps):
            lookahead.step(select_move(predicted_state).action if action is None else action)
            if (predicted_state := GameState(lookahead.get_ram(), predicted_state)).is_dying:
                return False
        return lookahead.ale.lives() >= emulator.ale.lives()

    def select_actions() -> list[int]:
        if rng.random() < epsilon:
            random_actions = [int(rng.integers(18))] * (1 + (rng.random() < 0.3))
            if rng.random() < _UNCHECKED_FRACTION or survives(random_actions, _RECOVERY_STEPS):
                return random_actions
        move = select_move(state)
        is_safe = not move.lookahead_steps or all(
            survives([], move.lookahead_steps) for _ in range(_LOOKAHEAD_SAMPLES)
        )
        return [move.action if is_safe else NOOP]

    while True:
        for action in select_actions():
            actions.append(action)
            if reward := emulator.step(action):
                score, last_reward_step = score + reward, len(actions)
            state = GameState(emulator.get_ram(), state)
            if emulator.ale.game_over() or len(actions) >= min(
                last_reward_step + _REWARD_TIMEOUT_STEPS, MAX_EPISODE_STEPS
            ):
                return None
            if state.level:
                return ExpertGame(seed, bytes(actions), score)
