"""Finding text files, and reading them however they were saved."""

import bz2
import codecs
import glob
import gzip
import io
import lzma
import os
import re
import sysconfig
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from seqpar.errors import SeqparError

# UTF-32's little-endian mark begins with UTF-16's.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_COMPRESSED: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_ESCAPED = re.compile("[\udc80-\udcff]")


def kind_of(path: Path) -> str:
    """The suffix that says what a file holds: ".jsonl" for a.JSONL.gz."""
    return (path.with_suffix("") if path.suffix.lower() in _COMPRESSED else path).suffix.lower()


def read_lines(path: Path, longest: int = -1) -> Iterator[str]:
    """Lines that end in \\n, with no byte order mark. One of more than `longest` characters comes in pieces."""
    number = 1
    try:
        with _COMPRESSED.get(path.suffix.lower(), open)(path, "rb") as file:
            head = file.peek(4)
            encoding = next((name for mark, name in _MARKS.items() if head.startswith(mark)), "utf-8-sig")
            # Bad bytes are let through as surrogates, because the decoder runs ahead and cannot tell their line.
            text = io.TextIOWrapper(file, encoding, "surrogateescape" if encoding == "utf-8-sig" else "strict")
            while line := text.readline(longest):
                if "\0" in line:
                    raise SeqparError(
                        f"{path}, line {number}, holds NUL bytes: the file is binary, or UTF-16 with no byte order "
                        "mark. Save it as UTF-8 text."
                    )
                if not line.isascii() and _ESCAPED.search(line):
                    raise SeqparError(f"{path}, line {number}, is not utf-8 text. Save the file as UTF-8.")
                number += line.endswith("\n")
                yield line.removeprefix("\ufeff")
    except UnicodeError:
        raise SeqparError(f"{path} is not {encoding} text after line {number}. Save the file as UTF-8.") from None
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        raise SeqparError(f"{path} cannot be read: {getattr(error, 'strerror', None) or error}.") from None


def read_text(path: Path, max_bytes: int) -> str:
    """A small file of settings, whole."""
    text = io.StringIO()
    for line in read_lines(path, max_bytes + 1):
        text.write(line)
        if text.tell() > max_bytes:
            raise SeqparError(f"{path} is larger than the limit of {max_bytes:,} bytes. Is it the right file?")
    return text.getvalue()


def find_files(patterns: Sequence[str], key: str = "data.files") -> list[Path]:
    """Each file once, in the order of the patterns and then by name."""
    files: list[Path] = []
    for pattern in patterns:
        full = os.path.expanduser(pattern)
        if pattern.startswith("stdlib:"):
            full = os.path.join(glob.escape(sysconfig.get_path("stdlib")), pattern.removeprefix("stdlib:"))
        if os.path.isdir(full):
            raise SeqparError(
                f"{key} names the folder {pattern}. Name its files, such as {os.path.join(pattern, '*.txt')}."
            )
        found = [full] if os.path.isfile(full) else sorted(filter(os.path.isfile, glob.glob(full, recursive=True)))
        if not found:
            raise SeqparError(f"{key} names {pattern}, which matches no file. Relative paths start in {Path.cwd()}.")
        files += [Path(os.path.abspath(name)) for name in found]
    return list(dict.fromkeys(files))
