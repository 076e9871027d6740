"""Sizes beyond the limits, and files that claim more than they hold, are refused at little cost.

All calls run in one child process with capped memory, because one that is not refused may take
all of the machine's.
"""

import contextlib
import functools
import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import jax
import numpy as np
import pytest
import tensorstore as ts

import jreplay
from tests.helpers.datasets import columns

ROOT = Path(__file__).parents[1]
MOST_SECONDS, MOST_BYTES = 1, 2**30
MANIFEST = "jreplay-checkpoint.json"
FLOAT = {"type": "array", "dtype": "float32", "shape": []}


@functools.cache
def small():
    return jreplay.init(0.0, 8)


@functools.cache
def small_memory():
    memory = jreplay.Memory(8)
    memory.add(0.0)
    return memory


def viewed(kind, *args, **options):
    step = jreplay.Step(obs=0, action=0, reward=0.0, next_obs=0, terminated=False, truncated=False)
    return lambda: jreplay.init(step, 10**9, view=kind(*args, **options))


def copy_of(path):
    return Path(shutil.copytree(path, Path(tempfile.mkdtemp(dir=".")) / "copy")).resolve()


def checkpoint(version=1, **claims):
    """Two streams of 6 slots in two parts. A claim such as `buffer__slots` names a nested key."""
    path = copy_of(ROOT / f"tests/data/checkpoint_v{version}/episodes")
    manifest = json.loads((path / MANIFEST).read_text())
    del manifest["sha256"]
    for name, value in claims.items():
        *parents, key = name.split("__")
        functools.reduce(dict.get, parents, manifest)[key] = value
    text = json.dumps(manifest, sort_keys=True, separators=(",", ":"))
    manifest["sha256"] = hashlib.sha256(text.encode()).hexdigest()
    (path / MANIFEST).write_text(json.dumps(manifest))
    return path


def load(**claims):
    return lambda: jreplay.load(checkpoint(**claims))


def items(item):
    parts = {"streams": {}, "slots-0": {}, "slots-1": {}}
    return load(buffer__item=item, buffer__view={"type": "Items"}, scalars__view={}, parts=parts)


def in_list(node):
    return {"type": "list", "children": [[0, node]]}


def nested(leaf, levels, wrap):
    return functools.reduce(lambda inner, _: wrap(inner), range(levels), leaf)


def with_text(path, name, text):
    (path / name).write_text(text)
    return path


def stored(path, key):
    base = {"driver": "file", "path": f"{path}/"}
    spec = {"driver": "zarr", "kvstore": {"driver": "ocdbt", "base": base, "path": key}}
    return ts.open(spec).result()


def stretched_checkpoint():
    """The arrays' own headers agree with the manifest, but the data is that of 6 slots."""
    path = checkpoint(buffer__slots=2**29, slots_per_part=2**28)
    for part in path.glob("*/slots-*"):
        for name in json.loads((path / MANIFEST).read_text())["parts"][part.name]:
            array = stored(part, f"{name}/")
            array.resize(exclusive_max=(2, 2**28, *array.shape[2:])).result()
    return path


def vault(length=None, **metadata):
    """Two rows of 5 items."""
    pytest.importorskip("flashbax")
    path = copy_of("test.vlt/Good")
    if length is not None:
        stored(path, "vault_index").write(length).result()
    text = json.dumps(json.loads((path / "metadata.json").read_text()) | metadata)
    return with_text(path, "metadata.json", text)


def minari(**metadata):
    """One episode."""
    module = pytest.importorskip("minari")
    path = copy_of("test/written-v0/data")
    text = json.dumps(json.loads((path / "metadata.json").read_text()) | metadata)
    return module.MinariDataset(with_text(path, "metadata.json", text))


def hdf5(write):
    with pytest.importorskip("h5py").File("data.h5", "w") as file:
        write(file)
    return "data.h5"


def claim_rows(file):
    for name in columns():
        file.create_dataset(name, (10**12,), "f4", chunks=(1,))


def contain_itself(file):
    file.update(columns() | {"extras/x": np.zeros(20)})
    file["extras/again"] = file["extras"]


