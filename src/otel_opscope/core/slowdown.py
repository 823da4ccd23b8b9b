"""Tells when one kind of step has become slower than usual, and has stayed so."""

import math
from collections import deque

# Steps are judged in spells of at least so much of their time, and so many of them.
_SPELL_NS, _SPELL_STEPS = 0.5e9, 3
_USUAL_SPELLS = 15
# Healthy runs drift by nearly 10%.
_SLOW_FACTOR, _RECOVERED_FACTOR = 1.2, 1.1
_SPELLS_TO_BE_SURE = 2
_BECOMES_USUAL_NS = 120e9


class Slowdown:
    """Compares each short spell of one kind's steps with the median of recent healthy spells.

    A slowdown that lasts for two minutes becomes the usual speed. Time between steps is not
    watched, since no brick could explain it.
    """

    def __init__(self) -> None:
        self.usual_ns = math.inf
        self._means_ns: deque[float] = deque(maxlen=_USUAL_SPELLS)
        """The mean step of each of the latest spells that were not slow. Their median is usual."""
        self._spell_ns = self._slow_ns = 0.0
        self._spell_steps = self._slow_spells = 0

    @property
    def is_on(self) -> bool:
        return self._slow_spells >= _SPELLS_TO_BE_SURE

    def add(self, ns: float, steps: int) -> bool:
        """Takes some steps and their total time. True if they make a slowdown sure."""
        self._spell_ns, self._spell_steps = self._spell_ns + ns, self._spell_steps + steps
        if self._spell_ns < _SPELL_NS or self._spell_steps < _SPELL_STEPS:
            return False
        mean_ns = self._spell_ns / self._spell_steps
        if self._slow_ns > _BECOMES_USUAL_NS:
            self._means_ns.clear()
        factor = _RECOVERED_FACTOR if self.is_on else _SLOW_FACTOR
        if self._means_ns and mean_ns > factor * self.usual_ns:
            self._slow_spells, self._slow_ns = self._slow_spells + 1, self._slow_ns + self._spell_ns
        else:
            self._slow_spells, self._slow_ns = 0, 0.0
            self._means_ns.append(mean_ns)
            self.usual_ns = sorted(self._means_ns)[(len(self._means_ns) - 1) // 2]
        self._spell_ns, self._spell_steps = 0.0, 0
        return self._slow_spells == _SPELLS_TO_BE_SURE
