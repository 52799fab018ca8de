"""How much of its matrix work a node skipped, for `explain`."""

from collections.abc import Iterable
from dataclasses import dataclass

import onnx_ir as ir


@dataclass
class Tally:
    """Multiplications, over all calls so far."""

    asked: int = 0
    skipped: int = 0

    def add(self, rows: int, used: int, per_row: int) -> None:
        self.asked += rows * per_row
        self.skipped += (rows - used) * per_row

    def __str__(self) -> str:
        share = self.skipped / max(self.asked, 1)
        return f"{share:.0%} of {2e-9 * self.asked:,.1f} GFLOP so far, in the products that can skip rows"


def tally_of(node: ir.Node) -> Tally:
    return node.meta.setdefault("tally", Tally())


def total(nodes: Iterable[ir.Node]) -> Tally:
    tallies = [node.meta["tally"] for node in nodes if "tally" in node.meta]
    return Tally(sum(tally.asked for tally in tallies), sum(tally.skipped for tally in tallies))
