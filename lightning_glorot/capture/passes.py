"""Which of a step's forward passes to follow, and which of those count."""

from collections import Counter
from dataclasses import dataclass

from torch import nn

from lightning_glorot._utils.source import call_site

# Of the passes that one place in the user's code makes in a step, so many are followed. A pass that
# goes on from a followed one, as in an unrolled cell, is a part of the same network.
_MOST_FROM_ONE_SITE, _MOST_CONTINUED = 4, 1024
# After this many more, the step is one of many small passes, and we stop following functions too.
_MOST_SKIPPED = 32


@dataclass(eq=False)
class Pass:
    """A call of the model, or of a part, from outside it."""

    module: nn.Module
    site: int
    is_reached: bool = False


class Passes:
    """A pass counts once a backward pass reaches it.

    One that none reaches counts only if its module has no other, as with a frozen backbone.

    Args:
        unused_sites: Where earlier steps began with passes that did not count, such as those that
            choose actions. This object adds to them, and follows no pass from there.

    Attributes:
        is_saturated: Whether what comes until the next followed pass is not worth following.
    """

    def __init__(self, unused_sites: set[int]) -> None:
        self.is_saturated = False
        self._unused_sites, self._followed = unused_sites, list[Pass]()
        self._counts, self._finished_sites = Counter[int](), set[int]()
        self._has_skipped_unused = False

    def begin(self, module: nn.Module, is_continued: bool) -> Pass | None:
        """``None`` for a pass that is not to be followed."""
        site = hash((id(module), call_site()))
        self._counts[site] += 1
        extra = self._counts[site] - (_MOST_CONTINUED if is_continued else _MOST_FROM_ONE_SITE)
        is_unused = site in self._unused_sites
        self._has_skipped_unused |= is_unused
        if is_unused or extra > 0 or site in self._finished_sites:
            self.is_saturated |= extra > _MOST_SKIPPED or site in self._finished_sites
            return None
        self.is_saturated = False
        self._followed.append(Pass(module, site))
        return self._followed[-1]

    def after_backward(self) -> None:
        """Later passes from the same places are those of further batches."""
        self._finished_sites.update(self._counts)

    def dropped(self) -> set[Pass]:
        reached = {one.module for one in self._followed if one.is_reached}
        return {one for one in self._followed if one.module in reached and not one.is_reached}

    def learn(self) -> bool:
        """Returns whether the next step will give a truer picture than this one has."""
        reached = {one.site for one in self._followed if one.is_reached}
        if self._has_skipped_unused and self._finished_sites and not reached:
            self._unused_sites.clear()
            return True
        # The first pass says what the inputs are, and how many examples there are.
        dropped, known = self.dropped(), len(self._unused_sites)
        for one in self._followed:
            if one not in dropped or one.site in reached:
                break
            self._unused_sites.add(one.site)
        return len(self._unused_sites) > known
