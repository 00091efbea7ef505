"""A scripted policy for the first level of Montezuma's Revenge, as a function of the RAM.

It depends only on the game state, so it recovers after a random action or a lost life. It selects the
direction, and the search decides when to pass a moving enemy.

The jump positions were read from the human game of openai/atari-demo (MIT), which takes another route.
"""

from collections.abc import Callable
from typing import NamedTuple

NOOP, JUMP, UP, RIGHT, LEFT, DOWN, JUMP_RIGHT, JUMP_LEFT = 0, 1, 2, 3, 4, 5, 11, 12
_FLOOR, _LADDER = 235, 77  # The y of most rooms' floor, and the x of their ladder.
_OFF_FRAMES = 36  # Of every 128 frames, lasers and bridges are off for the first 36.
_LASERS = {7: [(11, 18), (31, 46), (107, 122)], 12: [(31, 46), (55, 70), (83, 98), (107, 122)]}


class Move(NamedTuple):
    action: int
    lookahead_steps: int = 0  # If positive, wait unless this many simulated steps of the route are safe.


class GameState:
    def __init__(self, ram: bytes, previous: GameState | None = None):
        self.room, self.level, self.x, self.y = ram[3], ram[57], ram[42], ram[43]
        if previous and abs(self.x - previous.x) + abs(self.y - previous.y) < 40:
            self.room = previous.room  # At an exit, the room index changes a few frames before x and y.
        self.steps_in_room: int = previous.steps_in_room + 1 if previous and previous.room == self.room else 0
        self.score = int(ram[19:22].hex())
        self.clock = ram[0] % 128
        self.object_x, self.has_object = ram[44], ram[49] != 0  # The room's item or spider.
        self.skull_x = ram[47]
        self.keys, self.has_sword = (ram[65] & 0b11110).bit_count(), bool(ram[65] & 32)
        self.is_airborne = ram[86] != 255 or ram[88] != 0
        # A press counts only after the button was seen up on firm ground, so a landing needs a pause.
        self.can_jump = not (self.is_airborne or ram[56] or (previous and previous.is_airborne))
        self.is_dying = ram[55] != 0
        self.facing = LEFT if ram[52] & 8 else RIGHT


def select_move(state: GameState) -> Move:
    move = _ROOM_POLICIES[state.room](state) if state.room in _ROOM_POLICIES and not state.is_dying else NOOP
    return move if isinstance(move, Move) else Move(move)


def _move_toward(state: GameState, x: int) -> int:
    return RIGHT if state.x < x else LEFT


def _climb(state: GameState, direction: int, ladder: int = _LADDER) -> int:
    return direction if abs(state.x - ladder) <= 3 else _move_toward(state, ladder)


def _run(state: GameState, direction: int, jumps: bool) -> int:
    return {RIGHT: JUMP_RIGHT, LEFT: JUMP_LEFT}[direction] if jumps and state.can_jump else direction


def _grab(state: GameState, reach: int = 14) -> int:
    """Jump for the item that hangs in the room."""
    if abs(state.x - state.object_x) <= 3 and (state.can_jump or not reach):
        return JUMP if state.can_jump else NOOP
    return _run(state, _move_toward(state, state.object_x), abs(state.x - state.object_x) <= reach)


def _cross_lasers(state: GameState, direction: int) -> int:
    """Start crossing only just after the lasers turn off, which a frame stack shows."""
    # The timed obstacles are active when a room is entered, whatever the frame counter.
    just_turned_off = 2 <= state.clock < 4 * state.steps_in_room
    for low, high in _LASERS[state.room]:
        gap = low - state.x if direction == RIGHT else state.x - high
        if 0 < gap <= 8 and not (just_turned_off and state.clock + gap + 16 <= _OFF_FRAMES - 3):
            return NOOP
    return direction


def _is_bridge_new(state: GameState, frames: int) -> bool:
    return 2 <= state.clock - _OFF_FRAMES < 2 + frames


