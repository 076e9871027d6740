"""`from_lerobot`, on datasets whose every value says where it belongs."""

import json
import re
import shutil

import jax
import numpy as np
import pytest

import jreplay
from jreplay._datasets import loader
from tests.test_docs import ROOT

pytest.importorskip("av")
pq = pytest.importorskip("pyarrow.parquet")

from tests.helpers.lerobot import (  # noqa: E402
    HEIGHT,
    TOP,
    WIDTH,
    WRIST,
    colour,
    encode,
    image,
    write_dataset,
)

LENGTHS = 5, 1, 9, 4
VIDEOS = {
    "v2.1": f"videos/chunk-001/{TOP}/episode_000003.mp4",
    "v3.0": f"videos/{TOP}/chunk-000/file-001.mp4",
}


@pytest.fixture(params=["v2.1", "v3.0"])
def dataset(request, tmp_path):
    return write_dataset(tmp_path / "a: b", request.param)


def assert_holds(steps, episodes=range(4), size=(HEIGHT, WIDTH), cameras=(TOP, WRIST)):
    episode = np.repeat(episodes, [LENGTHS[i] for i in episodes])
    time = np.concatenate([np.arange(LENGTHS[i]) for i in episodes])
    is_last = time == np.array(LENGTHS)[episode] - 1
    for obs, at in ((steps.obs, time), (steps.next_obs, time + ~is_last)):
        assert obs.keys() == {"observation.state", *cameras}
        assert obs["observation.state"].tolist() == np.stack([episode, at], 1).tolist()
        for camera in cameras:
            assert obs[camera].dtype == np.uint8 and obs[camera].shape[1:] == (*size, 3)
            error = np.abs(obs[camera] - colour(episode, at)[:, None, None])
            assert error.max() <= (8 if camera == TOP else 1)  # Neighbours differ by 20.
    assert steps.action[:, 0].tolist() == (100 * episode + time).tolist()
    assert steps.extras["task_index"].tolist() == (episode % 2).tolist()
    assert (steps.terminated | steps.truncated).tolist() == is_last.tolist()


@pytest.mark.parametrize("streams", [(), 3])
def test_every_frame_and_action_is_kept(dataset, streams, monkeypatch):
    monkeypatch.setattr(loader, "_CHUNK_STEPS", 4)
    monkeypatch.setattr(loader, "_RUN_BYTES", 1)
    buffer = jreplay.from_lerobot(dataset, streams=streams)
    assert_holds(steps := jreplay.contents(buffer))
    assert not steps.reward.any() and not steps.terminated.any()
    assert jreplay.size(buffer) == sum(LENGTHS) and jreplay.stats(buffer).misfits == 0


def test_episodes_cameras_and_a_size_can_be_chosen(dataset):
    memory = jreplay.Memory(None, compress=True)
    options = {"episodes": np.array([3, 2]), "cameras": "top", "image_size": (16, 20)}
    assert jreplay.from_lerobot(str(dataset), **options, exclude="timestamp", into=memory) is memory
    assert_holds(memory.contents(), [3, 2], (16, 20), [TOP])
    assert "timestamp" not in memory.contents().extras


def test_with_rewards_an_episode_terminates_only_at_its_end_and_if_it_says_so(tmp_path):
    path = write_dataset(tmp_path, "v3.0", rewards=True)
    steps = jreplay.contents(jreplay.from_lerobot(path, cameras=[]))
    assert_holds(steps, cameras=[])
    assert steps.reward.tolist() == steps.extras["frame_index"].tolist()
    assert np.flatnonzero(steps.terminated).tolist() == [4, 14, 18]


def test_frames_go_by_their_timestamps_and_not_by_their_rows(tmp_path):
    path = write_dataset(tmp_path, "v2.1", [60], images=False)
    (file,) = path.glob("data/*/*")
    pq.write_table(pq.read_table(file).take([1, 2, 7, 43, 5]), file)
    (path / "meta/episodes.jsonl").write_bytes(
        b'\xef\xbb\xbf{"episode_index": 0, "length": 5}\r\n\r\n'
    )
    frames = jreplay.contents(jreplay.from_lerobot(path)).obs[TOP][:, 0, 0]
    assert np.abs(frames - colour(0, np.array([1, 2, 7, 43, 5]))).max() <= 8


