import threading

import faults
import gymnasium as gym
import numpy as np
import pytest

from hybridrl.acting.collectors import generate_transitions
from hybridrl.acting.policies import UniformPolicy
from hybridrl.core.transitions import Transitions
from hybridrl.data.buffers.observation_ring import compute_slot_bytes, find_stack_axes
from hybridrl.data.buffers.transition_buffers import ReplayBuffer
from hybridrl.envs.factory import open_env_factory
from hybridrl.runs.storage import checkpoints
from hybridrl.runs.storage.checkpoints import Checkpoints


def make_channels_last_env():
    space = gym.spaces.Box(0, 255, (8, 8, 3), np.uint8)
    return gym.wrappers.TransformObservation(
        faults.make_stacked_dot_env(), lambda stack: np.moveaxis(stack, 0, -1), space
    )


def make_irregular_stack_env():
    """A frame stack that is sometimes not a shift of the previous one."""
    env = faults.make_stacked_dot_env()
    return gym.wrappers.TransformObservation(
        env, lambda stack: stack + (stack[-1, 0, 0] == 0), env.observation_space
    )


def roll_out(env, steps, seed=0):
    env_factory, rng = open_env_factory(env), np.random.default_rng(seed)
    runner = env_factory.create_runner(3, rng)
    runner.start()
    return env_factory.spaces, list(
        generate_transitions(runner, UniformPolicy(env_factory.spaces.action), rng, steps)
    )


def get_stored_rows(replay):
    """Return each stored row, by its episode and step."""
    rows = replay.table.take(replay.rows())
    return index_by_step(rows)


def index_by_step(rows):
    pairs = zip(rows.observations[""], rows.next_observations[""], rows.actions, strict=True)
    indices = zip(rows.episode_ids.tolist(), rows.steps.tolist(), strict=True)
    return {
        index: b"".join(element.tobytes() for element in pair)
        for index, pair in zip(indices, pairs, strict=True)
    }


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env", "axis"),
    [(faults.make_stacked_dot_env, 1), (make_channels_last_env, -1), (make_irregular_stack_env, 1)],
)
def test_stacks_are_restored_after_the_ring_wraps(env, axis):
    spaces, steps = roll_out(env, 900)
    assert find_stack_axes(spaces.observation, steps[0]) == {"": axis}
    assert compute_slot_bytes(spaces.observation, {"": axis}) == 64
    replay, expected = (
        ReplayBuffer(spaces, 200, stack_axes={"": axis}),
        index_by_step(Transitions.concatenate(steps)),
    )
    for step in steps:
        replay.add(step)
        assert get_stored_rows(replay).items() <= expected.items()
        assert len(replay) == len(replay.rows())
    assert len(replay) > 100  # Whole stacks would leave room for 66.


