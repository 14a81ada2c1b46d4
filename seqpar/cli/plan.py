"""Find the longest sequence that fits some devices, or the fastest settings for a length, with no GPU or weights."""

import argparse
import json
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

from rich import box
from rich.console import Console
from rich.table import Column, Table

from seqpar.cli.launch import positive
from seqpar.errors import SeqparError
from seqpar.memory.settings import bytes_in
from seqpar.tools.plan.cluster import WITH_OPTIMIZER, Cluster
from seqpar.train.config import Config, read_length

if TYPE_CHECKING:
    from seqpar.tools.plan.search import Option

DEFAULT_NPROC = 1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, known = parser.add_argument, Cluster(1, 0)
    add("model", help="a hub name, a folder, a config.json, a recipe or a run's YAML file")
    add("overrides", nargs="*", default=[], metavar="key=value", help="of the run, such as model.lora.rank=16")
    add("--devices", type=positive, required=True, metavar="N", help="devices in all")
    add("--memory", type=_bytes, required=True, metavar="SIZE", help="of one device, such as 80GiB or 24GB")
    add(
        "--seq-len",
        type=lambda text: positive(str(read_length(text))),
        help="rank the ways to train on this length (default: a run's own)",
    )
    add("--longest", action="store_true", help="find the longest length, even for a run that has one")
    add("--image-share", type=_share, default=0.0, metavar="SHARE", help="of the tokens, that stand for images")
    add("--top", type=positive, default=4, metavar="N", help="choices to show (default: 4)")
    add("--output", type=Path, metavar="FILE", help="write the first choice here, as a run for `seqpar train`")
    add("--json", action="store_true", help="print JSON in place of the tables")
    add("--cpu", action="store_true", help="the devices are CPU processes")
    add("--per-node", type=positive, default=known.per_node, metavar="N", help="devices in a node (default: 8)")
    add(
        "--host-memory", type=_bytes, default=known.host_memory, metavar="SIZE", help="for each device (default: 240GB)"
    )
    add("--reserve", type=_share, default=known.reserve, help="share of the memory to leave free (default: 0.1)")
    add("--tflops", type=_rate, default=known.flops / 1e12, help="in matrix products; all rates scale (default: 400)")
    for name, what in (("node_link", "within a node"), ("network", "between nodes"), ("host_link", "to its host")):
        rate = getattr(known, name) / 1e9
        add(
            f"--{name.replace('_', '-')}",
            type=_rate,
            default=rate,
            metavar="GB/s",
            help=f"{what} (default: {rate:.0f})",
        )


def preflight(args: argparse.Namespace, nproc: int) -> None:
    if nproc > 1:
        raise SeqparError("plan runs in one process and pretends to be the others. Use --devices, not --nproc.")
    if args.longest and args.seq_len:
        raise SeqparError("--longest and --seq-len exclude each other. Keep one.")
    if args.output and (args.output.exists() or not args.output.parent.is_dir()):
        raise SeqparError(f"--output {args.output} cannot be written. Name a new file in a folder that exists.")


