"""Two Ray nodes, one of which is lost. test_ray runs this in namespaces of its own.

They have no route out, and the end of this process is the end of every other in them.
"""

import asyncio
import os
import secrets
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

from PIL import Image
from ray.util import placement_group_table

from foveal import LLM, AsyncLLM, EngineError, SamplingParams, run_batch
from foveal.options import EngineOptions
from foveal.parallel.launch import launched
from foveal.parallel.rank import Rank
from foveal.worker.devices import choose_device
from support.engines import client_of

HEAD, OTHER = "10.213.0.1", "10.213.0.2"
PARAMS = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True, logprobs=3)


def run(command, *words):
    subprocess.run([*command.split(), *words], check=True, stdout=sys.stderr)


def start_cluster():
    """Returns the process that holds the second node's namespaces."""
    holder = ["sh", "-c", "echo; exec sleep infinity"]
    node = subprocess.Popen(
        ["unshare", "--net", "--pid", "--mount-proc", "--kill-child", *holder],
        stdout=subprocess.PIPE,
    )
    node.stdout.readline()
    first = Path(f"/proc/{node.pid}/task/{node.pid}/children").read_text().strip()
    there = f"nsenter --target {first} --net --pid --mount"
    run(f"ip link add head type veth peer name other netns {first}")
    for enter, name, address in (("", "head", HEAD), (there, "other", OTHER)):
        for command in (
            "link set lo up",
            f"link set {name} up",
            f"addr add {address}/30 dev {name}",
        ):
            run(f"{enter} ip {command}")
    ray = [sys.executable, "-m", "ray.scripts.scripts", "start", "--disable-usage-stats"]
    # A node has room for one rank of two CPUs, and one replica of one.
    ray += ["--num-cpus=3", "--num-gpus=1", "--object-store-memory=80000000"]
    run("", *ray, "--head", "--include-dashboard=false", f"--node-ip-address={HEAD}")
    run(there, *ray, f"--address={HEAD}:6379", f"--node-ip-address={OTHER}")
    return node


def check_that_each_rank_gets_a_gpu():
    """Ray only counts them, so they need not exist. Those ranks load nothing."""
    options = EngineOptions("", data_parallel_size=2, distributed_executor_backend="ray")
    options.device = choose_device(options)
    with launched(Rank, options, None) as executors:
        placements = [executor.call_all(getattr, "placement")[0] for executor in executors]
        assert {
            (placement.host_info.address, placement.hardware.gpu) for placement in placements
        } == {(HEAD, 0), (OTHER, 0)}
        assert [[*group["bundles"].values()] for group in placement_group_table().values()] == [
            [{"CPU": 1, "GPU": 1}]
        ] * 2
    for executor in executors:
        executor.close()


async def finish(engine, prompt, params=PARAMS):
    return [output async for output in engine.generate(prompt, params)][-1].outputs


async def main(folder):
    node = start_cluster()
    check_that_each_rank_gets_a_gpu()
    image = Image.effect_mandelbrot((50, 31), (-2, -1, 1, 1), 30)
    prompt = {"prompt": "A <image> sat", "multi_modal_data": {"image": image}}
    on_ray = {"distributed_executor_backend": "ray", "device": "cpu"}
    job = partial(run_batch, folder, [{"prompt": "A" * n} for n in range(1, 9)], max_tokens=4)
    rows = [
        sorted(job(**how), key=str)
        for how in ({"device": "cpu"}, {"data_parallel_size": 2, **on_ray})
    ]
    assert rows[0] == rows[1] and all("text" in row for row in rows[0])

    ranks = AsyncLLM(folder, tensor_parallel_size=2, num_threads=2, **on_ray)
    replicas = AsyncLLM(folder, data_parallel_size=2, num_threads=1, **on_ray)

    for engine in (ranks, replicas):
        hosts = [
            s for each in client_of(engine).engines for s in each.executor.call_all(Rank.host_info)
        ]
        assert {host_info.address for host_info in hosts} == {HEAD, OTHER}, hosts
    one, two = (
        LLM(folder, device="cpu", tensor_parallel_size=size)
        .generate(prompt, PARAMS, use_tqdm=False)[0]
        .outputs
        for size in (1, 2)
    )
    assert await finish(ranks, prompt) == two  # Gloo gives the bits of shared memory.
    assert await asyncio.gather(*(finish(replicas, prompt) for _ in range(6))) == [one] * 6

    stream = ranks.generate("x", SamplingParams(max_tokens=1000, ignore_eos=True))
    await anext(stream)
    run("ip link set head down")  # As in a power cut, not even a goodbye arrives.
    node.kill()
    start = time.monotonic()
    try:
        async for _ in stream:
            pass
    except EngineError as error:
        print(f"failed after {time.monotonic() - start:.1f} s: {error}")
    while not any(loop.trouble for loop in client_of(replicas).replicas.loops):
        await asyncio.sleep(0.1)
    await replicas.check_health()
    assert await asyncio.gather(*(finish(replicas, prompt) for _ in range(6))) == [one] * 6
    print("a replica went on")


if __name__ == "__main__":
    del os.environ["CUDA_VISIBLE_DEVICES"]  # Ray would offer no GPU that this hides.
    os.environ |= {"RAY_ADDRESS": f"{HEAD}:6379", "RAY_USAGE_STATS_ENABLED": "0"}
    os.environ |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex()}
    asyncio.run(main(sys.argv[1]))
