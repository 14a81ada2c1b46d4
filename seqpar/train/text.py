"""Finding text files, and reading them however they were saved."""

import codecs
import glob
import io
import os
import re
import sysconfig
from collections.abc import Iterator, Sequence
from pathlib import Path

from fsspec.compression import compr
from fsspec.utils import infer_compression

from seqpar.errors import SeqparError

# UTF-32's little-endian mark begins with UTF-16's.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_ESCAPED = re.compile("[\udc80-\udcff]")
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """With every character that would steer a terminal spelled out."""
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text)


def read_lines(path: Path, longest: int = -1) -> Iterator[str]:
    """Lines that end in \\n, with no byte order mark. One of more than `longest` characters comes in pieces."""
    number = 1
    try:
        # datasets decompresses through the same table of fsspec's.
        with (
            path.open("rb", buffering=0) as raw,
            io.BufferedReader(compr[infer_compression(path.name)](raw, mode="rb")) as file,
        ):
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
    except SeqparError:
        raise
    except Exception as error:  # each decompressor has a type of its own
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
            full = os.path.join(sysconfig.get_path("stdlib"), pattern.removeprefix("stdlib:"))
        if os.path.isdir(full):
            raise SeqparError(
                f"{key} names the folder {pattern}. Name its files, such as {os.path.join(pattern, '*.txt')}."
            )
        found = [full] if os.path.isfile(full) else _matches(full)
        if not found:
            raise SeqparError(f"{key} names {pattern}, which matches no file. Relative paths start in {Path.cwd()}.")
        files += [Path(os.path.abspath(name)) for name in found]
    return list(dict.fromkeys(files))


def _matches(pattern: str) -> list[str]:
    """Brackets are more often part of a name, as in `data [v2]/*.txt`, than a choice of characters."""
    for reading in dict.fromkeys([pattern.replace("[", "[[]"), _with_real_folders(pattern), pattern]):
        if found := sorted(filter(os.path.isfile, glob.glob(reading, recursive=True))):
            return found
    return []


def _with_real_folders(pattern: str) -> str:
    folder = next(parent for parent in (*Path(pattern).parents, Path()) if os.path.isdir(parent))
    return os.path.join(glob.escape(str(folder)), Path(pattern).relative_to(folder))
