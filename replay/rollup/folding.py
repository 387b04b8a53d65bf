"""Fits a tree into some lines. What costs most is opened first, so that no fold hides much."""

import heapq
import itertools
from bisect import bisect_right
from collections.abc import Iterator
from typing import NamedTuple

from replay.rollup.tree import Node, Totals

#: So few children are not worth a fold.
FEW = 5
#: A session with no more prompts shows each.
MAX_PROMPTS = 30
#: Of each kind: failures, subagents, compactions, cache misses, dear calls and loops.
MAX_NOTABLE = 3


class Line(NamedTuple):
    #: For each level above, whether more lines follow on it.
    guides: tuple[bool, ...]
    #: One, or those that are folded together.
    nodes: list[Node]
    #: Its children have lines of their own.
    is_open: bool

    @property
    def totals(self) -> Totals:
        return Totals.of([node.totals for node in self.nodes])

    @property
    def hides(self) -> bool:
        return len(self.nodes) > 1 or (bool(self.nodes[0].children) and not self.is_open)


def lines(root: Node, most: int | None = None) -> list[Line]:
    """The lines that show a tree: all of them, or folded to about `most`."""
    is_short = most is None or sum(1 for _ in root.walk()) <= most
    cuts = (
        {n: {*range(len(n.children) + 1)} for n in root.walk()}
        if is_short
        else _Folds(root).cuts(most or 0)
    )

    def below(nodes: list[Node], guides: tuple[bool, ...]) -> Iterator[Line]:
        node = nodes[0]
        yield Line(guides, nodes, is_open := len(nodes) == 1 and node in cuts)
        for first, end in itertools.pairwise(sorted(cuts[node]) if is_open else ()):
            yield from below(node.children[first:end], (*guides, end < len(node.children)))

    return list(below([root], ()))


def _weight(node: Node) -> float:
    """How much a node deserves to be shown: its cost.

    Unpriced tokens count as about what a cached one costs.
    """
    return node.totals.cost + node.totals.unpriced_tokens * 1e-7


class _Folds:
    def __init__(self, root: Node) -> None:
        self._root, self._order = root, itertools.count()
        #: For each open node, the places between its children at which a line ends.
        self._cuts: dict[Node, set[int]] = {}
        self._places = {
            child: (node, at) for node in root.walk() for at, child in enumerate(node.children)
        }
        self._queue: list[tuple[float, int, Node, int, int]] = []

    def cuts(self, most: int) -> dict[Node, set[int]]:
        root = self._root
        self._open(root)
        prompts = [node for node in root.children if node.kind == "prompt"]
        for node in (
            *(prompts if len(prompts) <= MAX_PROMPTS else (prompts[0], prompts[-1])),
            *self._notable(),
        ):
            self._show(node)
        for prompt in prompts if len(prompts) <= FEW else ():
            self._open(prompt)
        for node, cuts in self._cuts.items():
            for first, end in itertools.pairwise(sorted(cuts)):
                self._offer(node, first, end)
        most = max(most, self._height() + most // 3)
        while self._queue and self._height() < most:
            self._unfold(*heapq.heappop(self._queue)[2:])
        return self._cuts

    def _height(self) -> int:
        return sum(len(cuts) - 1 for cuts in self._cuts.values())

    def _notable(self) -> Iterator[Node]:
        nodes = [*self._root.walk()][1:]
        loops = self._loops(nodes)
        for some in (
            [n for n in nodes if n.own.errors and n.kind == "turn"],
            [
                n
                for n in nodes
                if n.own.errors and n.kind == "tool" and not self._places[n][0].own.loop_calls
            ],
            [n for n in nodes if n.kind == "side_call" and n.name == "compaction"],
            sorted((n for n in nodes if n.kind == "subagent"), key=_weight, reverse=True),
            sorted((n for n in nodes if n.cache_miss), key=_weight, reverse=True),
            sorted((n for n in nodes if n.own.calls and not n.own.loop_calls), key=_weight)[::-1],
            [parent.children[first - 1] for parent, first, _ in loops if first],
        ):
            yield from some[:MAX_NOTABLE]
        for parent, first, end in loops[:MAX_NOTABLE]:
            self._show(parent)
            self._open(parent).update((first, end))

    def _loops(self, nodes: list[Node]) -> list[tuple[Node, int, int]]:
        """Each run of repeats, the dearest first."""
        found = []
        for node in nodes:
            runs = itertools.groupby(enumerate(node.children), lambda each: each[1].own.loop_calls)
            for places in ([at for at, _ in run] for is_loop, run in runs if is_loop):
                found.append((node, places[0], places[-1] + 1))
        return sorted(found, key=lambda run: -sum(map(_weight, run[0].children[run[1] : run[2]])))

    def _open(self, node: Node) -> set[int]:
        if node not in self._cuts:
            count = len(node.children)
            self._cuts[node] = {*range(count + 1)} if count <= FEW else {0, count}
            for child in node.children if count <= FEW else ():
                self._open_if_turn(child)
        return self._cuts[node]

    def _open_if_turn(self, node: Node) -> None:
        """Opens a turn, which says little without its tools."""
        if node.kind == "turn":
            self._open(node)

    def _show(self, node: Node) -> None:
        self._open_if_turn(node)
        while node in self._places:
            node, at = self._places[node]
            self._open(node).update((at, at + 1))

    def _offer(self, node: Node, first: int, end: int) -> None:
        """Queues a folded run of children for unfolding.

        The turns of a loop are all alike, so they stay one line.
        """
        some = node.children[first:end]
        is_closed = len(some) == 1 and some[0].children and some[0] not in self._cuts
        if is_closed or (len(some) > 1 and not all(each.own.loop_calls for each in some)):
            heapq.heappush(
                self._queue, (-sum(map(_weight, some)), next(self._order), node, first, end)
            )

    def _unfold(self, node: Node, first: int, end: int) -> None:
        """Opens one node, sets a dear one apart, or else halves the cost."""
        known, some = set(self._cuts), node.children[first:end]
        if len(some) == 1:
            self._open(some[0])
        else:
            weights = [*map(_weight, some)]
            dearest, sums = first + weights.index(max(weights)), itertools.accumulate(weights)
            half = first + bisect_right([*sums], sum(weights) / 2)
            is_outlier = max(weights) > 3 * sum(weights) / len(some) or not first < half < end
            cuts = {dearest, dearest + 1} if is_outlier else {half}
            self._cuts[node] |= cuts
            for part in itertools.pairwise(sorted({first, end, *cuts})):
                if part[1] - part[0] == 1:
                    self._open_if_turn(node.children[part[0]])
                self._offer(node, *part)
        for opened in [each for each in self._cuts if each not in known]:
            for part in itertools.pairwise(sorted(self._cuts[opened])):
                self._offer(opened, *part)
