"""What a worker returns to its parent."""

import threading

import numpy as np

from hybridrl.core.pickling import pickle_with_closures
from hybridrl.envs.workers.server import EnvServer, Request


def test_info_keeps_only_scalars_and_the_action_mask():
    class VerboseEnv:
        def step(self, action):
            info = {
                "action_mask": [1, 0],
                "is_success": np.bool_(True),
                "cost": np.float32([0.5]),
                "lives": 3,
            }
            info |= {"frame": np.zeros((4, 4)), "lock": threading.Lock(), "name": np.str_("a")}
            return 0, 0.0, False, False, info

    reply = EnvServer(pickle_with_closures(VerboseEnv)).handle_request(Request(0, "step", 1))
    assert reply.value[-1] == {"action_mask": [1, 0], "is_success": True, "cost": 0.5, "lives": 3}
    assert reply.value[-1]["is_success"] is True
