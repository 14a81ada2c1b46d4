"""What a record is read as, before it is tokenised."""

from dataclasses import dataclass

import numpy as np

from seqpar.train.data.messages import Chat

# An image takes as long as so many characters.
_PER_FILE = 2**14


@dataclass
class Passage:
    """A document, or a piece of a long plain one."""

    where: str
    text: str = ""
    learn_from: int | None = None  # for a prompt and its completion: the first character of the completion
    chat: Chat | None = None
    ids: np.ndarray | None = None  # for ready tokens
    targets: np.ndarray | None = None  # of those; None for all
    rejected: "Passage | None" = None  # for a pair, whose chosen side this is
    first: bool = True
    last: bool = True

    @property
    def size(self) -> int:
        """Roughly in characters."""
        chat = sum(len(message["content"]) + 200 for message in self.chat.messages) if self.chat else 0
        chat += _PER_FILE * len(self.chat.media) if self.chat else 0
        return (len(self.text) + chat + (0 if self.ids is None else len(self.ids))) * (2 if self.rejected else 1)
