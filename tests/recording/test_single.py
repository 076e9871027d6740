"""`Memory.record` on one environment."""

import contextlib
import copy
import subprocess
import sys
import threading

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.error import ResetNeeded

import jreplay
from tests.recording.witness import (
    Witness,
    assert_holds,
    assert_same,
    cartpole,
    drawable,
    example,
    play,
    stacked,
    two_steps,
)


class Careless(gym.Env):
    """It reuses its arrays, overwrites the action, and has nested spaces and 64-bit numbers."""

    observation_space = spaces.Dict(
        z=spaces.Box(-99, 99, (2,), np.float64),
        a=spaces.Tuple([spaces.Discrete(99), spaces.MultiBinary(2), spaces.MultiDiscrete([99])]),
    )
    action_space = spaces.Dict(push=spaces.Box(-1, 1, (2,)), pick=spaces.Discrete(3))

    def __init__(self):
        self.place, self.time = np.zeros(2), np.zeros(1, int)

    def observe(self):
        bits = (self.place > 0).astype(np.int8)
        return {"z": self.place, "a": (int(self.time[0]), bits, self.time)}

    def reset(self, *, seed=None, options=None):
        self.place[:], self.time[:] = 0.1, 0
        return self.observe(), {}

    def step(self, action):
        self.place += action["push"]
        self.time += 1
        action["push"][:] = 0
        return self.observe(), int(action["pick"]), self.time[0] == 7, False, {}


class Failing(gym.Wrapper):
    error = None

    def step(self, action):
        result, error, self.error = self.env.step(action), self.error, None
        if error:
            raise error
        return result


def recorded(env, view=None, **options):
    memory, witness = jreplay.Memory(256, view=view or two_steps(), **options), Witness(env)
    return memory, memory.record(witness), witness.episodes


def steps_of(episodes):
    return [step for episode in episodes for step in episode]


@pytest.mark.parametrize(
    "make",
    [
        cartpole,
        Careless,
        stacked,
        lambda: gym.make("Blackjack-v1"),
        lambda: gym.make("FrozenLake-v1"),  # A reset often gives the very observation before it.
    ],
)
def test_a_memory_holds_what_the_agent_saw(make):
    memory, env, episodes = recorded(make())
    play(env)
    env.close()
    assert_holds(memory, episodes)


@pytest.mark.parametrize("storage", ["compress", "directory", "growing"])
def test_so_does_every_kind_of_storage(storage, tmp_path):
    options = {"compress": {"compress": True}, "directory": {"directory": tmp_path}}
    large = spaces.Box(-np.inf, np.inf, (160,))
    env = gym.wrappers.TransformObservation(cartpole(), lambda obs: obs.repeat(40), large)
    witness = Witness(gym.wrappers.FrameStackObservation(env, 3))
    capacity, steps = (None, 1100) if storage == "growing" else (256, 60)
    with jreplay.Memory(capacity, view=two_steps(stack=3), **options.get(storage, {})) as memory:
        with memory.record(witness) as env:
            play(env, steps)
        assert_holds(memory, witness.episodes)


def test_the_agent_may_overwrite_its_observations():
    memory, env, episodes = recorded(cartpole())
    env.reset(seed=0)[0].fill(9)
    for _ in range(5):
        env.step(0)[0].fill(9)
    env.close()
    assert_holds(memory, episodes)


def test_actions_may_be_jax_arrays_or_python_numbers():
    memory, env, episodes = recorded(gym.make("FrozenLake-v1", is_slippery=False))
    env.reset(seed=0)
    for action in (jnp.int32(2), 0, np.int8(3), jnp.arange(3).argmax(), True):
        env.step(action)
        if len(episodes[-1]) == 4:
            env.reset()
    env.close()
    assert_holds(memory, episodes)


