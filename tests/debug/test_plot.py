"""What `plot` draws, read back from the figure."""

import jax
import numpy as np
import pytest

import jreplay
from tests.helpers.setups import KEY

pyplot = pytest.importorskip("matplotlib.pyplot")


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    pyplot.close("all")


def test_the_panels_show_the_fill_the_priorities_and_the_law(tmp_path):
    sampler = jreplay.Prioritized(alpha=1.0, eps=0.0)
    memory = jreplay.Memory(10, streams=2, view=jreplay.Windows(2), sampler=sampler)
    priority = np.float32([[1, 3], [0, 9], [4, 9], [9, 9]])
    memory.extend(priority, mask=np.arange(4)[:, None] < [4, 2], priority=priority)
    figure = memory.plot()
    fill, spread, law = figure.axes
    assert [stairs.get_data().values.tolist() for stairs in fill.patches] == [[4, 2], [3, 1]]
    assert sum(bar.get_height() for bar in spread.patches) == 3 and "1 of 0" in spread.get_title()
    np.testing.assert_allclose(law.lines[0].get_data(), [[1, 2, 3], [3.5 / 8, 0, 1 / 8]])
    figure.savefig(tmp_path / "plot.png")


def test_negative_scores_are_shown_and_those_that_were_not_finite_are_counted():
    buffer = jreplay.init(0, 4, when_full=jreplay.KeepBest(by="score"))
    buffer = jreplay.extend(buffer, np.arange(4), priority=np.array([-3, 0, 2, np.nan]))
    spread = jreplay.plot(buffer).axes[1]
    assert sum(bar.get_height() for bar in spread.patches) == 3 and spread.get_xlim()[0] > -4
    assert spread.get_title() == "Priorities, and 1 not finite"


def test_an_empty_buffer_and_a_reservoir_have_no_curve():
    reservoir = jreplay.add(jreplay.init(0, 4, when_full=jreplay.Reservoir(KEY)), 1)
    assert not jreplay.plot(jreplay.init(0, 4)).axes[2].lines
    assert "no ages" in jreplay.plot(reservoir).axes[2].texts[0].get_text()
    with pytest.raises(TypeError, match="outside jit"):
        jax.jit(jreplay.plot)(reservoir)
