"""Decoding of MP4 videos into the rows of an array."""

from pathlib import Path

import numpy as np

from hybridrl.core.errors import InputError, create_missing_extra_error

_MIN_THREADED_WIDTH = 256  # For smaller frames, threads cost more than they save.


def decode_frames(
    path: Path, frame_indices: np.ndarray, frame_rate: float, frames: np.ndarray, rows: np.ndarray
) -> None:
    """Write the frames `frame_indices` of the video at `path` to `frames[rows]`, resized to fit.

    Args:
        path: An MP4 file.
        frame_indices: For each of `rows`, its time in the video multiplied by `frame_rate`.
        frame_rate: The frames per second.
        frames: The output, of shape (row count, height, width, 1 or 3).
        rows: The indices in `frames` to write.
    """
    try:
        import av
    except ImportError as error:
        raise create_missing_extra_error("Reading a dataset's videos", "video") from error
    pending: dict[int, list[int]] = {}
    for frame_index, row in zip(frame_indices.tolist(), rows.tolist(), strict=True):
        pending.setdefault(frame_index, []).append(row)
    _, height, width, channel_count = frames.shape
    reformatter = av.video.reformatter.VideoReformatter()
    try:
        # A file object and a fixed format, so that FFmpeg follows no playlist or protocol.
        with path.open("rb") as file, av.open(file, "r", format="mp4") as container:
            container.streams.video[0].thread_type = (
                "AUTO" if container.streams.video[0].width >= _MIN_THREADED_WIDTH else "NONE"
            )
            for frame in container.decode(video=0):
                if frame.time is not None and (targets := pending.pop(round(frame.time * frame_rate), None)):
                    image = reformatter.reformat(
                        frame,
                        width,
                        height,
                        "rgb24" if channel_count == 3 else "gray",
                        interpolation="AREA" if frame.width > width else None,
                    )
                    frames[targets] = image.to_ndarray().reshape(frames.shape[1:])
                if not pending:
                    return
    except av.FFmpegError as error:
        raise InputError(f"{path} is truncated or damaged: {error.strerror}.") from error
    raise InputError(f"{path} has no frame at {min(pending) / frame_rate:.3f} s, which the dataset needs.")