@pytest.mark.parametrize(
    ("action", "error", "words"),
    [
        (0.5, TypeError, "action is stored as int32, got float64"),
        (2**40, ValueError, "action is stored as int32, which holds"),
        (np.array([1]), ValueError, r"action must have shape \(\)"),
        ("left", TypeError, "action must be an array or a number"),
    ],
)
def test_a_bad_action_is_refused_before_the_environment_moves(action, error, words):
    memory, env, episodes = recorded(cartpole())
    env.reset(seed=0)
    with pytest.raises(error, match=words):
        env.step(action)
    env.step(1)
    env.close()
    assert_holds(memory, episodes)


def test_an_observation_that_float32_cannot_hold_is_refused():
    space = spaces.Box(-np.inf, np.inf, (4,), np.float64)
    huge = gym.wrappers.TransformObservation(cartpole(), lambda obs: np.full(4, 1e39), space)
    with pytest.raises(ValueError, match="obs is stored as float32, which holds"):
        jreplay.Memory(10).record(huge).reset()


@pytest.mark.parametrize("place", ["above", "below"])
def test_a_step_that_only_resets_is_left_out(place):
    memory, witness = jreplay.Memory(256, view=two_steps()), Witness(cartpole())
    if place == "above":
        env = gym.wrappers.Autoreset(memory.record(witness))
    else:
        env = memory.record(gym.wrappers.Autoreset(witness))
    env.reset(seed=0)
    for _ in range(40):
        env.step(1)
    env.close()
    assert len(witness.episodes) > 3
    assert_holds(memory, witness.episodes)


def test_a_time_limit_above_the_recorder_truncates():
    memory, env, episodes = recorded(cartpole())
    with gym.wrappers.TimeLimit(env, 4) as limited:
        play(limited)
    assert_holds(memory, episodes)


def test_a_step_needs_a_reset_at_the_start_and_after_the_end():
    (used := cartpole()).reset(seed=0)
    memory, env, episodes = recorded(used)
    with pytest.raises(ResetNeeded, match="no observation yet"):
        env.step(1)
    env.reset(seed=0)
    while not env.step(1)[2]:
        pass
    with pytest.raises(ResetNeeded, match="has ended"):
        env.step(1)
    assert_holds(memory, episodes)


@pytest.mark.parametrize("error", [KeyboardInterrupt, OSError])
def test_a_step_that_raises_ends_the_episode(error):
    memory, failing = jreplay.Memory(256, view=two_steps()), Failing(cartpole())
    env = memory.record(witness := Witness(failing))
    env.reset(seed=0)
    env.step(0)
    failing.error = error
    with pytest.raises(error):
        env.step(0)
    with pytest.raises(ResetNeeded, match="raised"):
        env.step(0)
    play(env)
    env.close()
    assert_holds(memory, witness.episodes)


def test_ctrl_c_at_any_line_stores_the_step_whole_or_not_at_all():
    def interrupt(frame, event, _):
        nonlocal left
        left -= event == "line" and "record" in frame.f_globals["__name__"]
        if not left:
            raise KeyboardInterrupt
        return interrupt

    # The agent pushes against a wall, so only the recorder can tell the episodes apart.
    memory = jreplay.Memory(1024, view=jreplay.Sequences(3, stride=3))
    env, lines, left = memory.record(gym.make("FrozenLake-v1", is_slippery=False)), 0, 0
    while not left:
        env.reset()
        env.step(0)
        left = lines = lines + 1
        with contextlib.suppress(KeyboardInterrupt):
            before = sys.gettrace()
            sys.settrace(interrupt)
            try:
                env.step(3)
            finally:
                sys.settrace(before)
    env.close()
    data = drawable(memory)
    episodes = [action[mask].tolist() for action, mask in zip(data.action, data.mask, strict=True)]
    assert len(episodes) == lines and episodes == sorted(episodes)
    assert set(map(tuple, episodes)) == {(0,), (0, 3)}


