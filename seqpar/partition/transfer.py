"""Which tokens pass between ranks so that each has those it wants."""

from bisect import bisect_left
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from seqpar.partition.runs import Runs, common, count, places


class Transfer(NamedTuple):
    """One rank's part, by peer. It is a peer of its own for the tokens that it holds and wants."""

    sent: dict[int, Runs]  # counted along the tokens that it holds
    received: dict[int, Runs]  # counted along those that it wants
    held: int
    wanted: int


def transfer(held: Sequence[Runs], wanted: Sequence[Runs], rank: int) -> Transfer:
    sent = {peer: places(held[rank], found) for peer, runs in enumerate(wanted) if (found := common(held[rank], runs))}
    got = {peer: places(wanted[rank], found) for peer, runs in enumerate(held) if (found := common(wanted[rank], runs))}
    return Transfer(sent, got, count(held[rank]), count(wanted[rank]))


def crossing(held: Sequence[Runs], wanted: Sequence[Runs]) -> list[tuple[int, int]]:
    """The tokens that each rank sends to others, and gets from them. No pair of ranks is visited."""
    starts, stops = (sorted(getattr(run, end) for runs in wanted for run in runs) for end in ("start", "stop"))
    start_sums, stop_sums = (list(accumulate(edges, initial=0)) for edges in (starts, stops))

    def wanted_before(token: int) -> int:
        begun, ended = bisect_left(starts, token), bisect_left(stops, token)
        return (begun - ended) * token - start_sums[begun] + stop_sums[ended]

    result = []
    for own, wish in zip(held, wanted, strict=True):
        at_home = count(common(own, wish))
        asked = sum(wanted_before(run.stop) - wanted_before(run.start) for run in own)
        result.append((asked - at_home, count(wish) - at_home))
    return result
