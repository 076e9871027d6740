"""Random programs on JAX's default device, with its own layout and kernels.

`make device-report` runs this folder. `make test` does not, since it runs the like on a CPU.
"""

import jax
import numpy as np
import pytest

from tests.helpers.scenario import check_contents
from tests.helpers.seeded import random_scenario


@pytest.mark.parametrize("sampler", ["uniform", "distinct", "prioritized", "ranked", "recent"])
@pytest.mark.parametrize("view", ["items", "windows", "transitions", "sequences", "hindsight"])
def test_a_random_program_agrees_with_the_reference(rng, view, sampler):
    scenario, _ = random_scenario(rng, view, sampler, spare=int(rng.integers(5, 70)))
    rounds = scenario.rounds(40, burst=5)
    play = jax.jit(lambda rounds: jax.lax.scan(scenario.play_round, scenario.start(), rounds))
    (buffer, _), seen = play(rounds)
    assert np.any(seen["batch"].valid)
    check_contents(scenario.check_rounds(rounds, seen), buffer)