@pytest.mark.parametrize("padding", ["reset", "zero"])
@pytest.mark.parametrize("pad", ["reset", "zero"])
def test_stacks_are_stored_once_with_their_own_padding(padding, pad):
    memory, env, episodes = recorded(stacked(padding), two_steps(stack=3, pad=pad))
    play(env)
    env.close()
    assert_holds(memory, episodes)
    assert memory.view.pad == padding and memory.contents().obs.shape == (60, 4)


def test_stacks_of_nested_observations():
    copying = gym.wrappers.TransformObservation(Careless(), copy.deepcopy, None)
    frames = gym.wrappers.FrameStackObservation(copying, 3)
    memory, env, episodes = recorded(frames, two_steps(stack=3))
    play(env)
    env.close()
    assert_holds(memory, episodes)


@pytest.mark.parametrize(
    ("make", "size", "words"),
    [
        (cartpole, 3, r"stack=3.*shape \(4,\).*FrameStackObservation\(env, 3\)"),
        (cartpole, 4, "not a stack of 4 frames padded with zeros"),
        (lambda: stacked(np.full(4, 0.1, np.float32)), 3, "pads its stacks in its own way"),
        (lambda: gym.wrappers.NormalizeObservation(stacked()), 3, "moved on by one frame"),
        (lambda: gym.wrappers.FrameStackObservation(Careless(), 3), 3, "moved on by one frame"),
    ],
)
def test_stacks_that_cannot_be_given_back_are_refused(make, size, words):
    memory = jreplay.Memory(256, view=two_steps(stack=size))
    with pytest.raises(ValueError, match=words):
        play(memory.record(make()))
    assert len(memory) == 0


def test_a_custom_padding_is_stored_whole_without_stack():
    memory, env, episodes = recorded(stacked(np.full(4, 0.1, np.float32)))
    play(env)
    env.close()
    assert_holds(memory, episodes)


@pytest.mark.parametrize(("make", "stack"), [(cartpole, None), (stacked, 3)])
def test_a_resumed_memory_ends_its_open_episode(make, stack, tmp_path):
    memory, env, before = recorded(make(), two_steps(stack=stack))
    play(env, 20)
    assert len(memory) == 19
    memory.save(tmp_path)
    resumed = jreplay.Memory.load(tmp_path)
    with resumed.record(after := Witness(make())) as env:
        play(env, seed=1)
    assert_holds(resumed, before + after.episodes)
    if stack:
        with pytest.raises(ValueError, match=r"padding_type='zero'.*pad='reset'"):
            resumed.record(stacked("zero"))


def test_a_pause_stores_nothing_and_ends_the_episode():
    memory, env, episodes = recorded(cartpole())
    env.reset(seed=0)
    for turn in range(8):
        if turn in (3, 4):
            with env.paused():
                env.step(turn % 2)
        else:
            env.step(turn % 2)
    with env.paused():
        with env.paused():
            play(env)
        play(env)
    env.close()
    assert_holds(memory, [episodes[0][:3], episodes[0][5:]])


def test_stacks_need_a_reset_after_a_pause():
    memory, env, episodes = recorded(stacked(), two_steps(stack=3))
    with env.paused():
        play(env, 3)
    with pytest.raises(ResetNeeded, match="reach back into the pause"):
        env.step(0)
    play(env)
    env.close()
    assert_holds(memory, episodes[1:])


def test_extras_pass_through_outer_wrappers_and_can_read_info():
    memory, carry = jreplay.Memory(256), np.zeros(2, np.float32)
    lake = gym.make("FrozenLake-v1", is_slippery=False)
    env = memory.record(lake, extras=lambda info: {"carry": carry, "prob": info["prob"]})
    env = gym.wrappers.RecordEpisodeStatistics(env)
    env.reset(seed=0)
    for _ in range(4):
        env.step(0)
        carry += 1
    assert_same(drawable(memory).extras, [{"carry": np.full(2, t), "prob": 1} for t in range(4)])


