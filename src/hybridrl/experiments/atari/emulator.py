"""Direct access to the emulator's RAM and snapshots, for searches. A learner never gets either."""

from typing import Any

import numpy as np

from hybridrl.envs.atari import Protocol, get_rom_name

PROTOCOL = Protocol()
MAX_EPISODE_STEPS = PROTOCOL.max_num_frames_per_episode // PROTOCOL.frameskip


class Emulator:
    """After `start(seed)`, it follows the same trajectory as the environment after `reset(seed=seed)`."""

    def __init__(self, env_id: str, sticky_probability: float = PROTOCOL.repeat_action_probability):
        name = get_rom_name(env_id)
        import ale_py

        ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
        self._rom: Any = ale_py.roms.get_rom_path(name)
        self.ale = ale_py.ALEInterface()
        self.ale.setFloat("repeat_action_probability", sticky_probability)

    def start(self, seed: int) -> None:
        self.ale.setInt("random_seed", seed)
        self.ale.loadROM(self._rom)
        self.ale.reset_game()

    def step(self, action: int) -> int:
        return sum(self.ale.act(action) for _ in range(PROTOCOL.frameskip))

    def get_ram(self) -> bytes:
        return self.ale.getRAM().tobytes()


class LookaheadEmulator(Emulator):
    """Simulates actions from snapshots. It samples sticky actions independently of the real episode."""

    def __init__(self, env_id: str, rng: np.random.Generator):
        super().__init__(env_id, sticky_probability=0)
        self.start(0)
        self._rng, self._current_action = rng, 0

    def restore(self, snapshot: Any, last_action: int) -> None:
        self.ale.restoreState(snapshot)
        self._current_action = last_action

    def step(self, action: int) -> int:
        reward = 0
        for _ in range(PROTOCOL.frameskip):
            if self._current_action != action and self._rng.random() >= PROTOCOL.repeat_action_probability:
                self._current_action = action
            reward += self.ale.act(self._current_action)
        return reward
