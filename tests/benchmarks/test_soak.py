"""A short run of the soak. Its caches never fill, so memory is left to the long one."""

from benchmarks import soak


def test_a_short_soak(tmp_path):
    findings = soak.soak(soak.tiny_checkpoint(tmp_path), 50)
    assert findings.faults == []
    assert (findings.outcomes["good 200"], findings.outcomes["left"]) == (40, 5)


def test_growth_leaves_out_the_warm_up():
    assert soak.growth([*range(20), *[100] * 30]) == 0
    assert soak.growth(list(range(100, 150))) > soak.MAX_GROWTH
