"""How much of its matrix work a node skipped, for `explain`."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass
class Tally:
    """Multiplications, over all calls so far."""

    asked: int = 0
    skipped: int = 0

    def add(self, rows: int, used: int, per_row: int) -> None:
        self.asked += rows * per_row
        self.skipped += (rows - used) * per_row

    @property
    def flops(self) -> int:
        return 2 * (self.asked - self.skipped)

    def __str__(self) -> str:
        share = self.skipped / max(self.asked, 1)
        return f"{share:.0%} of {2e-9 * self.asked:,.1f} GFLOP so far, in the products that can skip rows"


class Savings(Tally):
    """Of a node that finds which rows other nodes may skip."""

    flops = 0


def total(tallies: Sequence[Tally]) -> Tally:
    return Tally(sum(tally.asked for tally in tallies), sum(tally.skipped for tally in tallies))
