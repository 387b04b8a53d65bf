from argparse import ArgumentParser, BooleanOptionalAction, Namespace
from functools import partial

from replay import api
from replay.cli import arguments, console, unattended
from replay.config import Config
from replay.deliver import backends
from replay.deliver.options import SET_ASIDE_CHOICES
from replay.deliver.result import UploadResult
from replay.render.text import name, pairs, plural, whole

_LARGE = (
    "over 1,000 spans, which newer Future AGI cannot open."
    " --traces prompt splits the sessions that are not sent yet"
)


def add_arguments(parser: ArgumentParser) -> None:
    arguments.add_sending(parser)
    arguments.add_destination(parser)
    arguments.add_delivery(parser)
    arguments.add_format(parser, "text", "json")
    add = parser.add_argument
    add("--dry-run", action="store_true", help="send nothing; needs no keys")
    add("--fields", action="store_true", help="a dry run that lists every attribute it would send")
    add("--resend", action="store_true", help="send everything again, doubling summed totals")
    text = "send again, or stop telling of, the spans that earlier runs set aside"
    add("--set-aside", choices=SET_ASIDE_CHOICES, help=text)
    text = "whether to ask the backend what it has; the ledger remembers (default: ask)"
    add("--read-back", action=BooleanOptionalAction, help=text)
    unattended.add_arguments(parser)


def run(args: Namespace) -> int:
    job = unattended.job_of(args)
    if args.dry_run or args.fields:
        return _upload(args, job.config if job else Config(), dry_run=True).exit_code
    return unattended.logged(
        args, job, lambda config: str(backends.configured(args.to, config)), partial(_upload, args)
    )


def _upload(args: Namespace, config: Config, dry_run: bool = False) -> unattended.Outcome:
    if args.resend and not dry_run:
        console.tell(
            "Sending again. On a backend that counts each copy, as Future AGI and Langfuse do,"
            " these spans' tokens and cost will be doubled for good."
        )
    result = api.upload(
        *args.paths,
        dry_run=dry_run,
        list_fields=args.fields,
        resend=args.resend,
        read_back=args.read_back,
        set_aside=args.set_aside,
        **arguments.delivery(args),
        **arguments.options(args, config),
    )
    silent = args.quiet and not result.is_worth_telling
    console.tell_intake(result.intake, silent)
    if not silent:
        print(console.as_json(result.summary()) if args.format == "json" else as_text(result))
    if args.with_content and result.already_there and not (result.sent or args.quiet):
        console.tell("Spans that were sent without content are not sent again with it.")
    if dry_run and not args.destination:
        backend = backends.configured(args.to, config)
        if (variable := backend.project_variable) in backend.missing:
            console.tell(f"{variable} is not set, so this counts as for a new project.")
    console.tell(*result.warnings)
    for problem in result.problems[-console.MAX_LISTED :]:
        console.complain(problem)
    return unattended.Outcome(result.exit_code, result.sent, result.all_problems)


def as_text(result: UploadResult) -> str:
    intake = result.intake
    lines = [
        ("Destination", name(result.destination)),
        (
            "Files",
            f"{intake.files:,} ({intake.files_read:,} read, {intake.files_skipped:,} skipped)",
        ),
        ("Lines skipped", whole(intake.lines_skipped)),
        ("Sessions", whole(result.sessions)),
        ("Would send" if result.dry_run else "Sent", plural(result.sent, "span")),
        ("Already there", whole(result.already_there)),
        ("Held back", whole(result.held_back) + " (not final yet)" * bool(result.held_back)),
        ("Rejected", whole(result.rejected)),
        ("Read back", "yes" if result.read_back else "no (the ledger alone knows what is there)"),
    ]
    rarer = [
        ("Traced live", result.traced_live, "left out; --include-live sends them"),
        ("In doubt", result.in_doubt, "may be there twice, or not yet"),
        ("Set aside", result.set_aside, "twice in doubt; see --set-aside"),
        ("Unchecked", result.unchecked, "waiting for a read that failed"),
        ("Changed", result.changed, "differ from what was sent, and are not sent again"),
        ("Left out", result.rejected_earlier, "rejected in an earlier run; see --set-aside"),
        ("Unsent", result.unsent, "left for the next run"),
        ("Elsewhere", result.elsewhere, "of them are of sessions in another project"),
        ("Large traces", result.large_traces, _LARGE),
        ("Excluded", result.excluded_sessions, "sessions that the config file keeps home"),
    ]
    lines += [(label, f"{count:,} ({meaning})") for label, count, meaning in rarer if count]
    lines += [("Open", name(result.url))] if result.url else []
    if not result.fields:
        return pairs(lines)
    from replay.cli.inspect import fields_table

    return f"{pairs(lines)}\n\n{fields_table(result.fields)}"
