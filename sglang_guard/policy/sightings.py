"""Whether a worker's requests come from more than one tenant. Behind a gateway with one key for all, they do not."""

from __future__ import annotations

RECENT_REQUESTS = 1000  # only these count, so that one smoke test's request cannot hide a single tenant for ever


class Sightings:
    def __init__(self) -> None:
        self.recent: list[str] = []  # the namespace of the latest request, and of another recent one
        self._in_a_row = 0

    def note(self, namespace: str) -> bool:
        """Returns whether the number of recent namespaces has changed."""
        before = len(self.recent)
        if before and namespace == self.recent[0]:
            self._in_a_row += 1
            if self._in_a_row == RECENT_REQUESTS:
                del self.recent[1:]
        else:
            self.recent, self._in_a_row = [namespace, *self.recent[:1]], 1
        return len(self.recent) != before
