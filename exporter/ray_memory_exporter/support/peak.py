"""The highest value of the last minute."""

_WINDOW_SECONDS = 60.0


class Peak:
    __slots__ = ("_candidates",)

    def __init__(self) -> None:
        self._candidates: list[tuple[float, int]] = []  # oldest and highest first

    def add(self, now: float, value: int) -> int:
        candidates = self._candidates
        while candidates and candidates[-1][1] <= value:
            candidates.pop()
        candidates.append((now, value))
        while candidates[0][0] < now - _WINDOW_SECONDS:
            del candidates[0]
        return candidates[0][1]

    @property
    def value(self) -> int:
        return self._candidates[0][1]
