"""Compare a model's loss and gradients on several ranks with those on one."""

import argparse

import torch

from seqpar.cli.launch import positive
from seqpar.errors import SeqparError
from seqpar.mesh import init
from seqpar.tools.check.check import check
from seqpar.train.config_file import load_config

DEFAULT_NPROC = 2


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model",
        help="a hub name, a folder, a config.json, a run's YAML file, a class of diffusers, or FILE.py:FUNCTION",
    )
    parser.add_argument("--seq-len", type=positive, default=32, help="tokens per row (default: 32)")
    parser.add_argument(
        "--shrink",
        action=argparse.BooleanOptionalAction,
        help="use a tiny random copy (default: above 400M parameters)",
    )
    parser.add_argument(
        "--auto",
        nargs="+",
        type=_seq_dim,
        metavar="NAME=DIM",
        help="check auto_parallelize with these seq_dims, such as input_ids=1 labels=1",
    )
    parser.add_argument("--device", help="such as cpu, on a machine with fewer GPUs than ranks")


def preflight(args: argparse.Namespace, nproc: int) -> None:
    if nproc < 2:
        raise SeqparError("check compares several ranks with one, so it needs --nproc 2 or more.")
    _target(args)


def run(args: argparse.Namespace) -> int:
    from transformers.utils.logging import disable_progress_bar

    from seqpar.tools.check.targets import load_target

    disable_progress_bar()
    mesh = init(device=args.device or (None if torch.accelerator.device_count() > 1 else "cpu"))
    model, example, description = load_target(_target(args), args.shrink)
    report = check(model, example, seq_dims=args.auto and dict(args.auto), seq_len=args.seq_len)
    if mesh.sp_rank == 0:
        print(f"{description}, on {mesh.sp_size} ranks against 1\n{report}", flush=True)
    # The launcher ends every rank when the first one fails.
    torch.distributed.barrier()
    return 0 if report else 1


def _target(args: argparse.Namespace) -> str:
    return load_config(args.model).model.name if args.model.endswith((".yaml", ".yml")) else args.model


def _seq_dim(text: str) -> tuple[str, int]:
    name, _, dim = text.partition("=")
    try:
        return name, int(dim)
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} must name an input and its token dim, as in ids=1") from None
