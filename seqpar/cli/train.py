"""Train a causal language model, with each sequence split over the ranks."""

import argparse
import os
import signal
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO, TYPE_CHECKING, Any, cast

from rich.console import Console
from rich.filesize import decimal
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from seqpar.errors import SeqparError
from seqpar.mesh import check_sizes
from seqpar.parallel.scan import RECURRENCE
from seqpar.tools.plan.advice import advice, is_out_of_memory
from seqpar.train.config_file import load_config, recipes
from seqpar.train.data.sources import all_sources
from seqpar.train.output import Output
from seqpar.train.text import printable

if TYPE_CHECKING:
    from seqpar.train.loop import Run

DEFAULT_NPROC = 1


class Screen:
    """Standard output, for a run that must outlive its terminal or the reader of its pipe."""

    def write(self, text: str) -> None:
        encoding = sys.stdout.encoding or "utf-8"
        try:
            sys.stdout.write(text.encode(encoding, "backslashreplace").decode(encoding))
            sys.stdout.flush()
        except OSError:
            # Python flushes both streams when it exits, and would fail there.
            nowhere, lost = os.open(os.devnull, os.O_WRONLY), os.fstat(1)
            for descriptor in (1, *[2] * os.path.samestat(lost, os.fstat(2))):
                os.dup2(nowhere, descriptor)
            os.close(nowhere)

    def flush(self) -> None:
        """Every write is flushed."""

    def __getattr__(self, name: str) -> Any:
        return getattr(sys.stdout, name)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("config", help=f"a YAML file, or a recipe: {', '.join(recipes())}")
    parser.add_argument("overrides", nargs="*", default=[], metavar="key=value", help="such as train.lr=1e-4")


def preflight(args: argparse.Namespace, nproc: int) -> None:
    """Refuse once, before any rank starts, what every rank would refuse."""
    config = load_config(args.config, args.overrides)
    check_sizes(config.parallel.sp or nproc, config.parallel.ring, nproc, config.parallel.overlap)
    Output(config).earlier()
    all_sources(config.data)


def run(args: argparse.Namespace) -> int:
    # These take seconds to import, which --help and the launching process need not pay.
    from transformers.utils.logging import disable_progress_bar

    from seqpar.train.loop import Run

    config = load_config(args.config, args.overrides)
    console = Console(file=cast(IO[str], Screen()), markup=False, highlight=False, emoji=False, soft_wrap=True)
    disable_progress_bar()
    # DeepSpeed's calls would print this at every step.
    warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated", FutureWarning)
    with Run(config, lambda text: console.print(printable(text))) as job:
        if job.finished:
            job.say(f"This run is finished already; its model is in {job.output.final}")
            return 0
        mesh = job.mesh
        job.say(
            f"{config.model.name} on {mesh.device.type} with {config.parallel.engine}, {mesh.dp_size} group(s) of "
            f"{mesh.sp_size} rank(s) per sequence"
        )
        with _advising(job):
            job.load()
            with _saving_on_signals(job):
                _show_steps(job, console)
    if not job.finished:
        job.say(f"Stopped after step {job.position.step}, which is saved. The same command resumes.")
        return 128 + job.stop_signal
    job.say(f"Saved the model in {job.output.final}")
    return 0


def _show_steps(job: "Run", console: Console) -> None:
    total, live = job.schedule.steps, job.writes and console.is_terminal
    columns = (
        BarColumn(bar_width=None),
        MofNCompleteColumn(),
        TextColumn("{task.description}"),
        TimeRemainingColumn(elapsed_when_finished=True),
    )
    with Progress(
        *columns, console=console, disable=not live, redirect_stdout=False, speed_estimate_period=3600
    ) as progress:
        task = progress.add_task("", total=total, completed=job.position.step)
        told: set[tuple[str, str]] = set()
        for metrics in job.steps():
            status = "loss {loss:.4f}  grad norm {grad_norm:.3f}  {tokens_per_second:,.0f} tokens/s".format(**metrics)
            if "reward_accuracy" in metrics:
                status += f"  prefers the chosen in {metrics['reward_accuracy']:.0%}"
            status += f"  {metrics['peak_memory'] / 2**30:.1f} GiB"
            for kind, name in sorted({(k, n) for k, names in metrics["kernels"].items() for n in names} - told):
                job.say(f"step {metrics['step']}: attention ({kind}) runs on the kernel {name}")
                told.add((kind, name))
            if job.mesh.sp_size > 1:
                status += f"  sent {decimal(metrics['bytes_sent'])}"
                for kind, route in sorted({(k, r) for k, routes in metrics["routes"].items() for r in routes} - told):
                    what = kind if kind == RECURRENCE else f"attention ({kind})"
                    job.say(f"step {metrics['step']}: {what} takes the route {route}")
                    told.add((kind, route))
            progress.update(task, advance=1, description=status)
            if not live:
                left = progress.tasks[task].time_remaining
                clock = f"  {left // 3600:.0f}:{left // 60 % 60:02.0f}:{left % 60:02.0f} left" if left else ""
                job.say(f"step {metrics['step']}/{total}  {status}{clock}")
            if "eval_reward_accuracy" in metrics:
                job.say(
                    "held-out loss {eval_loss:.4f}; prefers the chosen in {eval_reward_accuracy:.0%}".format(**metrics)
                )
            elif "eval_loss" in metrics:
                spans = "  ".join(f"{span}: {loss:.3f}" for span, loss in metrics["eval_loss_by_position"].items())
                job.say(f"held-out loss {metrics['eval_loss']:.4f}; by tokens of context  {spans}")


@contextmanager
def _advising(job: "Run") -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        print("Out of memory. Looking for settings that fit.", file=sys.stderr, flush=True)
        share = job.rows.image_share if "data" in vars(job) else 0  # the data may be what it ran out on
        fix = advice(job.config, job.mesh.device, job.mesh.sp_size * job.mesh.dp_size, share)
        raise SeqparError(f"The run ran out of memory after {job.position.step} step(s). {fix}") from None


@contextmanager
def _saving_on_signals(job: "Run") -> Iterator[None]:
    def ask_to_stop(number: int, frame: object) -> None:
        # Schedulers and launchers both send SIGTERM, so only a second Ctrl-C means impatience.
        if number == job.stop_signal == signal.SIGINT:
            raise KeyboardInterrupt
        first, job.stop_signal = not job.stop_signal, job.stop_signal or number
        if job.writes and first:
            with suppress(OSError):  # the terminal may be gone
                os.write(2, b"Stopping: this step ends and is saved first.\n")

    hang_up = [signal.SIGHUP] * (signal.getsignal(signal.SIGHUP) != signal.SIG_IGN)  # nohup ignores it
    before = {number: signal.signal(number, ask_to_stop) for number in (signal.SIGTERM, signal.SIGINT, *hang_up)}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