def run(args: argparse.Namespace) -> int:
    from seqpar.tools.plan import runs
    from seqpar.tools.plan.fake_job import fake_job
    from seqpar.tools.plan.search import Search

    rates = args.tflops * 1e12, args.node_link * 1e9, args.network * 1e9, args.host_link * 1e9
    cluster = Cluster(args.devices, args.memory, args.per_node, args.host_memory, args.reserve, *rates, args.cpu)
    config, seq_len = runs.starting_run(args.model, args.overrides, on_cpu=args.cpu, with_images=args.image_share > 0)
    seq_len, architecture = None if args.longest else args.seq_len or seq_len, runs.architecture_of(config)
    limit = runs.learned_positions(architecture)
    if seq_len is not None and not 2 <= seq_len <= (limit or seq_len):
        raise SeqparError(f"The length {seq_len} is outside the model's, which is 2 to {limit or 'any'}. Use another.")
    with fake_job(cluster.devices):
        planner = Search(config, architecture, cluster, args.image_share)
        if seq_len is None:
            found = (planner.longest(name, limit) for name in planner.memory_settings()[1:])
            options = [option for option in found if option is not None]
        else:
            options = planner.ranked(seq_len, args.top)
    if not options:
        raise SeqparError(
            f"{config.model.name} does not fit {cluster.devices} x {cluster.memory / 1e9:,.1f} GB "
            + (
                f"at {seq_len:,} tokens. Use --longest to see what does."
                if seq_len
                else "at any length. Add devices, or model.lora.rank=16."
            )
        )
    if args.output:
        runs.write_run(runs.with_positions(options[0].config, architecture), args.output)
    if args.json:
        print(
            json.dumps(
                {"assumed": asdict(cluster), "options": [_as_data(option, config) for option in options]}, indent=2
            )
        )
        return 0
    console = Console(markup=False, highlight=False, emoji=False)
    console.print(
        f"{config.model.name} in {config.train.dtype} on {cluster.devices} x {cluster.memory / 1e9:,.1f} GB",
        soft_wrap=True,
    )
    if seq_len is None:
        for option in options:
            offload = " with offload" * bool(option.config.memory.offload)
            offload += ", of the optimizer too" * (option.choice.memory == WITH_OPTIMIZER)
            console.print(f"Longest sequence{offload}: {option.config.data.seq_len:,}")
    console.print(_table(options))
    for number, option in enumerate(options, 1):
        console.print(f"The layers of choice {number}: {option.layers}", soft_wrap=True)
    forward, backward = (rate / 1e12 for rate in cluster.attention_flops())
    console.print(
        f"These are predictions. Assumed for each device: {cluster.reserve:.0%} of its memory left free, "
        f"{cluster.host_memory / 1e9:g} GB of host memory, {args.tflops:g} TFLOP/s of a peak of "
        f"{cluster.peak_flops / 1e12:.0f}, attention at {forward:.0f} forward and {backward:.0f} backward"
        f"{'' if args.cpu else ' (the published rates of cuDNN)'}, {args.node_link:g} GB/s within a "
        f"node of {cluster.per_node}, {args.network:g} GB/s between nodes and {args.host_link:g} GB/s to the host."
    )
    if planner.tracer.tower is not None:
        console.print(
            "The vision tower is counted from its sizes, and is taken to recompute its blocks if anything does."
        )
    elif hasattr(architecture, "vision_config"):
        console.print("This plan is for text alone. For data with images or videos, pass --image-share, such as 0.9.")
    if config.train.liger:
        console.print("Liger's kernels are counted as transformers' own, which keep as much or more.")
    if planner.clock.recurrences:
        console.print("Recurrences are taken to run in fla's or mamba-ssm's kernels. transformers' own keep far more.")
    if args.output:
        console.print(f"Wrote choice 1 to {args.output}. Check its data.files and output.", soft_wrap=True)
    return 0


def _as_data(option: "Option", config: Config) -> dict[str, object]:
    choice = option.choice
    overrides = option.changes_to(config)
    memory = asdict(option.footprint) | {"total": option.footprint.total}
    return {
        "seq_len": option.config.data.seq_len,
        **asdict(choice),
        "layers": option.layers,
        "bytes": memory,
        **asdict(option.cost),
        "overrides": overrides,
    }


def _table(options: list["Option"]) -> Table:
    def size(count: float) -> str:
        return f"{count / 1e9:,.{1 if count > 1e9 else 3}f}"

    rows = {
        "tokens": lambda o: f"{o.config.data.seq_len:,}",
        "ulysses x ring x dp": lambda o: f"{o.choice.ulysses} x {o.choice.ring} x {o.choice.dp}",
        "engine": lambda o: o.choice.engine,
        "memory settings": lambda o: o.choice.memory,
        "GB per rank": lambda o: size(o.footprint.total),
        "  weights": lambda o: size(o.footprint.weights),
        "  gradients": lambda o: size(o.footprint.gradients),
        "  optimizer": lambda o: size(o.footprint.optimizer),
        "  kept activations": lambda o: size(o.footprint.kept),
        "  working memory": lambda o: size(o.footprint.working),
        "GB on the host": lambda o: size(o.footprint.host),
        "sequences per step": lambda o: str(o.config.train.batch_size),
        "routes": lambda o: ", ".join(o.cost.routes) if o.choice.sp > 1 else "-",
        "GB sent per step": lambda o: size(o.cost.sent),
        "seconds per step": lambda o: f"{o.cost.seconds:,.2f}",
        "tokens per second": lambda o: f"{o.cost.tokens_per_second:,.0f}",
        "MFU": lambda o: f"{o.cost.mfu:.0%}",
    }
    columns = (Column(str(number), justify="right") for number in range(1, len(options) + 1))
    table = Table("choice", *columns, box=box.SIMPLE_HEAD, pad_edge=False)
    for name, cell in rows.items():
        table.add_row(name, *map(cell, options))
    return table


def _bytes(text: str) -> float:
    try:
        return bytes_in(text)
    except SeqparError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _rate(text: str) -> float:
    if not 0 < float(text) < float("inf"):
        raise argparse.ArgumentTypeError(f"{text!r} is not a rate above 0")
    return float(text)


def _share(text: str) -> float:
    if not 0 <= float(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a share from 0 to below 1")
    return float(text)
