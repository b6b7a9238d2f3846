"""Without ahocorasick-rs, as on a Python that it has no wheel for, the same things are found."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ray_memory_exporter.logs import finder

pytest.importorskip("ahocorasick_rs")


@given(
    st.lists(st.text("abé", min_size=1, max_size=4), unique=True, max_size=5),
    st.text("abé\n", max_size=40).map(str.encode),
    st.booleans(),
)
def test_both_ways_agree(texts, block, overlapping):
    with_library = finder.finder(texts, overlapping)(block)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(finder, "ahocorasick_rs", None)
        without = finder.finder(texts, overlapping)(block)
    order = sorted if overlapping else list
    assert order(without) == order(with_library)
