"""Tables as plain text."""

from collections.abc import Sequence


def align_columns(table: Sequence[Sequence[str]]) -> list[str]:
    """One line for each list of cells, with every column as wide as its widest cell."""
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return ["  ".join(map(str.ljust, cells, widths)).rstrip() for cells in table]
