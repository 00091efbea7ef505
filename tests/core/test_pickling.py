import dataclasses
import pickle
from typing import TYPE_CHECKING

import pytest

from hybridrl.core.pickling import pickle_with_closures

if TYPE_CHECKING:
    from numpy.typing import NDArray


def test_annotations_may_name_what_only_a_type_checker_imports():
    def double(values: NDArray) -> NDArray:
        return 2 * values

    @dataclasses.dataclass
    class Shift:
        offset: NDArray

        def apply(self, values: NDArray) -> NDArray:
            return double(values) + self.offset

    assert pickle.loads(pickle_with_closures(Shift(1))).apply(3) == 7
    with pytest.raises(NameError):  # The user's function is unchanged.
        _ = double.__annotations__
