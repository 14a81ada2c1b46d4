"""The check that the installed TRL is one that was tested."""

from importlib import metadata

from packaging.specifiers import SpecifierSet

from seqpar._compat.trl import VERSIONS
from seqpar.errors import SeqparError


def require_trl() -> None:
    """Another version may have moved a private name, and would then train wrongly without a sign."""
    try:
        found = metadata.version("trl")
    except metadata.PackageNotFoundError:
        found = None
    if found is None or not SpecifierSet(VERSIONS).contains(found, prereleases=True):
        raise SeqparError(
            f"seqpar.trl needs TRL {VERSIONS}, and {f'{found} is' if found else 'none is'} installed. Install it with: "
            f"pip install 'trl{VERSIONS}'"
        )
