"""A session's tree for the terminal."""

from replay.render.text import duration, fitted, money, name, plural, short, width_of
from replay.rollup.tree import Line, Tree
from replay.selection import Selection

BAR = 14


def waterfall(tree: Tree, lines: list[Line], selection: Selection, width: int | None) -> str:
    began = selection.moment(tree.root.start).strftime("%Y-%m-%d %H:%M %Z")
    title = [f"{tree.agent} session {name(tree.session_id)}", f"{began}  {name(tree.project)}", ""]
    labels = [_guides(line.guides) + name(line.name) for line in lines]
    figures = [
        f" {_bar(line)} {duration(line.milliseconds):>6}"
        f" {short(line.tokens) if line.tokens else '':>7} {cost_of(line):>8} {state_of(line)}"
        for line in lines
    ]
    room = max(map(width_of, labels))
    if width:
        room = min(room, max(20, width - max(map(len, figures))))
    rows = (
        (_guides(line.guides) + fitted(name(line.name), max(4, room - 2 * len(line.guides))) + rest)
        for line, rest in zip(lines, figures, strict=True)
    )
    return "\n".join([*title, *map(str.rstrip, rows)])


def cost_of(line: Line) -> str:
    return money(line.cost) if line.cost else "unpriced" if line.tokens else ""


def state_of(line: Line) -> str:
    return line.state or (plural(line.errors, "error") if line.errors else "")


def _guides(guides: tuple[bool, ...]) -> str:
    above = "".join("│ " if more else "  " for more in guides[:-1])
    return above + ("├ " if guides[-1] else "└ ") if guides else ""


def _bar(line: Line) -> str:
    first = min(int(line.begins * BAR), BAR - 1)
    cells = max(1, round(line.ends * BAR) - first)
    return ("·" * first + "█" * cells).ljust(BAR, "·")
