"""Compares every engine with one process, then kills runs with SIGKILL and checks that each resumes to that curve.

python dev/trial_kills.py [RUNS]
"""

import itertools
import random
import sys
import tempfile
import time
from pathlib import Path

from transformers.utils.logging import disable_progress_bar
from trial_run import distance, finish, start, steps_logged, write_run

ENGINES = {
    "ddp": ["parallel.engine=ddp"],
    "fsdp": ["parallel.engine=fsdp"],
    **{f"zero{stage}": ["parallel.engine=deepspeed", f"parallel.zero_stage={stage}"] for stage in (1, 2, 3)},
}


def kill_and_resume(run: Path, output: Path, engine: str, resumed_on: int, in_save: bool, chance: random.Random) -> str:
    arguments = run, *ENGINES[engine], "checkpoint.every=2", f"output={output}"
    ranks, step = start(2, *arguments), chance.randint(0, 12)
    while ranks[0].is_alive() and not (output.exists() and steps_logged(output) >= step):
        time.sleep(0.001)
    while in_save and ranks[0].is_alive() and not any(output.glob("**/*.partial")):
        time.sleep(0.0005)
    time.sleep(chance.uniform(0, 0.02 if in_save else 0.2))
    for rank in chance.sample(ranks, 2):
        rank.kill()
    for rank in ranks:
        rank.join()
    left = [path.name for path in output.glob("**/*.partial")]
    moment = f"after step {steps_logged(output)}" + (f", writing {left[0]}" if left else "")
    finish(start(resumed_on, *arguments))
    return moment


def main(runs: str = "20") -> None:
    disable_progress_bar()
    with tempfile.TemporaryDirectory() as name:
        folder, chance = Path(name), random.Random(0)
        run, reference = write_run(folder), folder / "out"
        finish(start(1, run))
        for engine, overrides in ENGINES.items():
            finish(start(4, run, *overrides, "parallel.sp=2", f"output={folder / engine}"))
            print(f"{engine} on 2 x 2 ranks: {distance(folder / engine, reference):.1e} from one process", flush=True)
        for number, engine in zip(range(int(runs)), itertools.cycle(ENGINES), strict=False):
            output, ranks = folder / str(number), 2 if "zero" in engine else (3, 2, 3, 1)[number // 5 % 4]
            moment = kill_and_resume(run, output, engine, ranks, number % 2 == 0, chance)
            gap = distance(output, reference)
            print(f"{engine} killed on 2 ranks {moment}; resumed on {ranks}: {gap:.1e}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
