"""Writers of other tools' layouts, from flat arrays. `benchmarks/loading.py` uses them too.

The arrays are `obs`, `action`, `reward`, `done`, `episode` and `step`.
"""

import json
from compression import zstd

import h5py
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet

FRAME_RATE = 30


def make_frame(arrays):
    columns = {}
    for name, values in arrays.items():
        columns |= (
            {f"{name}_{i}": item for i, item in enumerate(values.T)} if values.ndim > 1 else {name: values}
        )
    return pd.DataFrame(columns)


def split_episodes(arrays):
    starts = np.flatnonzero(arrays["step"] == 0)[1:]
    pieces = (np.split(values, starts) for values in arrays.values())
    return [dict(zip(arrays, episode, strict=True)) for episode in zip(*pieces, strict=True)]


def make_table(arrays):
    return pa.table(
        {
            name: pa.FixedSizeListArray.from_arrays(values.ravel(), values.shape[1])
            if values.ndim > 1
            else values
            for name, values in arrays.items()
        }
    )


def write_parquet(path, table):
    path.parent.mkdir(parents=True, exist_ok=True)
    pyarrow.parquet.write_table(table, path)


def write_zstd(path, arrays):
    path.write_bytes(zstd.compress(make_frame(arrays).to_csv(index=False).encode()))


def write_whitespace_text(path, arrays):
    frame = make_frame(arrays)
    np.savetxt(path, frame.to_numpy(float), "%16.9g", header=" ".join(frame.columns))


def write_matlab(path, arrays):
    import scipy.io

    scipy.io.savemat(path, arrays, do_compression=True)


def write_matlab_hdf5(path, arrays):
    """Write version 7.3: MATLAB's header, then HDF5 arrays of doubles with their axes reversed."""
    with h5py.File(path, "w", userblock_size=512) as file:
        file.update({name: np.atleast_2d(values.T).astype(float) for name, values in arrays.items()})
    with path.open("r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\x00\x02IM")


def write_zarr(path, arrays, zarr_format=2):
    import zarr

    group = zarr.open_group(path, mode="w", zarr_format=zarr_format)
    for name, key in (("state", "obs"), ("action", "action"), ("reward", "reward"), ("done", "done")):
        group[f"data/{name}"] = arrays[key]
    group["meta/episode_ends"] = np.cumsum(np.bincount(arrays["episode"]))


def write_robomimic(path, arrays):
    with h5py.File(path, "w") as file:
        for index, episode in enumerate(split_episodes(arrays)):
            group = file.create_group(f"data/demo_{index}")
            group.update(
                actions=episode["action"], rewards=episode["reward"], dones=episode["done"].astype(int)
            )
            group.update({"obs/object": episode["obs"], "states": episode["step"]})


def write_sample_batches(path, arrays):
    with path.open("w") as file:
        for episode in split_episodes(arrays):
            names = {
                "obs": "obs",
                "actions": "action",
                "rewards": "reward",
                "dones": "done",
                "eps_id": "episode",
            }
            batch = {name: episode[key].tolist() for name, key in names.items()}
            print(json.dumps({"type": "SampleBatch"} | batch), file=file)


def write_rllib_episodes(path, arrays):
    """Write `SingleAgentEpisode` states, each with its last observation repeated as the final one."""
    import msgpack

    def encode(values):
        fields = {b"nd": True, b"type": values.dtype.str, b"kind": b"", b"shape": values.shape}
        return {"data": fields | {b"data": values.tobytes()}, "lookback": 0}

    states = [
        {"id_": f"id{index}", "t_started": 0, "t": len(episode["step"])}
        | {"is_terminated": bool(episode["done"][-1]), "is_truncated": False}
        | {"actions": encode(episode["action"]), "rewards": encode(episode["reward"])}
        | {"observations": encode(np.concatenate([episode["obs"], episode["obs"][-1:]]))}
        for index, episode in enumerate(split_episodes(arrays))
    ]
    write_parquet(path, pa.table({"item": list(map(msgpack.packb, states))}))


def write_video(path, frames):
    import av

    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(path, "w") as container:
        stream = container.add_stream("libx264", FRAME_RATE, {"crf": "10", "preset": "veryfast"})
        stream.height, stream.width = frames.shape[1:3]
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, "rgb24")))
        container.mux(stream.encode())


def write_lerobot(root, arrays, version=3, frames=None, other_columns=None):
    """Write a dataset with `frames` as the camera `top`. Version 3 has two episodes in each video."""
    names = {"observation.state": "obs", "action": "action", "next.reward": "reward", "next.done": "done"}
    names |= {"episode_index": "episode", "frame_index": "step"}
    table = make_table(
        {name: arrays[key] for name, key in names.items()}
        | {"timestamp": np.float32(arrays["step"] / FRAME_RATE)}
    )
    for name, values in (other_columns or {}).items():
        table = table.append_column(name, pa.array(values))
    camera, bounds = "observation.images.top", np.append(0, np.cumsum(np.bincount(arrays["episode"])))
    info = {
        "codebase_version": f"v{version}.0",
        "fps": FRAME_RATE,
        "total_frames": len(table),
        "chunks_size": 2,
    }
    info["features"] = {} if frames is None else {camera: {"dtype": "video", "shape": frames.shape[1:]}}
    episodes = np.arange(len(bounds) - 1)
    if version == 2:
        info["video_path"] = "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4"
        for index in episodes:
            write_parquet(
                root / f"data/chunk-{index // 2:03d}/episode_{index:06d}.parquet",
                table[bounds[index] : bounds[index + 1]],
            )
    else:
        info["video_path"] = "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4"
        write_parquet(root / "data/chunk-000/file-000.parquet", table)
        start_times = (bounds[episodes] - bounds[episodes // 2 * 2]) / FRAME_RATE
        fields = {"chunk_index": 0 * episodes, "file_index": episodes // 2, "from_timestamp": start_times}
        metadata = {f"videos/{camera}/{key}": values for key, values in fields.items()}
        write_parquet(
            root / "meta/episodes/chunk-000/file-000.parquet",
            pa.table(metadata | {"episode_index": episodes}),
        )
    episodes_per_video = version - 1
    for index in [] if frames is None else episodes[::episodes_per_video]:
        keys = {
            "episode_chunk": index // 2,
            "episode_index": index,
            "chunk_index": 0,
            "file_index": index // 2,
        }
        rows = slice(bounds[index], bounds[min(index + episodes_per_video, len(episodes))])
        write_video(root / info["video_path"].format(video_key=camera, **keys), frames[rows])
    (root / "meta").mkdir(exist_ok=True)
    (root / "meta/info.json").write_text(json.dumps(info))


WRITERS = {
    "log.csv.zst": write_zstd,
    "log.txt": write_whitespace_text,
    "log.xlsx": lambda path, arrays: make_frame(arrays).to_excel(path, index=False),
    "log.feather": lambda path, arrays: make_frame(arrays).to_feather(path),
    "log.mat": write_matlab,
    "log-7.3.mat": write_matlab_hdf5,
    "log.zarr": write_zarr,
    "robomimic.hdf5": write_robomimic,
    "rllib.json": write_sample_batches,
    "rllib.parquet": write_rllib_episodes,
    "lerobot-2": lambda path, arrays: write_lerobot(path, arrays, 2),
    "lerobot-3": write_lerobot,
}
