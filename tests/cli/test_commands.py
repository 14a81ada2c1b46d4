"""The commands as users launch them, in processes of their own."""

import importlib.util
import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

from seqpar.cli import main
from seqpar.train.config_file import load_config
from tests.train.runs import logged, logged_curve, plain_run, slow

ROOT = Path(__file__).parents[2]
PYTHON, TORCHRUN = (
    [sys.executable],
    [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2"],
)
# DeepSpeed looks for ninja on the PATH.
ENVIRONMENT = os.environ | {
    "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
    "PYTHONPATH": str(ROOT),
    "OMP_NUM_THREADS": "1",
    "CUDA_VISIBLE_DEVICES": "",
}


@pytest.fixture(autouse=True)
def signals_reach_the_jobs():
    """Under nohup, or in a shell's background, these are ignored, and a job would inherit that."""
    ignored = [number for number in (signal.SIGHUP, signal.SIGINT) if signal.getsignal(number) == signal.SIG_IGN]
    for number in ignored:
        signal.signal(number, lambda *_: None)
    yield
    for number in ignored:
        signal.signal(number, signal.SIG_IGN)


def run(*command, status=0):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, env=ENVIRONMENT, timeout=300)
    assert result.returncode == status, result.stdout + result.stderr
    return result


def deepspeed_launcher():
    if importlib.util.find_spec("deepspeed") is None:
        pytest.skip("deepspeed is not installed")
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    return [
        *PYTHON,
        "-m",
        "deepspeed.launcher.runner",
        "--num_gpus=2",
        "--master_addr=127.0.0.1",
        f"--master_port={port}",
    ]


@pytest.mark.parametrize("launcher", ["torchrun", "deepspeed", "nproc", "none"])
@pytest.mark.sample(1)
def test_every_launcher_gives_the_same_curve(run_file, launcher):
    start = (
        [*deepspeed_launcher(), "--module"]
        if launcher == "deepspeed"
        else [*(TORCHRUN if launcher == "torchrun" else PYTHON), "-m"]
    )
    result = run(*start, "seqpar", "train", run_file, *["--nproc", "3"] * (launcher == "nproc"), "train.steps=3")
    config = load_config(str(run_file), ["train.steps=3"])
    assert f"of { {'none': 1, 'nproc': 3}.get(launcher, 2) } rank(s)" in result.stdout
    assert result.stdout.count("step 3/3") == 1
    assert result.stdout.count("attention (causal) runs on the kernel sdpa") == 1
    assert logged_curve(config.folder) == pytest.approx(plain_run(config)[0], rel=1e-4)
    assert (config.folder / "final" / "tokenizer.json").exists()


@pytest.mark.skipif(sys.platform != "linux", reason="finds the ranks in /proc")
def test_a_rank_that_dies_ends_the_job_with_a_message(run_file):
    command = [*PYTHON, "-m", "seqpar", "train", "--nproc", "2", str(run_file), "train.steps=100000"]
    with subprocess.Popen(
        command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True, env=ENVIRONMENT
    ) as job:
        try:
            metrics = run_file.parent / "out" / "metrics.jsonl"
            while job.poll() is None and not (metrics.exists() and metrics.stat().st_size):
                time.sleep(0.1)
            os.kill(int(Path(f"/proc/{job.pid}/task/{job.pid}/children").read_text().split()[1]), signal.SIGKILL)
            errors = job.communicate(timeout=60)[1]
        finally:
            job.terminate()
    assert job.returncode == 1
    assert "Rank 1 died of SIGKILL" in errors
    assert "Traceback" not in errors


@pytest.mark.parametrize("number", [signal.SIGTERM, slow(signal.SIGINT), slow(signal.SIGHUP)])
def test_a_signal_saves_the_step_before_the_job_ends(run_file, number):
    command = [*PYTHON, "-m", "seqpar", "train", "--nproc", "2", run_file, "train.steps=9999", "checkpoint.every=null"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, env=ENVIRONMENT) as job:
        try:
            assert any(line.startswith("step 2/") for line in job.stdout)
            job.send_signal(number)
            said = job.communicate(timeout=100)[0]
        finally:
            job.kill()
    steps = len(logged_curve(run_file.parent / "out")) // 2
    assert job.returncode == 128 + number
    assert f"Stopped after step {steps}," in said
    assert "Traceback" not in said
    assert os.listdir(run_file.parent / "out" / "checkpoints") == [f"step-{steps:08}"]


def wait_for_steps(job, metrics, count):
    while not (metrics.exists() and metrics.read_bytes().count(b"\n") >= count):
        assert job.poll() is None
        time.sleep(0.02)


