"""Rank 0's work at 1,638 and 16,384 simulated ranks, and a real TCPStore under that many results."""

import argparse
import gc
import multiprocessing
import random
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial

from preflight.checks.core.cluster import ProbeRequest
from preflight.checks.core.evidence import Evidence
from preflight.model.request import Request
from preflight.reports import json as json_format
from preflight.reports import table
from preflight.runner.control.dispatcher import Dispatcher
from preflight.runner.control.messages import Reply, encode
from preflight.runner.control.protocol import Channel
from preflight.runner.control.store import Address, serve
from preflight.runner.launch.variables import StoreEndpoint
from tests.support.full_simulation import FullSimulation, h100_host

SMALL, LARGE = 1638, 16_384


def in_new_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def with_bad_hosts(ranks):
    hosts = -(-ranks // 8)
    bad = random.Random(ranks).sample(range(hosts - 1), 5)
    cluster = FullSimulation(
        hosts,
        ranks=ranks,
        slow_hosts={bad[0]: 0.25, bad[1]: 0.45},
        slow_rails={(bad[2], 3): 0.25},
        slow_ranks={8 * bad[3]: 0.45},
        corrupt_ranks=(8 * bad[4] + 5,),
    )
    # As on rank 0.
    gc.disable()
    with tempfile.TemporaryDirectory() as folder, h100_host(folder):
        began = time.process_time()
        report = cluster.run(tp=2, pp=1)
        lines, size = len(table.render(report).splitlines()), len(json_format.render(report))
        seconds = time.process_time() - began - cluster.seconds_as_ranks
    memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    exact = set(report.culprits.hosts) == set(map(cluster.name, bad))
    print(
        f"{ranks:,} ranks: {seconds:.1f} s of CPU and {memory:.2f} GiB on rank 0, {cluster.exchanges} steps, "
        f"a table of {lines} lines, {size / 1e6:.0f} MB of JSON; exactly the 5 bad hosts named: {exact}"
    )
    return seconds


def alarms_when_healthy(ranks, seed):
    """Returns the ids that warn or fail. The families left out would only judge this machine."""
    gc.collect()
    gc.disable()
    with tempfile.TemporaryDirectory() as folder, h100_host(folder):
        report = FullSimulation(ranks // 8, seed=seed).run(only=("compute", "gpu", "network", "rdma"), tp=8)
    return [finding.id for finding in report.problems]


def answer_as_every_rank(address):
    channel, reply = Channel(address, "bench"), encode(Reply(answer="x" * 2600))
    for rank in range(LARGE):
        channel.reply(channel.receive(rank, 0).step, rank, reply)


def through_a_real_store():
    server = serve(StoreEndpoint(hosts=("127.0.0.1",), port=0, identity="bench"))
    address = Address("127.0.0.1", server.port)
    dispatcher = Dispatcher(Channel(address, "bench"), Evidence(request=Request(), world_size=LARGE), 1e18)
    ranks = multiprocessing.get_context("spawn").Process(target=answer_as_every_rank, args=[address])
    ranks.start()
    began, began_cpu = time.monotonic(), time.thread_time()
    request = ProbeRequest(probe="bench", arguments={}, timeout=1, on_gpu=False)
    answers = dispatcher.exchange("bench", dict.fromkeys(range(LARGE), request))
    print(
        f"a real TCPStore: {len(answers):,} requests out and results of 2.6 KB back in "
        f"{time.monotonic() - began:.1f} s, with one process starting up and answering for every rank; "
        f"{time.thread_time() - began_cpu:.1f} s of CPU on rank 0"
    )
    ranks.join()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--healthy", type=int, default=120, help="how many healthy runs to make")
    parser.add_argument("--ranks", type=int, default=LARGE, help="the size of the healthy runs")
    options = parser.parse_args()
    small, large = (in_new_process(with_bad_hosts, ranks) for ranks in (SMALL, LARGE))
    print(f"ten times the ranks cost {large / small:.1f} times the time (target 12; and under 8 s)")
    through_a_real_store()
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        runs = pool.map(partial(alarms_when_healthy, options.ranks), range(options.healthy))
        alarms = [ids for ids in runs if ids]
    print(f"alarms in {options.healthy} healthy runs of {options.ranks:,} ranks: {len(alarms)}", *alarms)


if __name__ == "__main__":
    main()
