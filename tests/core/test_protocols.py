from types import SimpleNamespace

import numpy as np
import pytest

from hybridrl import InputError
from hybridrl.core.protocols import create_policy_state, select_actions


@pytest.mark.parametrize("state", [np.zeros(3), {"count": np.zeros(2)}, {"count": 0}])
def test_an_initial_state_needs_one_row_for_each_episode(state):
    with pytest.raises(InputError, match=r"create_state\(3\) must return a dict of arrays with 3 rows"):
        create_policy_state(SimpleNamespace(create_state=lambda _: state), 3)


def test_a_stateful_policy_must_return_its_next_state():
    policy = SimpleNamespace(create_state=dict, choose_with_state=lambda *_: np.zeros(2))
    with pytest.raises(InputError, match=r"must return \(actions, next_state\)"):
        select_actions(policy, None, {}, None)
