"""The environment factories of the hard suite. Each imports its simulator when it is called."""

import gymnasium as gym
import numpy as np

METAWORLD_TIME_LIMIT = 200
PUSHT_IMAGE_SHAPE = (64, 64, 3)
PUSHT_TABLE_SIZE = 512


class SparseMetaWorldEnv(gym.Env):
    """A Meta-World task with a reward of 1 and termination at the first success.

    Every reset draws new object and goal positions, and the observation includes the goal.
    """

    def __init__(self, task_name):
        from metaworld.env_dict import ALL_V3_ENVIRONMENTS

        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (39,), np.float32)
        self.action_space = gym.spaces.Box(-1, 1, (4,), np.float32)
        self._simulator = simulator = ALL_V3_ENVIRONMENTS[task_name]()
        # The package's `set_task` would fix the positions, so its flags are set directly.
        simulator._set_task_called = True
        simulator._freeze_rand_vec = False
        simulator.seeded_rand_vec = True
        simulator._partially_observable = False
        vars(simulator).pop("sawyer_observation_space", None)  # The cached bounds clip the goal to 0.

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._simulator.np_random = self.np_random  # Its own `reset` ignores `seed`.
        observation, _ = self._simulator.reset()
        return observation.astype(np.float32), {}

    def step(self, action):
        observation, *_, info = self._simulator.step(action)
        is_success = bool(info["success"])
        return (
            observation.astype(np.float32),
            float(is_success),
            is_success,
            False,
            {"is_success": is_success},
        )

    def close(self):
        self._simulator.close()


class PushTImageObservation(gym.ObservationWrapper):
    """Replace PushT's state with an image of the table and the pusher's own position.

    The image is downsampled by area averaging. The package's interpolation skips most source pixels.
    """

    def __init__(self, env):
        super().__init__(env)
        # An instance that never steps draws no contact points, which logged states could not reproduce.
        self._renderer = make_pusht_env().unwrapped
        self._renderer._setup()
        self.observation_space = gym.spaces.Dict(
            pixels=gym.spaces.Box(0, 255, PUSHT_IMAGE_SHAPE, np.uint8),
            agent_pos=gym.spaces.Box(0, PUSHT_TABLE_SIZE, (2,), np.float32),
        )

    def observation(self, observation):
        import pygame

        set_pusht_state(self._renderer, observation)
        image = pygame.transform.smoothscale(self._renderer._draw(), PUSHT_IMAGE_SHAPE[:2])
        pixels = np.ascontiguousarray(pygame.surfarray.array3d(image).swapaxes(0, 1))
        return {"pixels": pixels, "agent_pos": observation[:2].astype(np.float32)}


def set_pusht_state(simulator, state):
    """Set the pose that `get_obs` reports as `state`, without a physics step."""
    agent_x, agent_y, block_x, block_y, block_angle = state.tolist()
    simulator.block.angle = block_angle  # Before the position, which a rotation about the centroid changes.
    simulator.agent.position, simulator.block.position = (agent_x, agent_y), (block_x, block_y)
    for body in (simulator.agent, simulator.block):
        simulator.space.reindex_shapes_for_body(body)


def make_metaworld_env(task_name):
    return gym.wrappers.TimeLimit(SparseMetaWorldEnv(task_name), METAWORLD_TIME_LIMIT)


def make_pusht_env():
    """The reward is shifted by -1. With the positive original, stopping just short of success is optimal."""
    env = gym.make("gym_pusht:gym_pusht/PushT-v0", obs_type="state", disable_env_checker=True)
    return gym.wrappers.TransformReward(env, lambda reward: reward - 1)


def make_pusht_pixels_env():
    return PushTImageObservation(make_pusht_env())


def make_fetch_env():
    from gymnasium_robotics.utils import mujoco_utils

    # The joint accessors of gymnasium-robotics 1.4.2 fail an assertion on the enums of MuJoCo 4.
    mujoco_utils.get_joint_qpos = lambda _, data, name: np.array(data.joint(name).qpos)
    mujoco_utils.get_joint_qvel = lambda _, data, name: np.array(data.joint(name).qvel)
    mujoco_utils.set_joint_qpos = lambda _, data, name, value: np.copyto(data.joint(name).qpos, value)
    return gym.make("FetchPickAndPlace-v4", disable_env_checker=True)