@pytest.mark.parametrize("view", [jreplay.Items(), jreplay.Windows(3)])
def test_items_and_windows_hold_the_steps(view):
    memory, env, episodes = recorded(cartpole(), view)
    play(env)
    env.close()
    rows, data = steps_of(episodes), drawable(memory)
    ends = [t == len(episode) - 1 for episode in episodes for t in range(len(episode))]
    rows = [(*row, is_last) for row, is_last in zip(rows, ends, strict=True)]
    if isinstance(view, jreplay.Windows):
        rows = [jax.tree.map(lambda *x: np.array(x), *rows[t : t + 3]) for t in range(58)]
    is_last = data.terminated | data.truncated
    assert_same((data.obs, data.action, data.reward, data.next_obs, data.terminated, is_last), rows)


def test_a_reset_flags_no_item_that_another_added():
    memory = jreplay.Memory(8, view=jreplay.Items())
    memory.add(example())
    env = memory.record(cartpole())
    for is_joined in (False, True):
        env.reset()
        env.step(0)
        if is_joined:
            memory.add(example())
    env.close()
    assert memory.contents().truncated.tolist() == [False, True, False, False]


def test_a_reset_flags_no_step_of_a_reservoir():
    memory = jreplay.Memory(4, when_full=jreplay.Reservoir(jax.random.key(0)))
    env = memory.record(cartpole())
    for _ in range(8):
        env.reset()
        env.step(0)
    assert not memory.contents().truncated.any()


def test_sequences_are_the_episodes():
    memory, env, episodes = recorded(stacked(), jreplay.Sequences(14, stride=14, stack=3))
    play(env)
    env.close()
    data, episodes = drawable(memory), list(filter(None, episodes))
    assert data.mask.sum(axis=1).tolist() == list(map(len, episodes))
    for obs, episode in zip(data.obs, episodes, strict=True):
        assert_same(obs[: len(episode) + 1], [episode[0][0], *(step[3] for step in episode)])


def test_hindsight_stays_in_the_episode():
    memory, env, episodes = recorded(cartpole(), jreplay.Hindsight(14))
    play(env)
    data = drawable(memory)
    futures = [episode[time:] for episode in episodes for time in range(len(episode))]
    pairs = zip(futures, data.future_steps, strict=True)
    rows = [(steps[0][0], steps[ahead - 1][3]) for steps, ahead in pairs]
    assert_same((data.obs, data.future_obs), rows)


def test_only_a_memory_without_a_view_gets_transitions():
    def view_of(memory):
        memory.record(cartpole())
        return type(memory.view)

    assert view_of(jreplay.Memory(10)) is jreplay.Transitions
    assert view_of(copy.deepcopy(jreplay.Memory(10))) is jreplay.Transitions
    assert view_of(jreplay.Memory(10, view=jreplay.Items())) is jreplay.Items
    assert view_of(copy.deepcopy(jreplay.Memory(10, view=jreplay.Items()))) is jreplay.Items
    assert view_of(jreplay.Memory(10, when_full=jreplay.Reject())) is jreplay.Items
    (used := jreplay.Memory(10)).add(example())
    assert view_of(used) is jreplay.Items


def test_an_example_chooses_the_dtypes():
    narrow = example(np.zeros(4, np.float16), action=np.uint8(0))
    memory = jreplay.Memory(256, example=narrow)
    play(memory.record(witness := Witness(cartpole())))
    data = drawable(memory)
    assert isinstance(data, jreplay.Transition)
    assert (data.obs.dtype, data.action.dtype) == (np.float16, np.uint8)
    assert_same((data.obs, data.action), [step[:2] for step in steps_of(witness.episodes)])


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"example": example(np.zeros(3))}, ValueError, r"step.obs must have shape \(3,\)"),
        ({"example": example(np.zeros(4, int))}, TypeError, "step.obs is stored as int32"),
        ({"example": example({"x": np.zeros(4)})}, ValueError, "does not fit"),
        ({"example": {"obs": np.zeros(4)}}, TypeError, "record stores a jreplay.Step"),
        ({"streams": 2}, ValueError, r"has 2 stream\(s\), but the environment needs 1"),
    ],
)
def test_a_memory_that_does_not_fit_is_refused_and_unchanged(options, error, words):
    memory = jreplay.Memory(10, **options)
    with pytest.raises(error, match=words):
        memory.record(cartpole())
    assert isinstance(memory.view, jreplay.Items)


