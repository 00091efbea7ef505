"""Montezuma's Revenge in miniature: fetch a key, carry it back to a door, and reach the treasure beyond.

An observation shows only the player's room, and determines the state. Lava and skulls terminate the episode.
With probability 0.1, the action is replaced by a random direction.
"""

import functools
from typing import Any, NamedTuple

import gymnasium
import numpy as np

from hybridrl.core.errors import InputError

# Three rooms side by side. An episode starts on any S, ~ is lava, and a skull circles each pillar O.
MAP = (
    "###########################",
    "#K..#...##.SSSSS.##.....#T#",
    "#...#...##.......D......#.#",
    "#~..#...##~~..#####~~~..#.#",
    "#.....~.##.......##.....#.#",
    "#..O..~.##...O...##...O.#.#",
    "#.....~..........##.......#",
    "#~~~~~~~##~~~~~~~##~~~~~~~#",
    "###########################",
)
ROOM_SIZE = len(MAP)  # The side of a room, in tiles.
MOVES = ((0, 0), (-1, 0), (0, 1), (1, 0), (0, -1))  # Wait, up, right, down, left.
ORBIT = ((-1, -1), (-1, 0), (-1, 1), (0, 1), (1, 1), (1, 0), (1, -1), (0, -1))
SLIP_PROBABILITY = 0.1
PRIZES, REWARDS = "KDT", (1.0, 3.0, 6.0)  # In the order in which they are collected.

_COLOURS = {
    ".": (0, 0, 0),
    "#": (90, 90, 90),
    "~": (220, 40, 0),
    "K": (255, 220, 0),
    "D": (150, 90, 30),
    "T": (0, 220, 90),
    "skull": (255, 0, 255),
    "player": (80, 200, 255),
}
_TILE_PIXELS, _RENDERED_TILE_PIXELS = 2, 32
_EXPERT_DISCOUNT, _EXPERT_SWEEPS = 0.99, 500


class VaultState(NamedTuple):
    row: int
    column: int
    phase: int = 0  # The skulls' index in `ORBIT`.
    prizes: int = 0  # The number collected.


def _find_positions(tile: str) -> list[tuple[int, int]]:
    return [
        (row, column) for row, line in enumerate(MAP) for column, symbol in enumerate(line) if symbol == tile
    ]


STARTS = [VaultState(*position, phase) for position in _find_positions("S") for phase in range(len(ORBIT))]
_SKULLS = [[(row + down, column + right) for row, column in _find_positions("O")] for down, right in ORBIT]


def _get_tile(row: int, column: int, prizes: int) -> str:
    tile = MAP[row][column]
    return "#" if tile == "O" else "." if tile in "S" + PRIZES[:prizes] else tile


def compute_transition(state: VaultState, move: int) -> tuple[VaultState, float, bool]:
    """Return the next state, the reward and the termination flag. `move` is the action after any slip."""
    source, phase = (state.row, state.column), (state.phase + 1) % len(ORBIT)
    target = source[0] + MOVES[move][0], source[1] + MOVES[move][1]
    tile = _get_tile(*target, state.prizes)
    if tile == "#" or (tile == "D" and not state.prizes):
        target = source
    has_swapped = target in _SKULLS[state.phase] and source in _SKULLS[phase]
    is_dead = tile == "~" or target in _SKULLS[phase] or has_swapped
    if tile == PRIZES[state.prizes]:
        return VaultState(*target, phase, state.prizes + 1), REWARDS[state.prizes], tile == "T"
    return VaultState(*target, phase, state.prizes), 0.0, is_dead


@functools.cache
def _render_tiles(state: VaultState) -> np.ndarray:
    """Render one pixel per tile of the player's room. A collected key appears in the top left corner."""
    left = state.column // ROOM_SIZE * ROOM_SIZE
    room = [(row, left + column) for row in range(ROOM_SIZE) for column in range(ROOM_SIZE)]
    tiles = {position: _get_tile(*position, state.prizes) for position in room}
    tiles |= {(0, left): "K"} if state.prizes == 1 else {}
    tiles |= {(state.row, state.column): "player"} | dict.fromkeys(_SKULLS[state.phase], "skull")
    return np.array([_COLOURS[tiles[position]] for position in room], np.uint8).reshape(
        ROOM_SIZE, ROOM_SIZE, 3
    )


def render_state(state: VaultState, tile_pixels: int = _TILE_PIXELS) -> np.ndarray:
    return _render_tiles(state).repeat(tile_pixels, 0).repeat(tile_pixels, 1)


class Vault(gymnasium.Env):
    metadata = {"render_modes": ["rgb_array"], "render_fps": 8}  # noqa: RUF012

    def __init__(self, render_mode: str | None = None):
        if render_mode not in (None, "rgb_array"):
            raise InputError(f"The vault's only render_mode is 'rgb_array', not {render_mode!r}.")
        self.render_mode = render_mode
        self.state, self._is_terminated = STARTS[0], True
        self.observation_space = gymnasium.spaces.Box(0, 255, render_state(self.state).shape, np.uint8)
        self.action_space = gymnasium.spaces.Discrete(len(MOVES))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self.state, self._is_terminated = STARTS[self.np_random.integers(len(STARTS))], False
        return render_state(self.state), {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        if self._is_terminated:
            raise gymnasium.error.ResetNeeded("No episode is in progress: call reset().")
        if not 0 <= action < len(MOVES):
            raise InputError(f"The vault's actions are 0 to {len(MOVES) - 1}, not {action}.")
        move = (
            self.np_random.integers(1, len(MOVES)) if self.np_random.random() < SLIP_PROBABILITY else action
        )
        self.state, reward, self._is_terminated = compute_transition(self.state, int(move))
        return render_state(self.state), reward, self._is_terminated, False, {}

    def render(self) -> Any:
        return render_state(self.state, _RENDERED_TILE_PIXELS) if self.render_mode else None


def expert(observation: np.ndarray) -> int:
    """Return the action with the highest discounted value."""
    return _compute_optimal_actions()[observation.tobytes()]


def find_nonterminal_states() -> list[VaultState]:
    states, seen = list(STARTS), set(STARTS)
    for state in states:  # Breadth-first search: the loop appends to the list.
        for next_state, _, is_terminated in (compute_transition(state, move) for move in range(len(MOVES))):
            if not is_terminated and next_state not in seen:
                seen.add(next_state)
                states.append(next_state)
    return states


@functools.cache
def _compute_optimal_actions() -> dict[bytes, int]:
    """Run value iteration. A slip is independent of the action, so it adds equally to every action value."""
    states = find_nonterminal_states()
    state_indices = {state: index for index, state in enumerate(states)}
    outcomes = [[compute_transition(state, move) for move in range(len(MOVES))] for state in states]
    next_state_indices = np.array(
        [
            [-1 if is_terminated else state_indices[state] for state, _, is_terminated in row]
            for row in outcomes
        ]
    )
    rewards = np.array([[reward for _, reward, _ in row] for row in outcomes])
    values = np.zeros(len(states) + 1)  # The last entry is the terminal state's.
    for _ in range(_EXPERT_SWEEPS):
        action_values = rewards + _EXPERT_DISCOUNT * values[next_state_indices]
        values[:-1] = (1 - SLIP_PROBABILITY) * action_values.max(1) + SLIP_PROBABILITY * action_values[
            :, 1:
        ].mean(1)
    return {
        render_state(state).tobytes(): int(action)
        for state, action in zip(states, action_values.argmax(1), strict=True)
    }
