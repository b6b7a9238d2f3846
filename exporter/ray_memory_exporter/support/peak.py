"""The highest value of the last minute, or of another window that ends at the latest value."""


class Peak:
    __slots__ = ("_candidates", "_seconds")

    def __init__(self, seconds: float = 60.0) -> None:
        self._seconds = seconds
        self._candidates: list[tuple[float, int]] = []  # oldest and highest first

    def add(self, now: float, value: int) -> int:
        candidates = self._candidates
        while candidates and candidates[-1][1] <= value:
            candidates.pop()
        candidates.append((now, value))
        while candidates[0][0] < now - self._seconds:
            del candidates[0]
        return candidates[0][1]

    @property
    def value(self) -> int:
        return self._candidates[0][1] if self._candidates else 0