def test_the_recipe_of_the_manual(dataset):
    (recipe,) = re.findall(r"```py\n(.*?)```", (ROOT / "docs/offline.md").read_text(), re.DOTALL)
    page = {"jreplay": jreplay}
    exec(recipe.replace("data/pusht", str(dataset)).replace("observation.image", TOP), page)
    chunk = jax.device_get(page["chunk"])
    episode, time = chunk.obs["observation.state"][:, -1].T[..., None]
    last = np.array(LENGTHS)[episode.astype(int)] - 1
    assert (chunk.action[..., 0] == 100 * episode + np.minimum(time + np.arange(16), last)).all()
    assert page["images"].shape == (64, 2, 96, 96, 3)


POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n"
FAULTS = {
    "is missing": lambda file: file.unlink(),
    "Git LFS pointer": lambda file: file.write_bytes(POINTER),
    "cannot be (decoded|read)": lambda file: file.write_bytes(file.read_bytes()[:25]),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_bad_file_is_named(dataset, fault, tmp_path):
    for file in [x for x in dataset.rglob("*") if x.is_file()]:
        if fault == "is missing" and (file.name == "info.json" or "meta/episodes/" in str(file)):
            continue  # Nothing else names these.
        copy = shutil.copytree(dataset, tmp_path / "copy")
        FAULTS[fault](copy / file.relative_to(dataset))
        with pytest.raises((OSError, ValueError), match=f"{file.name}.* {fault}"):
            jreplay.from_lerobot(copy)
        shutil.rmtree(copy)


def test_a_short_video_is_named_and_can_be_left_out(dataset):
    info = json.loads((dataset / "meta/info.json").read_text())
    video = dataset / VIDEOS[info["codebase_version"]]
    with video.open("wb") as file:
        encode(file, [image(3, t) for t in range(3)], format="mp4")
    with pytest.raises(ValueError, match=f"{video.name} has no frame at 0.300 s"):
        jreplay.from_lerobot(dataset)
    assert_holds(jreplay.contents(jreplay.from_lerobot(dataset, episodes=range(3))), range(3))


def test_an_episode_never_borrows_a_frame_of_the_next_in_its_video(tmp_path):
    (file,) = write_dataset(tmp_path, "v3.0").glob("meta/episodes/*/*")

    def make_earlier(name):
        table, name = pq.read_table(file), f"videos/{TOP}/{name}"
        early = [[max(time - 0.1, 0) for time in table[name].to_pylist()]]
        pq.write_table(table.set_column(table.column_names.index(name), name, early), file)

    make_earlier("to_timestamp")  # Some writers give the time of the last frame.
    assert_holds(jreplay.contents(jreplay.from_lerobot(tmp_path)))
    make_earlier("from_timestamp")
    with pytest.raises(ValueError, match=r"file-000\.mp4 has only 0\.400 s of episode 0"):
        jreplay.from_lerobot(tmp_path)


@pytest.mark.parametrize(
    ("info", "options", "message"),
    [
        ({"codebase_version": "v1.6"}, {}, r"info\.json has codebase_version 'v1\.6'"),
        ({"data_path": "../x.parquet"}, {}, "leads out of the dataset"),
        ({"features": {TOP: {"dtype": "video"}}}, {}, "needs a feature named action"),
        ({"features": {TOP: {"dtype": "video", "info": {"is_depth_map": 1}}}}, {}, "depth map"),
        ({}, {"episodes": [4]}, "has 4, from 0 to 3"),
        ({}, {"episodes": 2}, "episodes must be a list"),
        ({}, {"cameras": ["side"]}, "cameras names 'side'"),
        ({}, {"image_size": (8, 8, 3)}, "image_size must be"),
    ],
)
def test_what_cannot_be_read_is_refused(info, options, message, tmp_path):
    file = write_dataset(tmp_path, "v2.1", images=False) / "meta/info.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | info))
    with pytest.raises((TypeError, ValueError), match=message):
        jreplay.from_lerobot(tmp_path, **options)
    with pytest.raises(FileNotFoundError, match=r"has no meta/info\.json"):
        jreplay.from_lerobot(tmp_path / "meta")
