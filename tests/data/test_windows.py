import pytest
from hypothesis import given
from hypothesis import strategies as st

from bigbird_ckpt.data.windows import windows_over


@given(st.integers(0, 400), st.integers(1, 60), st.data())
def test_each_token_is_one_windows_own_and_has_context_on_both_sides(count, size, data):
    overlap = data.draw(st.integers(0, size - 1))
    windows = windows_over(count, size, overlap)
    assert [token for window in windows for token in window.central] == list(range(count))
    assert (len(windows) == 1) == (count <= size)
    for window in windows:
        assert len(window.tokens) <= size
        assert window.tokens.start <= max(window.central.start - overlap // 2, 0)
        assert window.tokens.stop >= min(window.central.stop + overlap // 2, count)


def test_an_overlap_that_fills_the_window_is_refused():
    with pytest.raises(ValueError, match="lower --window_overlap"):
        windows_over(99, 8, 8)
