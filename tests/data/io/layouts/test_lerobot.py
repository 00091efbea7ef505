"""LeRobot's cameras and end flags."""

import io
import json
import shutil

import numpy as np
import pytest
from data.dataset_samples import BOX_2D, find_indices, make_arrays, make_env
from data.layout_writers import write_lerobot
from gymnasium import spaces
from PIL import Image

from hybridrl import InputError, load_dataset

ARRAYS = make_arrays(4, 5, 3, include=("episode", "step", "done"))
COLORS = np.uint8(np.column_stack([20 * np.arange(12), np.full(12, 128), 240 - 20 * np.arange(12)]))
FRAMES = np.tile(COLORS[:, None, None], (1, 32, 48, 1))


def make_image_space(*shape):
    return spaces.Box(0, 255, shape, np.uint8)


def update_info(root, **fields):
    path = root / "meta/info.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


@pytest.fixture
def root(tmp_path):
    write_lerobot(tmp_path, ARRAYS, frames=FRAMES)
    return tmp_path


@pytest.mark.parametrize("version", [2, 3])
def test_each_row_gets_its_own_frame(tmp_path, version):
    write_lerobot(tmp_path, ARRAYS, version, FRAMES)
    observations = load_dataset(tmp_path).transitions().observations
    np.testing.assert_array_equal(observations["state"], ARRAYS["obs"])
    np.testing.assert_allclose(observations["images"]["top"], FRAMES, atol=6)


def test_parts_are_matched_to_the_environment_and_resized(root):
    space = spaces.Dict(agent_pos=BOX_2D, pixels=spaces.Dict(top=make_image_space(16, 24, 3)))
    observations = load_dataset(root, make_env(space)).transitions().observations
    np.testing.assert_array_equal(observations["agent_pos"], ARRAYS["obs"])
    np.testing.assert_allclose(observations["pixels"]["top"], FRAMES[:, ::2, ::2], atol=6)
    channels_first = load_dataset(root, make_env(make_image_space(3, 32, 48))).transitions().observations
    np.testing.assert_allclose(channels_first, np.moveaxis(FRAMES, 3, 1), atol=6)
    with pytest.raises(InputError, match=r"images.top \(32, 48, 3\)"):
        load_dataset(root, make_env(make_image_space(32, 32, 3)))


def test_absent_videos_matter_only_if_the_environment_has_images(root):
    shutil.rmtree(root / "videos")
    assert load_dataset(root, make_env()).problems == []
    assert "file-000.mp4 is absent" in load_dataset(root).problems[0]
    with pytest.raises(InputError, match=r"file-000\.mp4 is absent"):
        load_dataset(root, make_env(make_image_space(32, 48, 3)))


def test_short_and_damaged_videos_are_rejected(root):
    first, second = sorted(root.rglob("*.mp4"))
    shutil.copy(second, first)
    with pytest.raises(InputError, match=r"has no frame at 0\.100 s"):
        load_dataset(root)
    first.write_bytes(b"version https://git-lfs")
    with pytest.raises(InputError, match=r"file-000\.mp4 is truncated or damaged"):
        load_dataset(root)


def test_video_path_stays_within_the_dataset(root):
    update_info(root, video_path="../{video_key}.mp4")
    with pytest.raises(InputError, match="outside the dataset's directory"):
        load_dataset(root)


def test_embedded_images_are_exact(tmp_path):
    def encode_png(frame):
        Image.fromarray(frame).save(buffer := io.BytesIO(), "PNG")
        return {"bytes": buffer.getvalue(), "path": "frame.png"}

    write_lerobot(tmp_path, ARRAYS, other_columns={"observation.image": list(map(encode_png, FRAMES))})
    update_info(tmp_path, features={"observation.image": {"dtype": "image", "shape": [3, 32, 48]}})
    np.testing.assert_array_equal(load_dataset(tmp_path).transitions().observations["image"], FRAMES)


def test_only_successes_terminate_and_missing_rows_are_reported(tmp_path):
    write_lerobot(tmp_path, ARRAYS, other_columns={"next.success": np.arange(12) == 3})
    update_info(tmp_path, total_frames=20)
    dataset = load_dataset(tmp_path, make_env())
    assert (find_indices(dataset.table.terminations), dataset.truncated) == ([3], 2)
    assert "lists 20 frames, but data/ holds 12" in dataset.problems[0]