def _act_in_first_room(state: GameState) -> int | Move:
    skull_x = state.skull_x + 33
    if state.score == 0:
        if (state.y > 192 and abs(state.x - _LADDER) <= 12 and not state.is_airborne) or state.y == _FLOOR:
            return _climb(state, DOWN)
        if state.x > 118 and state.y > 148:
            return RIGHT if state.is_airborne else _climb(state, DOWN, 133)
        if state.x > 50 and state.y > 170:
            return _run(state, RIGHT, state.x >= 91)
        if state.y >= 192:
            return _grab(state, 6)
        if state.x > 120:
            return Move(LEFT, 30)
        return (
            UP
            if abs(state.x - 21) <= 3
            else _run(state, _move_toward(state, 21), 0 < state.x - skull_x <= 21)
        )
    if state.y >= _FLOOR:
        return _run(state, RIGHT, 84 <= state.x <= 95)
    if state.x < 50 and state.y > 148 and not (state.is_airborne and state.y < 170):
        return _climb(state, DOWN, 21)
    if state.x <= 33:
        return Move(RIGHT, 30)
    if state.y <= 170 or (state.x >= 130 and state.y < 192):
        return (
            UP
            if abs(state.x - 133) <= 3
            else _run(state, _move_toward(state, 133), 0 < skull_x - state.x <= 21)
        )
    if state.x > 95:
        return _run(state, LEFT, state.x <= 127)
    return LEFT if state.is_airborne else _climb(state, UP)


def _act_in_sword_room(state: GameState) -> int:
    if state.y > _FLOOR and abs(state.x - _LADDER) <= 3:
        return DOWN
    return _grab(state) if state.has_object else RIGHT


def _act_in_laser_key_room(state: GameState) -> int:
    if not state.has_object:
        return DOWN if abs(state.x - _LADDER) <= 3 else _cross_lasers(state, _move_toward(state, _LADDER))
    if state.y < _FLOOR:
        return UP
    return _grab(state, 0) if state.x >= 126 else _cross_lasers(state, RIGHT)


def _act_in_crossroads(state: GameState) -> int:
    if abs(state.y - _FLOOR) > 3 and not state.is_airborne:
        return DOWN if state.y > _FLOOR else UP
    if state.has_sword:
        return _move_toward(state, state.object_x)
    return RIGHT if state.keys < 2 else LEFT


def _act_in_rope_room(state: GameState) -> int:
    if state.y <= 160:
        return _climb(state, DOWN)
    if state.x < 66:
        return _run(state, RIGHT, state.x >= 31)
    if state.x > 80:
        return DOWN if state.y > 200 and not state.is_airborne else _run(state, LEFT, True)
    if state.is_airborne:
        return state.facing
    return DOWN if state.keys == 2 else UP if state.y < 198 else _run(state, RIGHT, True)


def _act_in_snake_bridge(state: GameState) -> int:
    """The snake is invisible in the dark, but it does not move."""
    if state.y > _FLOOR and abs(state.x - _LADDER) <= 3 and not state.is_airborne:
        return DOWN if state.y > 247 or _is_bridge_new(state, 16) else NOOP
    if state.score < 6700:
        return RIGHT
    if 121 <= state.x <= 126 and not _is_bridge_new(state, 4 if state.x > 123 else 8):
        return NOOP
    return _run(state, LEFT, 37 < state.x <= 43)


def _act_in_dark_spider_room(state: GameState) -> int | Move:
    if state.x > 140:
        return Move(LEFT, 28)
    if abs(state.x - _LADDER) <= 3 and not state.is_airborne:
        return UP
    return _run(state, _move_toward(state, _LADDER), state.x > _LADDER and 0 < state.x - state.object_x <= 19)


def _act_in_snake_room(state: GameState) -> int:
    return _run(state, LEFT, 113 < state.x <= 121) if state.x > 90 else _climb(state, DOWN)


def _act_in_amulet_room(state: GameState) -> int:
    if state.y > _FLOOR and abs(state.x - _LADDER) <= 3:
        return DOWN
    return _grab(state) if state.has_object else LEFT


def _act_in_skull_bridge(state: GameState) -> int | Move:
    if 125 <= state.x <= 130:
        return Move(LEFT, 27) if _is_bridge_new(state, 4 if state.x > 127 else 8) else NOOP
    return _run(state, LEFT, 0 < state.x - state.skull_x <= 19 or 34 < state.x <= 52)


_ROOM_POLICIES: dict[int, Callable[[GameState], int | Move]] = {
    1: _act_in_first_room,
    2: lambda state: _climb(state, DOWN),
    5: lambda state: RIGHT,  # The jump for the sword can end here.
    6: _act_in_sword_room,
    7: _act_in_laser_key_room,
    13: _act_in_crossroads,
    14: _act_in_rope_room,
    22: _act_in_snake_bridge,
    23: lambda state: _grab(state) if state.has_object else LEFT,
    21: _act_in_dark_spider_room,
    12: lambda state: _cross_lasers(state, LEFT),
    11: _act_in_snake_room,
    19: _act_in_amulet_room,
    18: _act_in_skull_bridge,
    17: lambda state: LEFT,
    16: lambda state: LEFT,
    15: _grab,
}
