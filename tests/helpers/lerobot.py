"""Writes small datasets in LeRobot's layouts. Each frame's colour tells its episode and time."""

import io
import json
from pathlib import Path

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

FPS, HEIGHT, WIDTH = 10, 32, 48
TOP, WRIST = "observation.images.top", "observation.images.wrist"
PATHS = {
    "v2.1": {
        "data_path": "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet",
        "video_path": "videos/chunk-{episode_chunk:03}/{video_key}/episode_{episode_index:06}.mp4",
    },
    "v3.0": {
        "data_path": "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet",
        "video_path": "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4",
    },
}


def colour(episode, time):
    return np.stack(np.broadcast_arrays(40 + 40 * episode % 200, 30 + 20 * time % 200, 99), -1)


def image(episode, time):
    return np.broadcast_to(colour(episode, time), (HEIGHT, WIDTH, 3)).astype(np.uint8, order="C")


def encode(target, images, codec="mpeg4", **options):
    with av.open(target, "w", **options) as container:
        stream = container.add_stream(codec, FPS, options={"g": "4", "bf": "2", "qmax": "2"})
        stream.height, stream.width = HEIGHT, WIDTH
        stream.pix_fmt = "rgb24" if codec == "png" else "yuv420p"
        for pixels in images:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
        container.mux(stream.encode())


def png(pixels):
    encode(file := io.BytesIO(), [pixels], "png", format="image2pipe")
    return {"bytes": file.getvalue(), "path": "frame.png"}


def table(episode, length, rewards, images):
    time = np.arange(length)
    columns = {
        "observation.state": pa.array([[episode, t] for t in time], pa.list_(pa.float32())),
        "action": pa.array([[100 * episode + t, 0] for t in time], pa.list_(pa.float32(), 2)),
        "timestamp": np.float32(time / FPS),
        "frame_index": time,
        "episode_index": np.full(length, episode),
        "task_index": np.full(length, episode % 2),
        # As in PushT, the flag comes early. Episode 1 ends without it.
        "next.done": (time >= length - 2) & (episode != 1),
        "note": ["text"] * length,
    }
    columns |= {"next.reward": np.float32(time)} if rewards else {}
    return pa.table(columns | ({WRIST: [png(image(episode, t)) for t in time]} if images else {}))


def write_dataset(root, version, lengths=(5, 1, 9, 4), *, rewards=False, images=True, per_file=3):
    root, paths, rows = Path(root), PATHS[version], []
    dtypes = {"observation.state": "float32", "action": "float32", "timestamp": "float32"}
    dtypes |= dict.fromkeys(("frame_index", "episode_index", "task_index"), "int64")
    dtypes |= {"next.done": "bool", "note": "string", TOP: "video"}
    dtypes |= ({"next.reward": "float32"} if rewards else {}) | ({WRIST: "image"} if images else {})
    features = {name: {"dtype": dtype} for name, dtype in dtypes.items()}

    def new(path):
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        return root / path

    info = {"codebase_version": version, "fps": FPS, "chunks_size": 2, "features": features}
    new("meta/info.json").write_text(json.dumps(info | paths))
    per_file = per_file if version == "v3.0" else 1
    for file, first in enumerate(range(0, len(lengths), per_file)):
        own = list(enumerate(lengths[first : first + per_file], first))
        place = {"episode_chunk": first // 2, "episode_index": first, "video_key": TOP}
        place |= {"chunk_index": 0, "file_index": file}
        whole = pa.concat_tables(table(*episode, rewards, images) for episode in own)
        group = max(max(lengths) // 2, 1)
        pq.write_table(whole, new(paths["data_path"].format(**place)), row_group_size=group)
        frames = (image(episode, t) for episode, length in own for t in range(length))
        encode(str(new(paths["video_path"].format(**place))), frames)
        start = 0
        for episode, length in own:
            row = {"episode_index": episode, "length": length}
            for folder in ("data", f"videos/{TOP}") if version == "v3.0" else ():
                row |= {f"{folder}/chunk_index": 0, f"{folder}/file_index": file}
                row[f"videos/{TOP}/from_timestamp"] = start / FPS
                row[f"videos/{TOP}/to_timestamp"] = (start + length) / FPS
            rows.append(row)
            start += length
    if version == "v2.1":
        new("meta/episodes.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    else:
        pq.write_table(pa.Table.from_pylist(rows), new("meta/episodes/chunk-000/file-000.parquet"))
    return root