@pytest.mark.parametrize("nproc", ["1", slow("2")])
def test_a_closed_terminal_loses_no_finished_step(run_file, nproc):
    out, (ours, theirs) = run_file.parent / "out", os.openpty()
    command = [
        *PYTHON,
        "-m",
        "seqpar",
        "train",
        "--nproc",
        nproc,
        run_file,
        "train.steps=9999",
        "checkpoint.every=null",
    ]
    with subprocess.Popen(command, stdout=theirs, stderr=theirs, env=ENVIRONMENT | {"TERM": "xterm"}) as job:
        try:
            os.close(theirs)
            wait_for_steps(job, out / "metrics.jsonl", 1)
            os.close(ours)
            wait_for_steps(job, out / "metrics.jsonl", (out / "metrics.jsonl").read_text().count("\n") + 10)
            for _ in range(3):  # the kernel sends it, and so does the shell
                job.send_signal(signal.SIGHUP)
                time.sleep(0.01)
            assert job.wait(timeout=100) in (128 + signal.SIGHUP, -signal.SIGHUP)
        finally:
            job.kill()
    assert os.listdir(out / "checkpoints") == [f"step-{len(logged(out)):08}"]


def test_under_nohup_a_run_goes_on_after_sighup(run_file):
    metrics = run_file.parent / "out" / "metrics.jsonl"
    command = ["nohup", *PYTHON, "-m", "seqpar", "train", "--nproc", "2", run_file, "train.steps=40"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, env=ENVIRONMENT, start_new_session=True) as job:
        try:
            wait_for_steps(job, metrics, 2)
            os.killpg(job.pid, signal.SIGHUP)
            assert job.wait(timeout=200) == 0
        finally:
            job.kill()
    assert len(logged(metrics.parent)) == 40


def test_data_shows_the_summary_and_marked_samples_and_trains_nothing(run_file, tmp_path, capsys):
    (tmp_path / "a.jsonl").write_text(json.dumps({"prompt": "[bold]ask", "response": "tell", "\x1b[2Jid": 1}))
    assert main(["data", str(run_file), f"data.files={tmp_path}/a.jsonl", "--samples", "1"]) == 0
    shown = capsys.readouterr().out
    assert "1 document(s), 14 tokens (5 targets) in 1 sequence(s) of 33, with 57.6% padding" in shown
    assert "\x1b" not in shown
    assert shown.replace(" ", "").endswith("context|[bold]ask\ntarget|tell<end>\n")
    assert os.listdir(tmp_path / "out") == ["tokens"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--nproc", "2", "parallel.sp=3"], "sp=3 does not divide the 2 ranks"),
        (["data.files=[b]old.txt"], "names [b]old.txt"),
        (["data.files=\x1b[2J.txt"], r"names \x1b[2J.txt"),
    ],
)
def test_a_bad_run_gets_one_message_before_any_rank_starts(run_file, capsys, arguments, message):
    assert main(["train", str(run_file), *arguments]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def test_bench_counts_rounds_and_bytes_beside_its_peers(tmp_path):
    trace = tmp_path / "trace.json"
    arguments = "bench", "--shape", "2,32,4,2", "--seconds", "0", "--json", tmp_path / "bench.json", "--trace", trace
    assert "median ms" in run(*PYTHON, "-m", "seqpar", *arguments).stdout
    cases = json.loads((tmp_path / "bench.json").read_text())["cases"]
    suites = [case["case"]["suite"] for case in cases]
    assert suites == ["exchange", "layer", *["masks"] * 2, *["routes"] * 4, "ring", "overlap"]
    names = {event["name"] for event in json.loads(trace.read_text())["traceEvents"]}
    assert any(name.startswith("seqpar::") and name.endswith(".wait") for name in names)
    assert cases.pop(8)["results"]["seqpar"]["rounds"] == 3
    half = 2 * 16 * (4 + 2 + 2 + 4) * 64 * 4
    expected = {
        "seqpar": [4, half, 0],
        "no overlap": [4, half, 0],
        "DeepSpeed": [8, half, half],
        "bare all-to-all": [4, half, 0],
        "one rank": [0, 0, 0],
    }
    for case in cases:
        assert "DeepSpeed" in case["results"] or "pip install" in case["skipped"]["DeepSpeed"]
        for name, result in case["results"].items():
            if name in ("seqpar", "no overlap") and result["route"] not in ("", "ulysses"):
                # With a long document of half the tokens, each rank has whole documents.
                assert result["bytes_to_peers"] in ([0] if case["case"]["long"] else range(1, half))
            else:
                assert [result[key] for key in ("rounds", "bytes_to_peers", "bytes_to_self")] == expected[name]


def test_check_passes_a_runs_model(run_file):
    assert run(*PYTHON, "-m", "seqpar", "check", run_file).stdout.count(" exact ") == 5


def test_check_fails_a_broken_model(tmp_path):
    (tmp_path / "broken.py").write_text(
        "import torch\n"
        "def build():\n"
        "    return torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Softmax(dim=1)), torch.randn(2, 10, 4)\n"
    )
    assert "the output of 1" in run(*PYTHON, "-m", "seqpar", "check", f"{tmp_path}/broken.py:build", status=1).stdout
