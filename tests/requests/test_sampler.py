"""The penalties' running counts, against counting afresh."""

from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from foveal import SamplingParams
from foveal.requests.sampler import Sampler

tokens = st.lists(st.integers(0, 9), max_size=6)
PARAMS = SamplingParams(repetition_penalty=1.5, frequency_penalty=0.5, presence_penalty=0.25)


@given(tokens, st.lists(st.tuples(st.integers(0, 1), tokens, tokens), max_size=8))
def test_drafts_and_other_choices_leave_no_trace_in_the_counts(prompt, steps):
    sampler, outputs = Sampler(PARAMS, 0, prompt, (), []), [[], []]
    for choice, accepted, drafts in steps:
        outputs[choice] += accepted
        draws = sampler.draws(choice, prompt + outputs[choice], drafts)
        assert len(draws) == len(drafts) + 1
        for count, (*_, edits) in enumerate(draws):
            output = outputs[choice] + drafts[:count]
            assert sorted(edits.repeated) == sorted({*prompt, *output})
            penalties = {token: n / 2 + 0.25 for token, n in Counter(output).items()}
            assert dict(zip(edits.penalized, edits.penalty, strict=True)) == penalties


def test_a_step_reads_only_the_new_tokens():
    class Unreadable(int):
        def __hash__(self):
            assert not is_later
            return int(self)

    is_later, ids = False, [*map(Unreadable, range(50))]
    sampler = Sampler(PARAMS, 0, ids[:30], (), [])
    sampler.draws(0, ids, [])
    is_later = True
    [draw] = sampler.draws(0, [*ids, 77], [])
    assert len(draw.edits.repeated) == 51
