"""What is drafted from text that was seen before."""

from types import SimpleNamespace

import pytest

from foveal.engine.speculation.estimates import Acceptance
from foveal.engine.speculation.lookup import LookupProposer
from foveal.engine.speculation.proposer import Draft
from foveal.scheduler.sequence import Sequence


def drafted(proposer, sequence, room=3, prediction=(), least_chance=0):
    prompt = SimpleNamespace(token_ids=[0])
    request = SimpleNamespace(
        prompt=prompt, prediction=prediction, stop_ids={999}, matcher_of=lambda _: None
    )
    proposer.extend([draft := Draft(sequence, request, Acceptance(), room, least_chance)])
    return draft.tokens


@pytest.mark.parametrize(
    ("tokens", "guesses"),
    [
        ([1, 2, 3, 4], []),
        ([1, 2, 7, 8, 9, 5, 2, 6, 1, 2], [7, 8, 9]),  # The longer match.
        ([2, 7, 2, 8, 9, 0x10000, 2], [8, 9, 0x10000]),  # The later one.
        ([9, 4, 5, 4], [5, 4, 5]),
        ([4, 5, 999, 6, 4], [5]),  # The end token needs no row.
    ],
)
def test_a_guess_is_what_followed_before(tokens, guesses):
    proposer, sequence = LookupProposer(range(1, 3)), Sequence(tokens[:2])
    drafted(proposer, sequence)
    sequence.token_ids += tokens[2:]
    assert drafted(proposer, sequence) == guesses
    assert drafted(proposer, sequence, room=1) == guesses[:1]


def test_a_longer_match_gets_more_drafts():
    text = [*range(100, 200)]
    counts = [
        len(drafted(LookupProposer(), Sequence([*text, 0, *text[:size]]), 31, least_chance=0.1))
        for size in (1, 3, 8, 32)
    ]
    assert counts == sorted(set(counts)) and counts[-1] == 31


LINES = [token for line in range(30) for token in (1, 100 + line, 2, 200 + line, 3)]


@pytest.mark.parametrize(
    "answer",
    [
        LINES,
        [7, 8, 9, *LINES],
        [*LINES[:41], 50, *LINES[42:]],
        [*LINES[:41], 50, 51, 52, *LINES[41:]],
        [*LINES[:40], *LINES[60:]],
        [*LINES[:20], *LINES[120:]],
        [*LINES[100:], *LINES[:100]],
    ],
    ids=["same", "preamble", "changed", "added", "dropped", "dropped far", "moved"],
)
def test_a_prediction_is_found_again_after_a_difference(answer):
    """Three tokens of each line are those of every other, so only the place tells the next."""
    proposer, sequence, misses = LookupProposer(), Sequence([0]), 0
    for token in answer:
        misses += drafted(proposer, sequence, 1, LINES) != [token]
        sequence.token_ids.append(token)
    assert misses <= 3 + len(set(answer) - set(LINES))
