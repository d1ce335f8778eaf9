"""One camera of one episode as a video."""

from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np

from diskreplay.errors import InvalidInput
from diskreplay.formats.writers import frames
from diskreplay.formats.writers.columns import Role
from diskreplay.formats.writers.job import ExportJob
from diskreplay.formats.writers.video_file import PacketStream, VideoWriter
from diskreplay.storage.images import height_width_channels
from diskreplay.tree import Key, name_of


def write(job: ExportJob, path: Path) -> None:
    if job.num_episodes > 1:
        raise InvalidInput(
            f"{job.view.path} has {job.num_episodes:,} episodes to export, and a video holds one. Choose it with "
            "--episode N (episode=)."
        )
    key = _camera(job)
    job.add(name_of(key), Role.STEP, key)
    fps = frames.frame_rate(job, default=30)  # it is only watched
    with closing(VideoWriter(path, fps)) as video:
        if _copy_packets(job, key, video):
            return
    with closing(VideoWriter(path, fps)) as video:
        for rows in _rows(job, key):
            for images in frames.pixels(rows):
                video.add_images(images)
    job.notes.append(f"{name_of(key)} is encoded as H.264 for viewing, which changes its pixels a little.")


def _camera(job: ExportJob) -> Key:
    cameras = {
        name_of(key): key
        for key, row in job.fields.items()
        if row.dtype == np.uint8 and len(row.shape) in (2, 3) and height_width_channels(row.shape)[2] in (1, 3)
    }
    if not cameras:
        raise InvalidInput(f"{job.view.path} has no field of uint8 images with 1 or 3 channels to make a video of.")
    if job.camera is not None and job.camera not in cameras:
        raise InvalidInput(f"{job.camera} is not a camera of {job.view.path}. Name one of: {', '.join(cameras)}.")
    name = job.camera or max(cameras, key=lambda name: np.prod(job.fields[cameras[name]].shape))
    others = [other for other in cameras if other != name]
    if others and job.camera is None:
        job.notes.append(f"The video shows {name}. Choose another with --camera (camera=): {', '.join(others)}.")
    return cameras[name]


def _rows(job: ExportJob, key: Key) -> Iterator[Any]:
    """Yield the episode's images, and last its final observation if that is known."""
    for piece, is_last in frames.pieces(job, [key]):
        yield piece.data[key][: len(piece) + bool(is_last and piece.final[0])]


def _copy_packets(job: ExportJob, key: Key, video: VideoWriter) -> bool:
    """Write the stored packets as they are, and return whether they make a video of exactly these frames."""
    stream = PacketStream(job.fields[key])
    for rows in _rows(job, key):
        packets = stream.packets(rows)
        is_rare_profile = stream.profile == "High 4:4:4 Predictive"  # lossless, after a trim; few players take it
        if packets is None or len(packets) != len(rows) or is_rare_profile:
            return False
        video.add_packets(stream.codec, packets)
    return True
