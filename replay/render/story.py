"""A session for the terminal: what was asked, done and answered, beside its time and cost."""

import json
import re
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress

from replay.render import text
from replay.render.text import duration, fitted, name, plural, short, width_of
from replay.rollup.folding import Line
from replay.rollup.tree import Totals, Tree
from replay.selection import Selection

#: For a pipe.
PLAIN_WIDTH = 120
#: Of a prompt, an answer or an error, unless it is shown in full.
MAX_QUOTED_LINES = 2
_LEVELS = "▁▂▃▄▅▆▇█"
#: The arguments that say most about a tool's call.
_TELLING = ("command", "path", "file_path", "pattern", "query", "url", "task", "prompt", "code")
_ERROR_LINE = re.compile(
    r"error|fail|fatal|exception|not found|no such|denied|cannot|could not|exited with", re.I
)


def story(
    tree: Tree, lines: list[Line], selection: Selection, width: int | None, in_full: bool = False
) -> str:
    """A session as text: its heading, and then these lines. `in_full` cuts no text."""
    width = width or PLAIN_WIDTH
    return "\n".join(
        [*_heading(tree, selection, width), "", *_Body(lines, selection, width, in_full).rows()]
    )


def _heading(tree: Tree, selection: Selection, width: int) -> Iterator[str]:
    root, totals = tree.root, tree.root.totals
    if tree.title:
        yield text.cut(text.one_line(tree.title), width)
    yield f"{tree.agent} session {name(tree.session_id)}"
    began = f"{selection.moment(root.start):%F %R %Z}"
    yield (
        f"{began}  {fitted(name(tree.project), width - len(began) - 2)}".rstrip()
        if tree.project
        else began
    )
    prompts = [node for node in root.children if node.kind == "prompt"]
    counts = [plural(len(prompts), "prompt"), plural(totals.calls, "call"), *marks(totals)]
    yield from text.wrapped(
        ", ".join(
            [*counts, f"{short(totals.tokens)} tokens", cost_of(totals, text.money) or "$0.00"]
        ),
        width,
    )
    sizes = [
        turn.context
        for prompt in prompts
        for turn in prompt.children
        if turn.kind == "turn" and turn.context
    ]
    if len(sizes) > 1:
        told = f" {short(sizes[0])} to {short(sizes[-1])}, at most {short(max(sizes))}"
        yield f"Context {_sparkline(sizes, width - len(told) - 8)}{told}"


