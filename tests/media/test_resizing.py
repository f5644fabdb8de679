"""Resizing on several threads."""

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from PIL import Image

from foveal.media import resizing
from support.helpers import picture

SIZES = st.tuples(st.integers(1, 90), st.integers(1, 90))


@settings(max_examples=150)
@given(SIZES, SIZES, st.sampled_from(Image.Resampling), st.integers(2, 9))
@example((2, 300), (5, 40), Image.Resampling.LANCZOS, 3)
@example((40, 30), (40, 30), Image.Resampling.BICUBIC, 3)
def test_bands_give_pillow_s_very_pixels(old, new, resampling, threads):
    image = picture(*old)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(resizing, "BAND_PIXELS", 1)
        patch.setattr(resizing.system, "usable_cores", lambda: threads)
        resized = resizing.resize(image, new, resampling)
    np.testing.assert_array_equal(resized, image.resize(new, resampling))
