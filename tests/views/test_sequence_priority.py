"""R2D2's priority of a window, on cases worked out by hand."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jreplay import sequence_priority
from tests.helpers.setups import strict

ERRORS = np.array([[1, -4, 1], [2, np.nan, -6], [np.inf, 3, 3]])
MASK = np.array([[1, 1, 1], [1, 0, 1], [0, 0, 0]], bool)


@pytest.mark.parametrize(
    ("options", "expected"), [({}, [3.8, 5.8, 0]), ({"eta": 1}, [4, 6, 0]), ({"eta": 0}, [2, 4, 0])]
)
def test_masked_steps_do_not_count(options, expected):
    np.testing.assert_allclose(sequence_priority(ERRORS, MASK, **options), expected, rtol=1e-6)


def test_time_major_errors_with_a_mask_of_numbers_and_a_traced_eta():
    with strict(x64=True):
        priority = jax.jit(lambda eta: sequence_priority(ERRORS.T, MASK.T * 1.0, eta=eta, axis=0))
        result = priority(0.5)
    assert result.dtype == jnp.float32
    assert result.tolist() == [3, 5, 0]


def test_bad_arguments():
    with pytest.raises(ValueError, match=r"mask must have the shape of td_error, \(3, 2\)"):
        sequence_priority(ERRORS[:, 1:], MASK)
    with pytest.raises(ValueError, match="eta must be from 0 to 1"):
        sequence_priority(ERRORS, MASK, eta=9)
