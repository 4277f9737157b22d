"""Room in the cache for texts that take several steps, whose beginnings must stay there meanwhile.

A text books all its tokens, and waits if the bookings would pass the cache's size. One text can always book. A text of
only a few steps must not wait for long ones to end, so it books among others of its kind, beyond the cache's size.
"""

from dataclasses import dataclass, field

from onnxloss.serving.work.queries import Query

FEW_STEPS = 8


@dataclass
class _Room:
    most_tokens: int
    booked: dict[Query, int] = field(default_factory=dict)
    somebody_waits: bool = False  # in this step. Later queries then book nothing, or it could wait for ever.

    def book(self, query: Query, tokens: int) -> bool:
        self.somebody_waits |= bool(self.booked) and sum(self.booked.values()) + tokens > self.most_tokens
        if not self.somebody_waits:
            self.booked[query] = tokens
        return not self.somebody_waits


class Bookings:
    def __init__(self, cache_tokens: int, step_tokens: int) -> None:
        self._for_any, self._for_brief = _Room(cache_tokens), _Room(FEW_STEPS * step_tokens)
        self._of_this_step: set[Query] = set()

    @property
    def queries(self) -> list[Query]:
        return [*self._for_any.booked, *self._for_brief.booked]

    def book(self, query: Query, cost: int) -> bool:
        """`cost` is the work that is left of it. Returns whether it has room now."""
        if query in self._for_any.booked or query in self._for_brief.booked:
            return True
        is_brief = not query.growth and cost <= self._for_brief.most_tokens
        self._of_this_step.add(query)
        return self._for_any.book(query, query.length + query.growth) or (
            is_brief and self._for_brief.book(query, cost)
        )

    def end_step(self, has_failed: bool) -> None:
        """A step that fails books nothing, or a query could come to wait for one that stands behind it."""
        undone = self._of_this_step if has_failed else set()
        for room in (self._for_any, self._for_brief):
            room.booked = {own: tokens for own, tokens in room.booked.items() if not own.is_over and own not in undone}
            room.somebody_waits = False
        self._of_this_step = set()
