"""Memory goes with a session. Its graph is all cycles, and the collector does not know what they weigh."""

import gc

MOST_UNCOLLECTED = 32 << 20
_uncollected = 0


def leave_to_collector(size: int) -> None:
    """Note that only cycles keep this many bytes alive, and collect once that is worth the time."""
    global _uncollected
    _uncollected += size
    if _uncollected > MOST_UNCOLLECTED:
        _uncollected = 0
        gc.collect()
