"""The `seqpar` command: argument parsing and display only."""

import argparse
import os
import sys
from collections.abc import Sequence

from seqpar._runtime.failure import report_failure
from seqpar.cli import bench, check, data, evaluate, plan, train
from seqpar.cli.launch import join_launcher, launch, positive
from seqpar.errors import SeqparError
from seqpar.train.text import printable

_COMMANDS = {"train": train, "data": data, "eval": evaluate, "check": check, "plan": plan, "bench": bench}


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="seqpar", description="Train transformers on sequences split over ranks.")
    # The deepspeed launcher adds this before the subcommand, and also sets LOCAL_RANK.
    parser.add_argument("--local_rank", "--local-rank", help=argparse.SUPPRESS)
    subparsers = parser.add_subparsers(dest="command", required=True)
    for name, command in _COMMANDS.items():
        subparser = subparsers.add_parser(name, help=command.__doc__, description=command.__doc__, allow_abbrev=False)
        subparser.add_argument("--nproc", type=positive, metavar="N", help="start N ranks on this machine")
        command.add_arguments(subparser)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    argv, parser = list(sys.argv[1:] if argv is None else argv), make_parser()
    args, rest = parser.parse_known_args(argv)
    # argparse leaves over the overrides that follow a flag.
    if rest and (not hasattr(args, "overrides") or any(word.startswith("-") for word in rest)):
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    if rest:
        args.overrides += rest
    command = _COMMANDS[args.command]
    try:
        if "WORLD_SIZE" not in os.environ:
            nproc = args.nproc or (1 if getattr(args, "rank_of", None) else command.DEFAULT_NPROC)
            command.preflight(args, nproc)
            if nproc > 1:
                return launch(nproc, argv)
        else:
            join_launcher(args.nproc)
        return command.run(args)
    except SeqparError as error:
        rank = f" (rank {os.environ['RANK']})" if "RANK" in os.environ else ""
        sys.stderr.write(f"seqpar{rank}: {printable(str(error))}\n")
        report_failure(error)
        return 1
    except KeyboardInterrupt as error:
        report_failure(error)
        return 130
