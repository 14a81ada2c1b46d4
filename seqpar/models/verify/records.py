"""What the verifier writes down: the steps of a trace, and what following them has found."""

from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import torch

from seqpar.models.placement import Placement, Placements
from seqpar.models.rules import Operation


class TracedTensor(NamedTuple):
    """A tensor in a step. Those that the trace did not make, such as weights, have the number -1."""

    number: int
    shape: tuple[int, ...]
    dtype: torch.dtype


class Step(NamedTuple):
    op: Any  # an operator, or a word for something else
    args: tuple
    kwargs: dict
    operands: list[TracedTensor]
    results: list[TracedTensor]
    module: str
    line: str
    note: Any = None

    def operation(self) -> Operation:
        shapes, dtypes = [x.shape for x in self.operands], [x.dtype for x in self.operands]
        return Operation(self.op, self.args, self.kwargs, shapes, dtypes, self.results[0].shape)


class Savings(NamedTuple):
    """The modules of a layer, by their names in it, whose work one stage can leave out."""

    idle: frozenset[str] = frozenset()  # The stage needs none of their results.
    unread: frozenset[str] = frozenset()  # Its backward pass reads none of their matrix products.


class Line(NamedTuple):
    """Bytes that grow with the length of a row."""

    fixed: float = 0.0
    per_token: float = 0.0

    def at(self, tokens: int) -> float:
        return self.fixed + self.per_token * tokens


class Keeps(NamedTuple):
    """What a call keeps for backward."""

    everything: Line = Line()  # beside its arguments and what attention keeps
    attention_inputs: Line = Line()
    attention_outputs: Line = Line()
    largest: Line = Line()  # of the tensors that it makes for its tokens


@dataclass
class Trace:
    steps: list[Step] = field(default_factory=list)
    error: Exception | None = None
    failed_in: str = ""
    result: Any = None  # with tensors that have no values
    escaped: list[int] = field(default_factory=list)  # the tensors that outlived the call
    written: list[Any] = field(default_factory=list)  # the numbers that it left behind
    options: list[int] = field(default_factory=list)  # for each value that it read, how many could be made up
    reads_numbers: bool = False  # from tensors that are not random
    looked_at_length: bool = False
    attends_in_checkpoint: bool = False
    drops_attention: bool = False
    draws_on_host: bool = False
    draws_when_gathered: bool = False
    draws_when_trusted: bool = False
    bytes_made: dict[str, int] = field(default_factory=dict)  # by module
    attends: set[str] = field(default_factory=set)
    mixes: set[tuple[str, str]] = field(default_factory=set)  # the modules that call halo or scan, and for what
    views: dict[int, int] = field(default_factory=dict)  # for each view, the tensor whose memory it shares
    sizes: dict[int, int] = field(default_factory=dict)  # the bytes of each tensor that it made and that is no view
    learned_inputs: list[int] = field(default_factory=list)
    returned: dict[str, list[int]] = field(default_factory=dict)  # the tensors that each module returned
    saved: set[int] = field(default_factory=set)  # the memory that autograd saved
    unseen_bytes: int = 0  # an estimate of what is saved in work that the trace did not enter
    # These two come from the steps, and outlive them.
    savings: tuple[Savings, ...] = ()
    keeps: Keeps = field(default_factory=Keeps)

    def memory_of(self, number: int) -> int:
        return self.views.get(number, number)


class Fault(NamedTuple):
    """Why a module cannot run on a shard."""

    module: str
    kind: Literal["mixes", "length", "unknown", "dims"]  # "dims": the guess at the token dims may be wrong
    reason: str
    matters: bool = False  # it reaches the call's result, rather than only a log or a cache


class Unsafe(Exception):
    pass


@dataclass
class Findings:
    outputs: Placements = ()
    # The tokens of the arguments and results of each gathered module.
    boundaries: dict[str, tuple[Placements, Placements]] = field(default_factory=dict)
    token_draws: set[Any] = field(default_factory=set)  # the functions that draw numbers for each token
    sample_draws: set[tuple] = field(default_factory=set)  # the calls that draw for a whole sample
    positions: set[str] = field(default_factory=set)  # the lines at which it numbers its tokens
    changed_inputs: set[int] = field(default_factory=set)
    masks_attention: bool = False  # attention gets a tensor besides q, k, v and weights
    # Only in a wrapped module:
    has_margins: bool = False
    has_bare_halo: bool = False  # one with no apply=
    calls_flex: bool = False
    calls_seqpar: bool = False
    may_be_a_prompt: bool = False  # attention's keys are taken for split tokens, and come from another argument
    shared: set[tuple[int, int]] = field(default_factory=set)  # the margins of attention's keys
    shared_dropout: set[Placement] = field(default_factory=set)
    whole_keys: set[int] = field(default_factory=set)  # the lengths of keys that hold no tokens of a rank's own
