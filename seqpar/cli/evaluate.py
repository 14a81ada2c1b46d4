"""Measure how models use a long context: their loss by position, and which needles they find."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING, Any

from seqpar.cli.launch import positive
from seqpar.cli.train import Screen
from seqpar.errors import SeqparError
from seqpar.mesh import Mesh, init
from seqpar.train import files
from seqpar.train.config import Eval, read_length
from seqpar.train.context import report
from seqpar.train.context.passages import DEFAULT_TEXT, Passages, text_files, tokens_of_files, tokens_of_rows
from seqpar.train.ranks import from_first, on_first, together
from seqpar.train.text import printable

if TYPE_CHECKING:
    from seqpar.train.context.subjects import Subject

DEFAULT_NPROC = 1
_LONGEST_UNASKED, _SHORTEST_UNASKED = 32768, 128


def _length(text: str) -> int:
    return positive(str(read_length(text)))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, usual = parser.add_argument, Eval()
    add("models", nargs="+", metavar="MODEL", help="a hub name, a model's folder, or a run's folder or YAML file")
    add("--text", nargs="+", metavar="FILE", help="plain text (default: a run's held-out data, or Python's own help)")
    add("--lengths", nargs="+", type=_length, metavar="N", help="such as 4k 16k (default: five, up to the model's own)")
    add("--depths", type=positive, default=usual.depths, metavar="N", help="places for a needle (default: %(default)s)")
    add("--samples", type=positive, default=usual.samples, metavar="N", help="passages (default: %(default)s)")
    add("--dtype", choices=("float32", "bfloat16"), help="default: bfloat16 on a GPU, and float32 on a CPU")
    add("--ring", type=positive, help="ring members (default: only where ranks outnumber heads)")
    add("--output", default=".", metavar="FOLDER", help="for eval.json and eval.png; no file is overwritten")
    add("--trust-remote-code", action="store_true", help="run Python code that comes with a model")


def preflight(args: argparse.Namespace, nproc: int) -> None:
    text_files(args.text or [], "--text")


def run(args: argparse.Namespace) -> int:
    # These take seconds to import, which --help and the launching process need not pay.
    from transformers.utils.logging import disable_progress_bar

    from seqpar.train.context.subjects import Subject

    disable_progress_bar()
    mesh, screen, folder = init(ring=args.ring or "auto"), Screen(), Path(args.output).expanduser()

    def say(text: str) -> None:
        if mesh.sp_rank == 0:
            screen.write(printable(text) + "\n")

    names = dict.fromkeys(args.models)
    subjects = together("finding the models", lambda: [Subject.of(name, args.trust_remote_code) for name in names])
    usual = together("reading the models' configs", lambda: [each.usual_length() for each in subjects])
    longest = min(max(length or _LONGEST_UNASKED for length in usual), _LONGEST_UNASKED)
    lengths = sorted(
        set(args.lengths or [longest >> n for n in range(5) if not n or longest >> n >= _SHORTEST_UNASKED])
    )
    on_first("opening the output", lambda: _make(folder))
    passages = [_passages(each, subjects, args, lengths[-1], say) for each in subjects]
    results = {
        each.name: _measure(each, own, lengths, args, mesh, say) for each, own in zip(subjects, passages, strict=True)
    }
    say(f"\n{report.as_table(results)}\n")

    def write() -> None:
        with files.writing(folder):
            for name, make in (("eval.json", report.as_json), ("eval.png", report.as_picture)):
                files.replace_bytes(path := files.free_name(folder / name), make(results))
                say(f"Wrote {path}")

    on_first("writing the output", write)
    return 0


def _make(folder: Path) -> None:
    if folder.is_file():
        raise SeqparError(f"--output={folder} is a file. Name the folder for eval.json and eval.png.")
    with files.writing(folder):
        folder.mkdir(parents=True, exist_ok=True)


def _passages(
    subject: "Subject", subjects: list["Subject"], args: argparse.Namespace, longest: int, say: Any
) -> Passages:
    """All models get one text: the given one, or else the first run's."""
    from seqpar.train.data.cache import Tokeniser
    from seqpar.train.loading import load_tokenizer

    tokenizer = together("loading the tokenizer", lambda: load_tokenizer(subject.model))
    owner = next((each for each in subjects if each.run is not None), None)
    run = None if owner is None or args.text else owner.run
    if owner is not None and run is not None and not run.eval.text and run.data.has_held_out:
        own = together("loading the tokenizer", lambda: load_tokenizer(run.model))
        if own.get_vocab() != tokenizer.get_vocab():
            raise SeqparError(
                f"{subject.name} has another tokenizer than the held-out data of {owner.name}. Pass --text."
            )
        _, held_out = Tokeniser(run, own, lambda _: None).load()
        assert held_out is not None
        text = tokens_of_rows(held_out)
    else:
        patterns = args.text or (run and run.eval.text) or [DEFAULT_TEXT]
        if patterns == [DEFAULT_TEXT] and subject is subjects[0]:
            say("With no --text, the text is Python's own help, which a model may have seen in training")
        text = tokens_of_files(from_first("finding the text", lambda: text_files(patterns, "--text")), tokenizer)
    return together("reading the text", lambda: Passages(text, tokenizer, longest, args.samples))


def _measure(
    subject: "Subject", passages: Passages, lengths: list[int], args: Any, mesh: Mesh, say: Any
) -> dict[str, Any]:
    import torch

    from seqpar.train.context.measure import measure

    dtype = getattr(torch, args.dtype or ("float32" if mesh.device.type == "cpu" else "bfloat16"))
    say(f"{subject.name} on {mesh.device.type}, over {mesh.sp_size} rank(s)")
    model = together("loading the model", lambda: subject.load(dtype, mesh))
    with torch.no_grad():
        return measure(lambda batch: model(**batch), mesh, passages, lengths, args.depths, say)
