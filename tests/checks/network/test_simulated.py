"""The real scheduling and judging, on made-up GPU clusters."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from preflight.reports import table
from tests.support.simulation import TIMED, Simulation

PAIRS = ("network.pairs",)


def problems(report):
    return [(finding.id, finding.status.value, *finding.hosts) for finding in report.problems]


@pytest.mark.parametrize("hosts", [1, 2, 3, 5, 16, 17, 100])
def test_a_healthy_cluster_raises_nothing(hosts):
    report = Simulation(hosts, seed=hosts).run(tp=8)
    assert (problems(report), report.exit_code) == ([], 0)


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.data(), st.integers(3, 40), st.sampled_from([1, 2, 8]))
def test_bad_hosts_are_named_exactly(data, hosts, per_host):
    victims = data.draw(st.sets(st.integers(0, hosts - 1), min_size=1, max_size=max(1, hosts // 3)))
    shares = {host: data.draw(st.sampled_from([0, 0.1, 0.25, 0.4])) for host in sorted(victims)}
    cluster = Simulation(hosts, per_host, seed=hosts, slow_hosts=shares)
    report = cluster.run(only=PAIRS)
    assert report.culprits.hosts == tuple(map(cluster.name, sorted(victims)))
    assert (report.culprits.links, report.exit_code) == ((), 1)


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.data(), st.integers(4, 16), st.sampled_from([0, 0.25]), st.booleans())
def test_a_bad_link_is_told_from_a_bad_host(data, hosts, share, with_bad_host):
    one, other, third = data.draw(st.permutations(range(hosts)))[:3]
    link = min(one, other), max(one, other)
    slow_hosts = {third: 0.2} if with_bad_host else {}
    cluster = Simulation(hosts, 1, seed=one, slow_links={link: share}, slow_hosts=slow_hosts)
    culprits = cluster.run(only=PAIRS).culprits
    assert culprits.links == (tuple(map(cluster.name, link)),)
    assert culprits.hosts == tuple(map(cluster.name, slow_hosts))
    assert len(culprits.exclude) == 1 + with_bad_host


def test_each_of_a_few_bad_links_has_its_own_finding_and_rate():
    cluster = Simulation(6, 1, noise=0, stalls=0, slow_links={(0, 3): 0.1, (1, 3): 0.4})
    slowest, slow = cluster.run(only=PAIRS).problems
    assert "between node0000 and node0003 moves 4.8 GB/s" in slowest.message
    assert "between node0001 and node0003 moves 19.2 GB/s" in slow.message
    assert all("--exclude=node0003 " in finding.fix for finding in (slowest, slow))


@pytest.mark.parametrize("hosts", [3, 4, 9, 64])
def test_a_bad_rail_is_told_from_a_bad_host(hosts):
    report = Simulation(hosts, slow_rails={(1, 5): 0.25}).run(only=PAIRS)
    assert problems(report) == [("network.pairs", "fail", "node0001")]
    assert "on the rail of GPU 5" in report.problems[0].message


@pytest.mark.parametrize(("hosts", "a_switch"), [(12, 4), (256, 16)])
def test_a_slow_switch_is_told_from_many_bad_hosts(hosts, a_switch):
    cluster = Simulation(hosts, 1, hosts_a_switch=a_switch, slow_switches={1: 0.25})
    report = cluster.run(only=PAIRS)
    behind = tuple(map(cluster.name, range(a_switch, 2 * a_switch)))
    assert problems(report) == [("network.pairs", "fail", *behind)]
    assert "switch leaf1" in report.problems[0].message
    assert (report.culprits.hosts, report.culprits.exclude) == ((), behind)


def test_with_two_hosts_it_cannot_tell_which():
    cut = Simulation(2, 1, slow_hosts={1: 0}).run()
    slow = Simulation(2, 1, slow_hosts={1: 0.1}).run("checks.network.pairs.fail_below=20 GB/s", only=PAIRS)
    floor = Simulation(2, 1, slow_hosts={1: 0.1}).run("checks.network.all_reduce.fail_below=20 GB/s")
    for report in (cut, slow, floor):
        [problem] = report.problems
        assert "cannot tell which" in problem.message
        assert (report.exit_code, report.culprits.hosts) == (1, ())


def test_a_cluster_that_is_slow_everywhere_has_no_culprit():
    cluster = Simulation(6, slow_hosts=dict.fromkeys(range(6), 0.1))
    report = cluster.run("checks.network.all_reduce.inter_node.fail_below=200 GB/s")
    assert (problems(report), report.culprits.exclude) == ([("network.all_reduce", "fail")], ())


def test_hosts_that_cannot_reach_anybody_have_no_culprit():
    report = Simulation(8, 1, slow_hosts=dict.fromkeys(range(8), 0)).run()
    assert (problems(report), report.culprits.hosts) == ([("network.pairs", "fail")], ())
    assert report.culprits.exclude == ()


@pytest.mark.parametrize(("share", "status"), [(0.6, "warn"), (0.4, "fail")])
@pytest.mark.parametrize("hosts", [2, 128])
def test_a_confirmed_loss_of_half_is_a_fail(hosts, share, status):
    report = Simulation(hosts, 1, slow_ranks={1: share}).run()
    assert problems(report) == [("compute.straggler", status, "node0001")]
    assert report.culprits.hosts == ("node0001",)


@pytest.mark.parametrize("stalled", [1, 2, 3])
@pytest.mark.parametrize("hosts", [2, 3])
def test_one_stall_of_the_healthy_hosts_does_not_hide_a_straggler(hosts, stalled):
    cluster = Simulation(
        hosts, 1, slow_ranks={1: 0.25}, stalled_matmuls=(stalled,), gpu_name="Unheard-of 9000"
    )
    assert problems(cluster.run()) == [("compute.straggler", "fail", "node0001")]


def test_known_gpus_that_are_all_slow_fall_short_of_their_model():
    slow = {"slow_ranks": dict.fromkeys(range(8), 0.2), "slow_nvlinks": {0: 0.05}}
    known = Simulation(1, **slow).run()
    assert {(id, status) for id, status, *_ in problems(known)} == {
        ("compute.straggler", "fail"),
        ("network.all_reduce", "fail"),
    }
    assert problems(Simulation(1, gpu_name="Unheard-of 9000", **slow).run()) == []


def test_a_host_whose_gpus_are_slow_together_is_named_once():
    report = Simulation(4, slow_nvlinks={2: 0.2}).run(tp=8)
    assert problems(report) == [("network.all_reduce", "fail", "node0002")]


def test_the_odd_bits_out_are_named_and_a_tie_blames_nobody():
    assert Simulation(3, 1, corrupt_ranks=(0,)).run().culprits.hosts == ("node0000",)
    tied = Simulation(2, 1, corrupt_ranks=(0,)).run()
    assert (tied.exit_code, tied.culprits.hosts) == (1, ())


def test_a_large_cluster_takes_few_rounds_and_its_table_stays_short():
    cluster = Simulation(512, slow_hosts={7: 0.2, 300: 0.2}, slow_ranks={99: 0.3})
    report = cluster.run(tp=8, pp=4)
    assert report.culprits.hosts == ("node0007", "node0012", "node0300")
    assert len(table.render(report).splitlines()) < 60
    [covered] = [one.value for one in report.measurements if one.name == "pairs_covered"]
    assert covered < 0.05


def test_spares_take_the_place_of_bad_hosts_while_there_are_enough():
    one_bad = Simulation(5, slow_hosts={0: 0.2}).run(train_nodes=4, only=(*TIMED, "layout"), tp=8, pp=4)
    assert (one_bad.exit_code, one_bad.verdict.value) == (0, "warn")
    assert one_bad.train_hosts == ("node0001", "node0002", "node0003", "node0004")
    two_bad = Simulation(5, slow_hosts={0: 0.2}, slow_ranks={9: 0.2}).run(train_nodes=4)
    assert (two_bad.exit_code, two_bad.train_hosts) == (1, ())


@pytest.mark.parametrize("hosts", [3, 4, 16, 64])
def test_a_host_that_hangs_on_every_rail_is_named_well_within_the_deadline(hosts):
    cluster = Simulation(hosts, slow_hosts={1: 0})
    report = cluster.run()
    assert problems(report) == [("network.pairs", "fail", "node0001")]
    assert "rail" not in report.problems[0].message
    assert cluster.seconds_hung < 200


def test_a_hang_that_the_deadline_leaves_unconfirmed_is_no_pass_and_has_no_culprit():
    report = Simulation(4, slow_hosts={1: 0}, deadline=30).run()
    assert (report.exit_code, report.culprits.exclude) == (1, ())


def test_what_goes_wrong_once_is_still_said():
    assert problems(Simulation(4, 1, wrong_sweeps=(1,)).run())[0][:2] == ("network.pairs", "fail")
    assert problems(Simulation(4, 1, hung_sweeps=(1,)).run())[0][:2] == ("network.pairs", "warn")
    assert problems(Simulation(1, hung_sweeps=(1,)).run()) == [("network.all_reduce", "warn")]


def test_a_group_that_is_slow_twice_is_not_yet_reported():
    assert problems(Simulation(1, slow_sweeps=(1, 2)).run()) == []
    assert problems(Simulation(1, slow_sweeps=(1, 2, 3)).run()) == [("network.all_reduce", "fail")]


def test_a_fault_of_a_spare_does_not_excuse_one_among_the_chosen():
    trial = Simulation(4, 1, slow_hosts={3: 0.2})
    trial.run(train_nodes=3)
    world = trial.sweeps
    report = Simulation(4, 1, slow_hosts={3: 0.2}, hung_sweeps=(world, world + 1)).run(train_nodes=3)
    assert ("network.all_reduce", "fail") in problems(report)
    assert report.exit_code == 1


def test_a_floor_for_the_world_does_not_fail_groups_that_have_one_rail():
    assert problems(Simulation(4).run("checks.network.all_reduce.fail_below=200 GB/s", tp=8, pp=2)) == []


def test_rails_that_differ_on_both_of_two_hosts_only_warn():
    report = Simulation(2, slow_rails={(0, 7): 0.4, (1, 7): 0.4}).run(only=PAIRS)
    assert (report.verdict.value, report.culprits.exclude) == ("warn", ())


def test_a_few_rounds_still_see_every_rail():
    report = Simulation(4, slow_rails={(2, 7): 0.2}).run("checks.network.pairs.most_rounds=4", only=PAIRS)
    assert report.culprits.hosts == ("node0002",)