D3RLPY = {"columns": [], "num_episodes": 10**9, "observations_0": [0.0]}
DEEP = nested(0.0, 65, lambda x: {"x": x})
CYCLE = {}
CYCLE.update(x=CYCLE, y=CYCLE)
STREAMS, BATCH, WINDOW, NESTING = r"streams.* 4,194,304", "16,777,216", "1,048,576", "64 levels"
# Each row has a call, and a pattern for the message of its ValueError.
REFUSALS = {
    "init, streams": (lambda: jreplay.init(0.0, 10**8, streams=10**7), STREAMS),
    "init, axes": (lambda: jreplay.init(0.0, 10**8, streams=(10**4, 10**4)), STREAMS),
    "init, nesting": (lambda: jreplay.init(DEEP, 8), NESTING),
    "resize, streams": (lambda: jreplay.resize(small(), 10**8, streams=10**7), STREAMS),
    "sample": (lambda: jreplay.sample(small(), jax.random.key(0), 10**9), BATCH),
    "sample, axes": (lambda: jreplay.sample(small(), jax.random.key(0), (10**5, 10**4)), BATCH),
    "pop": (lambda: jreplay.pop(small(), 10**9), BATCH),
    "Transitions, n": (viewed(jreplay.Transitions, n=10**8), WINDOW),
    "Transitions, stack": (viewed(jreplay.Transitions, stack=10**8), WINDOW),
    "Sequences": (viewed(jreplay.Sequences, 10**8), WINDOW),
    "Hindsight": (viewed(jreplay.Hindsight, 10**8), WINDOW),
    "Windows": (viewed(jreplay.Windows, 10**8), WINDOW),
    "Memory, streams": (lambda: jreplay.Memory(10**8, streams=10**7), STREAMS),
    "init, a cycle": (lambda: jreplay.init(CYCLE, 8), NESTING),
    "add, a cycle": (lambda: jreplay.add(jreplay.init({"x": 0}, 8), CYCLE), NESTING),
    "Memory, nesting": (lambda: jreplay.Memory(8).add(DEEP), NESTING),
    "Memory, sample": (lambda: small_memory().sample(10**9), BATCH),
    "from_arrays, streams": (lambda: jreplay.from_arrays("unread.npz", streams=10**7), STREAMS),
    "from_arrays, axes": (lambda: jreplay.from_arrays(columns(), streams=(10**4, 10**4)), STREAMS),
    "from_arrays, rows": (lambda: jreplay.from_arrays(hdf5(claim_rows)), "rows .* 1,073,741,824"),
    "from_arrays, nesting": (
        lambda: jreplay.from_arrays(hdf5(contain_itself)),
        "extras is nested more than 64",
    ),
    "from_arrays, episodes": (lambda: jreplay.from_arrays(D3RLPY), "but no observations_999999999"),
    "from_vault, streams": (lambda: jreplay.from_vault("unread", streams=10**7), STREAMS),
    "from_vault, length": (lambda: jreplay.from_vault(vault(5 * 10**8)), "500,000,000 items, but"),
    "from_vault, negative length": (lambda: jreplay.from_vault(vault(-1)), "of -1 items"),
    "from_vault, nesting": (
        lambda: jreplay.from_vault(vault(structure_shape=DEEP)),
        NESTING,
    ),
    "from_vault, fields": (
        lambda: jreplay.from_vault(vault(structure_shape={"x": ["()"] * 10**4})),
        "one of them twice",
    ),
    "from_minari, streams": (lambda: jreplay.from_minari(minari(), streams=10**7), STREAMS),
    "from_minari, episodes": (
        lambda: jreplay.from_minari(minari(total_episodes=10**6)),
        "claims 1,000,000 episodes",
    ),
    "load, parts": (load(buffer__slots=10**8, slots_per_part=1), "parts .* to 65,536"),
    "load, parts not listed": (
        load(buffer__slots=10**5),
        "needs 25,000 parts of slots, but lists 2",
    ),
    "load, parts of no slots": (load(slots_per_part=0), "slots_per_part must be"),
    "load, slots": (load(buffer__slots=10**12), "slots must be .* to 536,870,912"),
    "load, slots not on disk": (
        load(buffer__slots=2**29, slots_per_part=2**28),
        r"slots-1 holds .*\[2, 2\], but the manifest claims .*\[2, 268435456\]",
    ),
    "load, chunks not on disk": (
        lambda: jreplay.load(stretched_checkpoint()),
        "lacks some of the data",
    ),
    "load, slots not in the index": (
        load(version=2, buffer__slots=2**29, slots_per_part=2**28),
        "but the manifest claims",
    ),
    "load, no index": (load(version=2, indexes=[]), "names no index"),
    "load, indexes not listed": (load(version=2, indexes=7), "is malformed"),
    "load, streams": (load(buffer__streams=[10**4, 10**4]), STREAMS),
    "load, streams not on disk": (load(buffer__streams=[2**22]), r"claims .*\[4194304, 2\]"),
    "load, stack": (load(buffer__stacked=[10**9]), r"stacked is \[1000000000\], but"),
    "load, shape": (items(FLOAT | {"shape": [10**9] * 3}), "its part slots-1 cannot be read"),
    "load, nesting": (items(nested(FLOAT, 65, in_list)), "nested more than 64"),
    "load, nesting of the JSON": (
        lambda: jreplay.load(with_text(checkpoint(), MANIFEST, "[" * 10**6)),
        "nested too deeply",
    ),
    "load, window": (load(buffer__view__n=10**6), "one window needs 1,000,001 slots"),
    "load, data elsewhere": (load(data="../other"), "names no data folder"),
    "load, not a shape": (load(buffer__streams=None), "is malformed"),
    "Memory.load, files": (
        lambda: jreplay.Memory.load(
            checkpoint(buffer__slots=2**29, slots_per_part=2**28), directory="files"
        ),
        "but the manifest claims",
    ),
}


