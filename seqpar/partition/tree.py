"""One row's documents where some continue others. A token's path is its ancestors' tokens, and then its own."""

from collections.abc import Sequence

from seqpar.partition.runs import Runs, count, joined
from seqpar.partition.spans import spans

NO_PARENT = -1


class Tree:
    """The documents stand depth first. A branch is as many of them as continue each other where they stand."""

    def __init__(self, lengths: Sequence[int], parents: Sequence[int]) -> None:
        self.documents = spans(lengths)
        self.before: list[Runs] = []  # for each document, the tokens of its ancestors
        for parent in parents:
            self.before.append(() if parent == NO_PARENT else joined((*self.before[parent], self.documents[parent])))
        paths = [joined((*before, own)) for before, own in zip(self.before, self.documents, strict=True) if own]
        # The path of each branch's last token. Its last run is the branch itself.
        self.paths = list({path[-1].start: path for path in paths}.values())
        self.forks = {before[-1].stop for before in self.before if before}  # the ends of the documents that go on

    @property
    def branches(self) -> tuple[int, ...]:
        """Return the length of each branch."""
        return tuple(len(path[-1]) for path in self.paths)

    @property
    def depths(self) -> tuple[int, ...]:
        """Return how many tokens stand before each document on its path."""
        return tuple(map(count, self.before))

    @property
    def families(self) -> list[range]:
        """Return the tokens of each document that has no parent, together with those of its descendants."""
        return list(map(range, *zip(*{path[0].start: path[-1].stop for path in self.paths}.items(), strict=True)))
