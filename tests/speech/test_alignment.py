import numpy as np
import pytest

from foveal.speech.alignment import token_starts


def reference(scores, first):
    """transformers' filter and warping, around the same softmax and norm."""
    import torch
    from transformers.models.whisper import generation_whisper as theirs

    weights = torch.tensor(scores).softmax(-1)
    weights = (weights - weights.mean(0)) / weights.std(0, unbiased=False)
    matrix = theirs._median_filter(weights[first:], 7).mean(1)
    rows, columns = theirs._dynamic_time_warping(-matrix.double().numpy())
    return columns[np.r_[True, np.diff(rows) > 0]].tolist()


@pytest.mark.parametrize(("tokens", "frames"), [(4, 50), (12, 200), (30, 20), (25, 90)])
def test_tokens_start_where_transformers_puts_them(tokens, frames):
    scores = np.random.default_rng(tokens).normal(0, 2, (tokens, 3, frames)).astype(np.float32)
    assert token_starts(scores, 3).tolist() == reference(scores, 3)


def test_the_path_follows_the_attention():
    starts, scores = [0, 10, 40, 55], np.zeros((4, 2, 80), np.float32)
    for token, (start, end) in enumerate(zip(starts, [*starts[1:], 80], strict=True)):
        scores[token, :, start:end] = 8
    assert token_starts(scores, 0).tolist() == starts