def prepare():
    """Writes the datasets, and pays for imports and for JAX's start before anything is timed."""
    with contextlib.suppress(pytest.skip.Exception):
        from tests.io.test_vault import write

        write(Path.cwd(), {"x": np.zeros((2, 5), np.float32)})
    with contextlib.suppress(pytest.skip.Exception), warnings.catch_warnings(action="ignore"):
        from tests.io.test_offline import episode, written

        os.environ["MINARI_DATASETS_PATH"] = str(Path.cwd())
        written(pytest.importorskip("minari"), lambda s: s.Discrete(9), episode([1, 2, 3]))
    small(), small_memory().sample(1)
    with contextlib.suppress(ValueError):
        load(buffer__streams=[3])()


def run_all():
    import resource

    prepare()
    in_use = int(re.search(r"VmData:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024
    resource.setrlimit(resource.RLIMIT_DATA, (in_use + MOST_BYTES,) * 2)
    for name, (call, _) in REFUSALS.items():
        start, kind, message = time.process_time(), None, ""  # Busy neighbours add nothing to it.
        try:
            call()
        except (Exception, pytest.skip.Exception) as error:
            kind, message = type(error).__name__, str(error)
        with open("outcomes", "a") as file:
            print(json.dumps([name, kind, message, time.process_time() - start]), file=file)


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    if sys.platform != "linux":
        pytest.skip("needs Linux's cap on memory")
    folder = tmp_path_factory.mktemp("limits")
    env = os.environ | {"PYTHONPATH": str(ROOT), "JAX_PLATFORMS": "cpu"}
    command = [sys.executable, "-c", "from tests.test_limits import run_all; run_all()"]
    (folder / "outcomes").touch()
    with contextlib.suppress(subprocess.TimeoutExpired):
        subprocess.run(command, cwd=folder, env=env, timeout=120, check=False)
    rows = map(json.loads, (folder / "outcomes").read_text().splitlines())
    return {name: rest for name, *rest in rows}


def test_each_call_is_refused_within_a_second(outcomes):
    """One test, so that parallel workers do not each start a child."""
    faults = {}
    for name, (_, pattern) in REFUSALS.items():
        kind, message, seconds = outcomes.get(name, (None, "The child died or hung first.", 0))
        is_refused = kind == "ValueError" and re.search(pattern, message)
        if kind != "Skipped" and not (is_refused and seconds < MOST_SECONDS):
            faults[name] = f"{kind} after {seconds:.1f} s: {message[:300]}"
    assert not faults, json.dumps(faults, indent=1)