def test_a_color_image_is_not_taken_for_a_stack():
    def make_color_env():
        space = gym.spaces.Box(0, 255, (3, 8, 8), np.uint8)
        return gym.wrappers.TransformObservation(
            faults.MovingDotEnv(), lambda grey: np.stack([grey, grey // 2, grey // 3]), space
        )

    spaces, steps = roll_out(make_color_env, 3)
    assert find_stack_axes(spaces.observation, steps[0]) == {}


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(8))
def test_a_replay_buffer_saved_after_its_snapshot_is_restored_to_it(seed, tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoints, "_MAX_SEGMENT_BYTES", 9000)
    monkeypatch.setattr(checkpoints, "_MIN_SEGMENT_BYTES", 2000)
    monkeypatch.setattr(checkpoints, "flush_to_disk", lambda path: None)
    spaces, steps = roll_out(faults.make_stacked_dot_env, 1200, seed)
    rng, axes = np.random.default_rng(seed), {"": 1} if seed % 2 else {}
    reference, replay = (ReplayBuffer(spaces, 250, stack_axes=axes) for _ in "ab")
    store, done = Checkpoints(tmp_path, spaces.observation), 0
    while done < 300:
        snapshot_index, past = done + int(rng.choice([0, 1, 7, 90])), int(rng.integers(6))
        for step in steps[done:snapshot_index]:
            reference.add(step), replay.add(step)
        cursor = replay.take_snapshot()
        for step in steps[snapshot_index : snapshot_index + past]:
            replay.add(step)
        store.save({}, replay, cursor)
        store.wait()
        replay, store = ReplayBuffer(spaces, 250, stack_axes=axes), Checkpoints(tmp_path, spaces.observation)
        store.load(replay)
        assert get_stored_rows(replay).items() <= get_stored_rows(reference).items()
        for step in steps[snapshot_index : (done := snapshot_index + past)]:
            reference.add(step), replay.add(step)
        rows = reference.rows()
        assert np.array_equal(replay.rows(), rows)
        assert all(
            np.array_equal(replay.columns[name][rows], variant[rows])
            for name, variant in reference.columns.items()
        )
        assert get_stored_rows(replay) == get_stored_rows(reference)


@pytest.mark.slow
@pytest.mark.parametrize("concurrent_steps", [20, 300])
def test_steps_taken_while_a_save_is_written_cannot_corrupt_it(concurrent_steps, tmp_path, monkeypatch):
    spaces, steps = roll_out(faults.make_stacked_dot_env, 1200)
    replay, store = ReplayBuffer(spaces, 600), Checkpoints(tmp_path, spaces.observation)
    resume_event, write = threading.Event(), Checkpoints._write_segments
    monkeypatch.setattr(
        Checkpoints, "_write_segments", lambda *arguments: (resume_event.wait(), write(*arguments))
    )
    for step in steps[:30]:
        replay.add(step)
    snapshot_index = get_stored_rows(replay)
    store.save({}, replay, replay.take_snapshot())
    for step in steps[30 : 30 + concurrent_steps]:
        replay.add(step)
    resume_event.set()
    store.wait()
    again = ReplayBuffer(spaces, 600)
    Checkpoints(tmp_path, spaces.observation).load(again)
    assert get_stored_rows(again) == (
        snapshot_index if concurrent_steps == 20 else {}
    )  # If the ring wrapped, the segment is discarded.


@pytest.mark.slow
def test_a_save_writes_only_what_is_new_and_drops_what_is_overwritten(tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoints, "_MIN_SEGMENT_BYTES", 0)
    spaces, steps = roll_out(faults.make_stacked_dot_env, 3000)
    replay, store, sizes = ReplayBuffer(spaces, 1000), Checkpoints(tmp_path, spaces.observation), {}
    for number, step in enumerate(steps, 1):
        replay.add(step)
        if number % 50 == 0:
            store.save({}, replay, replay.take_snapshot())
            store.wait()
            on_disk = {file.name: file.stat().st_size for file in tmp_path.glob("checkpoint/replay-*")}
            sizes |= on_disk
    ring = sum(column.nbytes for column in replay.columns.values())
    assert sum(on_disk.values()) < 1.3 * ring
    assert sum(sizes.values()) < 1.15 * ring * replay.take_snapshot().written / 1000


@pytest.mark.parametrize("capacity", [60, 1000])
def test_the_latest_rows_are_found_without_reading_the_whole_replay(capacity):
    spaces, steps = roll_out(make_irregular_stack_env, 120)
    replay = ReplayBuffer(
        spaces, capacity, stack_axes=find_stack_axes(spaces.observation, steps[0]) or {"": 1}
    )
    added = [(replay.insert_count, replay.add(step)) for step in steps]
    newest = {row: count for count, rows in added for row in rows.tolist()}
    for since, _ in added:
        assert replay.get_rows_since(since).tolist() == [row for row in replay.rows() if newest[row] >= since]
    assert len(replay.get_rows_since(replay.insert_count)) == 0
