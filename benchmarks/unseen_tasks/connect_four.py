"""Connect Four, moving first, against an opponent who wins or blocks when one move does it, else at random.

A win gives reward 1 and a loss -1. Full columns are masked.
"""

import gymnasium
import numpy as np

KIND = "masks, stochastic"
ROWS, COLUMNS = 6, 7
EPSILON = 0.1

# A side's discs are the bits of an integer, with a spare bit atop each column so that no line wraps round.
_STRIDE = ROWS + 1
_BITS = 1 << (np.arange(ROWS, dtype=np.int64)[:, None] + _STRIDE * np.arange(COLUMNS))
_COLUMN = (1 << ROWS) - 1


class ConnectFour(gymnasium.Env):
    def __init__(self):
        self.observation_space = gymnasium.spaces.MultiBinary((2, ROWS, COLUMNS))
        self.action_space = gymnasium.spaces.Discrete(COLUMNS)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._agent_discs = self._opponent_discs = 0
        return self._get_observation()

    def step(self, action):
        self._agent_discs |= _get_legal_moves(self._agent_discs | self._opponent_discs)[int(action)]
        reward = float(_has_four(self._agent_discs))
        if not reward:
            moves = _get_legal_moves(self._agent_discs | self._opponent_discs)
            candidates = _find_forced_moves(moves, self._opponent_discs, self._agent_discs) or list(moves)
            self._opponent_discs |= moves[candidates[self.np_random.integers(len(candidates))]]
            reward = -1.0 if _has_four(self._opponent_discs) else 0.0
        observation, info = self._get_observation()
        return observation, reward, bool(reward) or not info["action_mask"].any(), False, info

    def _get_observation(self):
        board = np.array([self._agent_discs & _BITS, self._opponent_discs & _BITS], bool)
        return board.astype(np.int8), {"action_mask": ~board[:, -1].any(0)}


def make_env() -> gymnasium.Env:
    return gymnasium.wrappers.TimeLimit(ConnectFour(), ROWS * COLUMNS // 2)


def select_action(observation: np.ndarray, rng: np.random.Generator) -> int:
    """Win, else block, else play near the centre."""
    agent_discs, opponent_discs = (int((side * _BITS).sum()) for side in observation)
    moves = _get_legal_moves(agent_discs | opponent_discs)
    if rng.random() < EPSILON:
        return rng.choice(list(moves))
    candidates = _find_forced_moves(moves, agent_discs, opponent_discs) or moves
    return min(candidates, key=lambda column: abs(column - COLUMNS // 2) + 2 * rng.random())


def _get_legal_moves(discs: int) -> dict[int, int]:
    """For each open column, the bit where a disc would land."""
    stacks = [discs >> (_STRIDE * column) & _COLUMN for column in range(COLUMNS)]
    return {
        column: (stack + 1) << (_STRIDE * column) for column, stack in enumerate(stacks) if stack != _COLUMN
    }


def _find_forced_moves(moves: dict[int, int], mover: int, other: int) -> list[int]:
    """The columns that win at once, or else those that block a win."""
    for side in (mover, other):
        if columns := [column for column, disc in moves.items() if _has_four(side | disc)]:
            return columns
    return []


def _has_four(discs: int) -> bool:
    for shift in (1, _STRIDE - 1, _STRIDE, _STRIDE + 1):
        pairs = discs & (discs >> shift)
        if pairs & (pairs >> 2 * shift):
            return True
    return False