def test_bad_arguments():
    memory, text = jreplay.Memory(10), spaces.Dict(mission=spaces.Text(9))
    with pytest.raises(TypeError, match="env must be a Gymnasium Env or VectorEnv, got a str"):
        memory.record("CartPole-v1")
    with pytest.raises(TypeError, match="extras must be a function"):
        memory.record(cartpole(), extras=np.zeros(2))
    with pytest.raises(TypeError, match=r"observation_space\['mission'\] is a Text"):
        memory.record(gym.wrappers.TransformObservation(cartpole(), str, text))
    with pytest.raises(ValueError, match="stream=1 needs a memory with at least streams=2"):
        memory.record(cartpole(), stream=1)
    with pytest.raises(ValueError, match=r'needs info\["lives"\]'):
        memory.record(cartpole(), terminal_on_life_loss=True).reset()


def test_recorders_may_take_turns_by_the_episode_but_not_by_the_step():
    memory, one, first = recorded(cartpole())
    other = memory.record(second := Witness(cartpole()))
    play(one, 3)
    play(other, 3)
    with pytest.raises(RuntimeError, match=r"Another recorder.*stream=i"):
        one.step(0)
    one.reset()
    other.step(0)
    play(one, 3)
    other.close()
    one.step(0)
    one.close()
    assert_holds(memory, [first[0][:3], *second.episodes, *first[1:]])


def test_an_environment_that_is_recorded_twice_is_refused():
    memory = jreplay.Memory(256)
    with pytest.raises(RuntimeError, match="only once"):
        play(memory.record(memory.record(cartpole())))


def test_actor_threads_have_a_stream_each_and_wait_for_the_learner():
    limit = jreplay.RateLimit(1, min_size=10, tolerance=4)
    memory = jreplay.Memory(768, streams=3, view=two_steps(stack=3), samples_per_insert=limit)
    witnesses = [Witness(stacked()) for _ in range(3)]

    def act(stream):
        with memory.record(witnesses[stream], stream=stream) as env:
            play(env, seed=stream)

    actors = [threading.Thread(target=act, args=(i,), daemon=True) for i in range(3)]
    for actor in actors:
        actor.start()
    for drawn in range(2, 172, 2):
        memory.sample(2, timeout=60)
        assert len(memory) <= 10 + drawn + 5
    for actor in actors:
        actor.join(60)
    assert_holds(memory, *(witness.episodes for witness in witnesses))


def test_an_environment_outlives_its_memory():
    memory, env, _ = recorded(cartpole())
    play(env, 3)
    memory.close()
    with pytest.raises(jreplay.ClosedError):
        env.step(0)
    with env.paused():
        play(env)
    env.close()


@pytest.mark.filterwarnings("ignore:::gymnasium")
def test_gymnasium_accepts_the_wrapper():
    from gymnasium.utils.env_checker import check_env

    env = jreplay.Memory(256).record(cartpole())
    check_env(env, skip_render_check=True)
    assert gym.make(env.spec).spec.max_episode_steps == 14


def test_gymnasium_is_optional(monkeypatch):
    program = "import sys, jreplay; assert 'gymnasium' not in sys.modules"
    subprocess.run([sys.executable, "-c", program], check=True)
    monkeypatch.setitem(sys.modules, "gymnasium", None)
    with pytest.raises(ImportError, match=r"jreplay\[gymnasium\]"):
        jreplay.Memory(10).record(None)
