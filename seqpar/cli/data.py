"""Prepare a run's data with no training: print its summary, and samples with their targets marked."""

import argparse

from seqpar.cli import train
from seqpar.errors import SeqparError
from seqpar.train.checkpoints import Position
from seqpar.train.config_file import load_config
from seqpar.train.data.sources import all_sources
from seqpar.train.text import printable

DEFAULT_NPROC = 1
_LONGEST = 400


def _count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 0 up")
    return int(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    train.add_arguments(parser)
    parser.add_argument("--samples", type=_count, default=3, metavar="N", help="documents to show of each data set")
    parser.add_argument("--whole", action="store_true", help="show long stretches of a sample in full")


def preflight(args: argparse.Namespace, nproc: int) -> None:
    if nproc > 1:
        raise SeqparError("`seqpar data` uses every core unasked. Leave --nproc out, or set data.workers.")
    all_sources(load_config(args.config, args.overrides).data)


def run(args: argparse.Namespace) -> int:
    # These take seconds to import, which --help need not pay.
    from seqpar.train.data.cache import Tokeniser
    from seqpar.train.data.samples import samples
    from seqpar.train.loading import load_tokenizer
    from seqpar.train.schedules import Schedule

    config, screen = load_config(args.config, args.overrides), train.Screen()
    tokenizer = load_tokenizer(config.model)

    def say(text: str) -> None:
        screen.write(printable(text) + "\n")

    mix, _ = Tokeniser(config, tokenizer, say).load()
    schedule = Schedule(config.train, mix.count, Position())
    epochs = (schedule.sequences or schedule.steps * config.train.batch_size) / mix.count
    say(f"The run takes {schedule.steps:,} step(s) of {config.train.batch_size:,} sequence(s): {epochs:,.2f} epoch(s)")
    for index, rows in enumerate(mix.sets):
        for heading, *lines in samples(rows, tokenizer, args.samples, 0 if args.whole else _LONGEST):
            say("\n".join([f"\n{f'data.mix.{index}, ' * bool(config.data.mix)}{heading}", *lines]))
    return 0
