"""Runs one job over two network namespaces as two machines, then cuts the link under another. Needs root and `ip`.

python dev/trial_two_nodes.py [key=value ...]
"""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from trial_run import distance, finish, start, steps_logged, write_run

TIMEOUT = 20
NODES = [f"seqpar-{os.getpid()}-{node}" for node in (0, 1)]


def ip(words: str) -> None:
    subprocess.run(["ip", *words.split()], check=True)


@contextmanager
def network() -> Iterator[None]:
    with ExitStack() as cleanup:
        for node in NODES:
            ip(f"netns add {node}")
            cleanup.callback(ip, f"netns delete {node}")
        ip(f"link add wire netns {NODES[0]} type veth peer name wire netns {NODES[1]}")
        for number, node in enumerate(NODES, 1):
            ip(f"-n {node} address add 192.0.2.{number}/24 dev wire")
            ip(f"-n {node} link set wire up")
            ip(f"-n {node} link set lo up")
        yield


@contextmanager
def job(*arguments: object) -> Iterator[list[subprocess.Popen]]:
    torchrun = "-m torch.distributed.run --nnodes 2 --nproc-per-node 1 --master-addr 192.0.2.1".split()
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "wire", "OMP_NUM_THREADS": "1"}
    nodes = []
    try:
        for number, node in enumerate(NODES):
            command = [
                sys.executable,
                *torchrun,
                f"--node-rank={number}",
                "-m",
                "seqpar",
                "train",
                *map(str, arguments),
            ]
            nodes.append(
                subprocess.Popen(["ip", "netns", "exec", node, *command], env=environment, stdout=subprocess.DEVNULL)
            )
        yield nodes
    finally:
        for process in nodes:
            process.kill()
            process.wait()


def main(*overrides: str) -> None:
    with tempfile.TemporaryDirectory() as name, network():
        folder = Path(name)
        run = write_run(folder)
        finish(start(1, run))
        with job(run, *overrides, f"output={folder}/two") as nodes:
            if any(node.wait(300) for node in nodes):
                sys.exit("The job failed.")
        print(f"two nodes: {distance(folder / 'two', folder / 'out'):.1e} from one process", flush=True)

        with job(
            run, *overrides, f"output={folder}/cut", "train.steps=1000000", f"parallel.timeout={TIMEOUT}"
        ) as nodes:
            while steps_logged(folder / "cut") < 5:
                if any(node.poll() is not None for node in nodes):
                    sys.exit("The job failed before the cut.")
                time.sleep(0.1)
            ip(f"-n {NODES[0]} link set wire down")
            cut, ended = time.monotonic(), {}
            while len(ended) < 2 and time.monotonic() < cut + 5 * TIMEOUT:
                for number, node in enumerate(nodes):
                    if node.poll() is not None:
                        ended.setdefault(number, time.monotonic() - cut)
                time.sleep(0.1)
            for number, seconds in sorted(ended.items()):
                print(
                    f"link cut, timeout {TIMEOUT} s: node {number} exited {nodes[number].poll()} after {seconds:.1f} s"
                )
            # A rank notices when the timeout is over, and its launcher then takes a moment to go.
            if len(ended) < 2 or max(ended.values()) > TIMEOUT + 10 or not all(node.poll() for node in nodes):
                sys.exit("A node did not fail in time.")


if __name__ == "__main__":
    main(*sys.argv[1:])