def _sparkline(values: list[int], room: int) -> str:
    cells = max(min(room, len(values)), 1)
    edges = [len(values) * cell // cells for cell in range(cells + 1)]
    highs = (max(values[edges[cell] : edges[cell + 1]]) for cell in range(cells))
    return "".join(_LEVELS[(high * len(_LEVELS) - 1) // max(values)] for high in highs)


def marks(totals: Totals) -> list[str]:
    misses = totals.cache_misses
    return [
        *[plural(totals.errors, "error")] * bool(totals.errors),
        *[f"{misses:,} cache miss{'es' * (misses != 1)}"] * bool(misses),
        *[f"{totals.loop_calls:,} in loops"] * bool(totals.loop_calls),
    ]


def cost_of(totals: Totals, money: Callable[[float], str]) -> str:
    if not totals.cost:
        return "unpriced" * bool(totals.unpriced_tokens)
    return money(totals.cost) + "+" * bool(totals.unpriced_tokens)


def label(line: Line) -> str:
    first, last = line.nodes[0], line.nodes[-1]
    if len(line.nodes) == 1:
        if first.kind in ("tool", "side_call"):
            return name(first.name)
        return (
            f"{first.kind} {first.number or name(first.name)}"
            if first.kind != "session"
            else "session"
        )
    numbered = [node for node in line.nodes if node.number]
    if len(numbered) > 1:
        first, last = numbered[0], numbered[-1]
        return f"… {first.kind}s {first.number}-{last.number}"
    return f"… {_counted(Counter(node.kind.replace('_', ' ') for node in line.nodes))}"


def flags(line: Line) -> list[str]:
    """What went wrong on this line, or in what it hides."""
    node = line.nodes[0]
    if len(line.nodes) > 1 and all(each.own.loop_calls for each in line.nodes):
        return ["loop", *marks(line.totals._replace(loop_calls=0))]
    if line.hides:
        compactions = sum(
            n.name == "compaction"
            for top in line.nodes
            for n in top.walk()
            if n.kind == "side_call"
        )
        return [
            *[node.state] * bool(node.state and len(line.nodes) == 1),
            *marks(line.totals),
            *[plural(compactions, "compaction")] * bool(compactions),
        ]
    state = (
        f"{node.state}: {node.error_kind}"
        if node.error_kind and node.state == "failed"
        else node.state
    )
    miss = node.cache_miss and f"cache miss: {node.cache_miss}"
    return [flag.replace("_", " ") for flag in (state, miss, "loop" * node.own.loop_calls) if flag]


def _counted(kinds: Counter[str]) -> str:
    return ", ".join(plural(count, kind) for kind, count in kinds.most_common())


def tool_summary(arguments: str) -> str:
    """A tool's command or file, from its arguments.

    They are searched and not parsed, as arguments that were cut are JSON no more.
    """
    found = dict(re.findall(r'"(\w+)"\s*:\s*"((?:[^"\\]|\\.)*)', arguments)[::-1])
    for key in (key for key in _TELLING if key in found):
        with suppress(ValueError):
            return str(json.loads(f'"{found[key]}"'))
    return arguments


def why_failed(result: str) -> str:
    """A failed tool's result, from the first line that speaks of an error.

    A command's output may have much before it.
    """
    rows = result.strip().splitlines()
    first = next((at for at, row in enumerate(rows) if _ERROR_LINE.search(row)), 0)
    return "\n".join(rows[first:])


def _margin_of(line: str, most: int) -> str:
    line = line.expandtabs(4)
    return " " * min(len(line) - len(line.lstrip(" ")), most)


class _Body:
    def __init__(self, lines: list[Line], selection: Selection, width: int, in_full: bool) -> None:
        self._lines, self._selection, self._width, self._in_full = lines, selection, width, in_full
        self._money = text.money_for([line.totals.cost for line in lines], fine_below=10)
        self._figures = [self._figures_of(line) for line in lines]
        self._sizes = [
            max(map(len, column))
            for column in zip(("Time", "Context", "Cost"), *self._figures, strict=True)
        ]
        self._room = width - sum(self._sizes) - len(self._sizes)
        self._model: str | None = None

    def rows(self) -> Iterator[str]:
        yield self._row("", ("Time", "Context", "Cost"))
        answers: list[tuple[int, str, str]] = []
        for line, figures in zip(self._lines, self._figures, strict=True):
            while answers and answers[-1][0] >= len(line.guides):
                yield from self._quoted(*answers.pop()[1:], "=")
            if line.nodes[0].kind != "session":
                yield from [""] * (len(line.guides) == 1 and bool(line.nodes[0].input))
                yield from self._described(line, figures, answers)
        while answers:
            yield from self._quoted(*answers.pop()[1:], "=")

    def _described(
        self, line: Line, figures: tuple[str, ...], answers: list[tuple[int, str, str]]
    ) -> Iterator[str]:
        node, guides = line.nodes[0], line.guides[self._lines[0].nodes[0].kind == "session" :]
        above = "".join("│ " if more else "  " for more in guides)
        own = above[:-2] + ("├ " if guides[-1] else "└ ") if guides else ""
        head = own + label(line) + "".join(f" [{flag}]" for flag in flags(line))
        head += self._model_if_new(line)
        detail = self._detail(line)
        whole = f"{head}  {text.one_line(detail)}"
        is_apart = self._in_full and width_of(whole) > self._room
        yield self._row(head if is_apart else whole, figures)
        inside = above + ("│ " if line.is_open and node.children else "  ")
        if len(line.nodes) > 1:
            return
        if is_apart:
            yield from self._quoted(inside, detail, " ")
        if node.kind == "prompt":
            yield from self._quoted(inside, node.input, ">")
            answers += [(len(line.guides), above + "  ", node.output)] if node.output else []
        elif node.state == "failed":
            reason = node.error if node.kind != "tool" else node.output
            yield from self._quoted(
                inside, reason if self._in_full else why_failed(reason or ""), "!"
            )

    def _model_if_new(self, line: Line) -> str:
        node = line.nodes[0]
        if node.kind != "turn" or len(line.nodes) > 1:
            return ""
        is_new, self._model = node.model != self._model or node.state == "failed", node.model
        return f"  chat {name(node.model)}" * is_new

    def _detail(self, line: Line) -> str:
        node = line.nodes[0]
        if line.hides and (node.kind != "prompt" or len(line.nodes) > 1):
            tools = Counter(
                n.name or "" for top in line.nodes for n in top.walk() if n.kind == "tool"
            )
            return ", ".join(f"{count} {tool}" for tool, count in tools.most_common(4))
        if node.kind == "prompt":
            return (
                f"{self._selection.moment(node.start):%R}"
                + f", {_counted(Counter(n.kind for n in node.children if n.kind == 'turn'))}"
                * line.hides
            )
        if node.kind == "tool":
            return tool_summary(node.input or "")
        if node.kind == "side_call":
            return node.model or ("" if node.own.calls else "(unmetered)")
        # A last reply is its prompt's answer.
        return f"“{node.output}”" if node.output and node.children else ""

    def _figures_of(self, line: Line) -> tuple[str, ...]:
        """The figures that stand beside a line.

        A turn's time and cost include its tools'. The context is the last call's.
        """
        first, totals = line.nodes[0], line.totals
        turns = line.nodes if first.kind != "prompt" else line.nodes[-1].children
        sizes = [
            node.context
            for node in turns
            if node.context and (node.kind == "turn" or node is first)
        ]
        took = sum(max(each.end for each in node.walk()) - node.start for node in line.nodes)
        if first.kind == "session":
            return "", "", ""
        return (
            duration(took),
            text.in_units(sizes[-1], 1e3, "k") if sizes else "",
            cost_of(totals, self._money),
        )

    def _row(self, left: str, figures: tuple[str, ...]) -> str:
        right = " ".join(
            figure.rjust(size) for figure, size in zip(figures, self._sizes, strict=True)
        )
        return f"{fitted(text.cut(left.rstrip(), self._room), self._room)} {right}".rstrip()

    def _quoted(self, indent: str, said: str | None, mark: str) -> Iterator[str]:
        room = max(self._width - len(indent) - 2, 20)
        paragraphs = (
            (said or "").strip().split("\n") if self._in_full else [(said or "")[: 3 * room]]
        )
        rows = [
            margin + row
            for each in paragraphs
            for margin in [_margin_of(each, room // 2) * self._in_full]
            for row in text.wrapped(text.one_line(each), room - len(margin))
        ]
        if not self._in_full and len(rows) > MAX_QUOTED_LINES:
            rows[MAX_QUOTED_LINES - 1 :] = [text.cut(" ".join(rows[MAX_QUOTED_LINES - 1 :]), room)]
        for at, row in enumerate(rows):
            yield f"{indent}{' ' if at else mark} {row}"
