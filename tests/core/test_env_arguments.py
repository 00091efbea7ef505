"""Environment arguments are restored with their types, or requested by name."""

import collections
import enum
import json
from pathlib import Path

import numpy as np
import pytest

from hybridrl import InputError
from hybridrl.core.env_arguments import decode_arguments, encode_arguments, resolve_arguments


def store_and_load(arguments):
    return json.loads(json.dumps(encode_arguments(arguments), allow_nan=False))


@pytest.mark.parametrize(
    "value",
    [
        *((1, 2), [(1, [2, (3,)])], (), {1, 2}, frozenset({(1, 2)}), range(1, 9, 2), b"\x00\xff", 1 + 2j),
        *({1: "a", (2, 3): {"b": (4,)}, None: 0}, float("nan"), -float("inf"), Path("maps/a.txt")),
        *(np.float32(0.1), np.float64(2), np.int64(3), np.bool_(True), np.str_("a"), np.uint64(2**64 - 1)),
        *(np.array([[1, np.inf], [np.nan, 0.1]], np.float32), np.zeros((0, 3), np.int8), np.array(1.5)),
        np.array([["S", "F"], ["H", "G"]]),
        np.asarray(["SF", "HG"], dtype="c"),
    ],
    ids=repr,
)
def test_a_value_is_restored_with_its_type(value):
    stored = store_and_load({"option": value})
    restored = resolve_arguments(stored)["option"]
    assert (type(restored), repr(restored)) == (type(value), repr(value))
    assert encode_arguments(stored) == stored


def test_plain_json_stays_plain_and_is_not_copied():
    arguments = {"size": 4, "scale": 0.5, "maps": [["a"], {"b": None}], "is_slippery": False}
    assert store_and_load(arguments) == arguments
    assert resolve_arguments(arguments)["maps"] is arguments["maps"]


@pytest.mark.parametrize(
    "value",
    [
        len,
        [object()],
        enum.IntEnum("Level", "EASY").EASY,
        collections.namedtuple("Point", "x")(1),
        np.array([None]),
        {"token": "FAKE-KEY-12345"},
        np.array(["Bearer FAKE-KEY-12345"]),
    ],
)
def test_an_unstorable_value_is_requested_by_name(value):
    stored = store_and_load({"size": 4, "option": value})
    assert "FAKE" not in json.dumps(stored)
    with pytest.raises(InputError, match=r"needs option again.*--env-arg option=\.\.\."):
        resolve_arguments(stored)
    assert resolve_arguments(stored | {"option": 1}) == {"size": 4, "option": 1}


@pytest.mark.parametrize(
    ("tag", "payload"), [("os.system", "ls"), ("tuple", 3), ("ndarray", ["object", [1], [1]]), ("set", [[]])]
)
def test_a_damaged_argument_is_named(tag, payload):
    with pytest.raises(InputError, match="argument 'option' is damaged"):
        decode_arguments({"option": {"__hybridrl_type__": tag, "value": payload}})
