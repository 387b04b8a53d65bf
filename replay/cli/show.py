import os
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import TYPE_CHECKING

from replay import api
from replay.cli import arguments, console
from replay.errors import UsageError
from replay.output import check_output, open_output

if TYPE_CHECKING:
    from replay.rollup.reporter import Reporter
    from replay.rollup.tree import Node, Tree

MAX_LINES = 60
_NO_TEXT = {
    "gone": "Its files are gone, so there is no text.",
    "partly gone": "Some of its files are gone, and their text with them.",
    "none": "There is no text: its recording or bundle was made without content.",
}


def add_arguments(parser: ArgumentParser) -> None:
    text = "a unique prefix of its id, `last`, or its file"
    parser.add_argument("session", metavar="SESSION", help=text)
    arguments.add_sources(parser)
    parser.add_argument("--prompt", type=int, metavar="N", help="this prompt alone, in full")
    parser.add_argument("--all", action="store_true", help="fold nothing, however long")
    arguments.add_reading(parser)
    arguments.add_prices(parser)
    arguments.add_format(parser, "text", "json")
    parser.add_argument("-o", "--output", metavar="FILE.html", help="write it as a page instead")


def run(args: Namespace) -> int:
    from replay.render.story import story
    from replay.rollup import folding

    file = (
        args.session
        if "." in os.path.basename(args.session) and os.path.isfile(args.session)
        else None
    )
    beside = file and file.removesuffix(".gz").removesuffix(".jsonl")  # its subagents' folder
    paths = [
        *args.paths,
        *filter(None, [file]),
        *([beside] if beside and os.path.isdir(beside) else []),
    ]
    with_text = args.with_content if args.output else arguments.may_print_text(args)
    if args.output:
        check_output(args.output)
        if not args.output.lower().endswith((".html", ".htm")):
            raise UsageError("show writes a page, whose name ends in .html. For text, use >")
        if args.prompt is not None:
            raise UsageError("a page has the whole session, so --prompt does not go with -o")
    with api.reporting(*paths, **arguments.prices(args), **arguments.options(args)) as reporter:
        code = console.tell_intake(reporter.intake)
        if not reporter.intake.has_sessions:
            return code
        tree = reporter.tree(_session_in(reporter, file) if file else args.session, with_text)
    if args.output:
        _write_page(tree, paths, args)
        return code
    node = tree.root if args.prompt is None else _prompt(tree, args.prompt)
    if args.format == "json":
        facts = {"session": tree.session_id, **tree._asdict(), "root": node.as_data()}
        print(
            console.as_json(
                {key: value for key, value in facts.items() if key not in ("session_id", "rows")}
            )
        )
    else:
        in_full = node is not tree.root
        lines = folding.lines(node, None if args.all or in_full else MAX_LINES)
        console.page(story(tree, lines, reporter.job.selection, console.width(), in_full))
        if any(line.hides for line in lines):
            console.tell("Folded to fit. --prompt N opens one prompt in full, and --all each line.")
        if not with_text:
            console.tell("Off a terminal, text takes --with-content.")
    if tree.no_text:
        console.tell(_NO_TEXT[tree.no_text])
    return code


def _write_page(tree: "Tree", paths: list[str], args: Namespace) -> None:
    from replay.render.page import page
    from replay.rollup.listing import family_of

    # The dates and filters have picked the session, and must not cut it.
    options: api.Options = {**arguments.options(args), "since": None, "until": None, "where": None}
    with api.reporting(*paths, **arguments.prices(args), **options) as reporter:
        job = reporter.job
        if args.with_content and not job.cleared([family_of(job, tree.trace_id)]).issuperset(
            tree.rows["trace_id"]
        ):
            raise UsageError("`exclude` keeps this session's text home: leave out --with-content")
        with open_output(Path(args.output)) as written:
            written.write(page(reporter, tree).encode())


def _session_in(reporter: "Reporter", file: str) -> str:
    """The session that a file holds, or the last active of several."""
    path = os.path.abspath(file)
    sources = (source for source in reporter.job.store.sources() if source.path == path)
    own = {trace for source in sources for trace in source.traces}
    listed = (row["trace_id"] for row in reporter.listing().rows)
    if not (found := next((trace for trace in (*listed, *sorted(own)) if trace in own), None)):
        raise UsageError(f"{file} holds no session")
    return str(found)


def _prompt(tree: "Tree", number: int) -> "Node":
    prompts = {node.number: node for node in tree.root.children if node.kind == "prompt"}
    if number not in prompts:
        raise UsageError(f"there is no prompt {number}: this session has {len(prompts)}")
    return prompts[number]
