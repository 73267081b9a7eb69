import random

import pytest

from preflight.diagnosis.stragglers import second_look, suspects, unresolved


def confirmed(speeds, noise, seed, stalls=0):
    rng = random.Random(seed)

    def disturbed():
        stalled = stalls and rng.random() < stalls
        return max(0.01, rng.gauss(1, noise)) * (rng.uniform(0.1, 0.6) if stalled else 1)

    def measure(keys):
        return {key: speeds[key] * disturbed() for key in keys}

    return [
        trial.suspect
        for trial in second_look(measure(range(len(speeds))), 0.25, measure)
        if trial.confirms(0.25)
    ]


@pytest.mark.parametrize("count", [2, 3, 8, 1024])
def test_one_that_is_40_percent_slow_is_found(count):
    assert all(confirmed([0.6] + [1] * (count - 1), 0.04, seed) == [0] for seed in range(20))


def test_stalls_seldom_hide_one_at_half_speed():
    assert sum(confirmed([0.5] + [1] * 7, 0.04, seed, stalls=0.02) == [0] for seed in range(1000)) >= 990


def test_most_may_be_slow():
    assert sorted(confirmed([0.4] * 5 + [1] * 3, 0.04, 0)) == [0, 1, 2, 3, 4]


@pytest.mark.parametrize(("count", "noise", "runs"), [(2, 0.25, 500), (8, 0.25, 200), (16_384, 0.08, 10)])
def test_noise_alone_confirms_nobody(count, noise, runs):
    assert sum(bool(confirmed([1] * count, noise, seed)) for seed in range(runs)) <= runs // 100


def test_being_fast_is_no_fault():
    assert suspects(dict(enumerate([1.0] * 7 + [3.0])), 0.25) == []


def test_a_suspect_that_gives_no_second_reading_is_not_blamed():
    [trial] = second_look({"slow": 1, "fast": 10}, 0.25, lambda keys: {k: 10 for k in keys if k == "fast"})
    assert not trial.confirms(0.25)


def test_trailing_for_a_few_turns_or_by_going_first_is_not_enough():
    passing_spell = iter([0.55] * 8 + [1] * 99)
    [trial] = second_look(
        {"a": 0.5, "b": 1}, 0.4, lambda keys: {k: next(passing_spell) if k == "a" else 1 for k in keys}
    )
    assert not trial.confirms(0.4)
    first_pays = iter([0.5, 1] * 99)
    [trial] = second_look({"a": 0.5, "b": 1}, 0.4, lambda keys: {k: next(first_pays) for k in keys})
    assert not trial.confirms(0.4)


@pytest.mark.parametrize("stalls", [1, 2])
def test_keeping_up_with_a_peer_that_stalled_does_not_clear_a_suspect(stalls):
    peer = iter([0.2] * stalls + [1] * 99)
    [trial] = second_look(
        {"a": 0.25, "b": 1}, 0.25, lambda keys: {k: next(peer) if k == "b" else 0.25 for k in keys}
    )
    assert trial.confirms(0.25)


@pytest.mark.parametrize(("suspect", "peer", "turns"), [(1, 1, 1), (1, 0.2, 1), (0.6, 0.6, 3)])
def test_a_healthy_suspect_is_cleared_in_few_turns(suspect, peer, turns):
    [trial] = second_look({"a": 0.5, "b": 1}, 0.25, lambda keys: {"a": suspect, "b": peer})
    assert (trial.clears(0.25), len(trial.peer_rates)) == (True, turns)


def test_a_slow_peer_is_tried_when_only_a_stall_made_the_healthy_one_the_suspect():
    trials = second_look({"healthy": 0.15, "slow": 0.25}, 0.25, lambda keys: {"healthy": 1, "slow": 0.25})
    assert [trial.suspect for trial in trials if trial.confirms(0.25)] == ["slow"]


def test_a_slow_peer_whose_trial_is_cut_short_is_unresolved():
    rates, answers = {"healthy": 0.15, "slow": 0.25}, iter([{"healthy": 1, "slow": 0.25}] * 4)
    assert unresolved(rates, second_look(rates, 0.25, lambda keys: next(answers, {})), 0.25) == ["slow"]


def test_a_tighter_tolerance_leaves_those_that_were_never_measured_again_unresolved():
    rates = {"slow": 0.3, "somewhat": 0.8, "a": 1, "b": 1}
    trials = second_look(rates, 0.25, lambda keys: {key: rates[key] for key in keys})
    assert unresolved(rates, trials, 0.25) == []
    assert unresolved(rates, trials, 0.1) == ["somewhat"]


def test_a_suspect_that_a_loose_tolerance_cleared_is_unresolved_at_a_tight_one():
    rates = {"suspect": 0.5, "a": 1}
    trials = second_look(rates, 0.4, lambda keys: {key: 0.85 if key == "suspect" else 1 for key in keys})
    assert (unresolved(rates, trials, 0.4), unresolved(rates, trials, 0.1)) == ([], ["suspect"])
