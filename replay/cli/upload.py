from argparse import ArgumentParser, Namespace
from pathlib import Path

from replay import api
from replay.cli import arguments, console
from replay.config import Config
from replay.deliver.account import Account
from replay.errors import ReplayError
from replay.render.text import name, pairs, plural, whole
from replay.schedule import last_run, pinned


def add_arguments(parser: ArgumentParser) -> None:
    arguments.add_sending(parser)
    arguments.add_destination(parser)
    arguments.add_delivery(parser)
    arguments.add_format(parser, "text", "json")
    add = parser.add_argument
    add("--dry-run", action="store_true", help="send nothing; needs no keys")
    add("--fields", action="store_true", help="a dry run that lists every attribute it would send")
    add("--resend", action="store_true", help="send everything again, doubling summed totals")
    add("--quiet", action="store_true", help="print nothing when all went out")
    add("--settings", type=Path, metavar="FILE", help="the variables that `replay schedule` saved")


def run(args: Namespace) -> int:
    config = pinned.restored(args.settings) if args.settings else Config()
    dry_run = args.dry_run or args.fields
    if args.resend and not dry_run:
        console.tell(
            "Sending again. Future AGI's hourly, session and user totals, and Langfuse's costs,"
            " count each copy: these spans' tokens and cost will be doubled there for good."
        )
    try:
        account = api.upload(
            *args.paths,
            to=args.to,
            destination=args.destination,
            dry_run=dry_run,
            list_fields=args.fields,
            settle=args.settle,
            retry_for=args.retry_for,
            resend=args.resend,
            include_live=args.include_live,
            same_account=args.same_account,
            **arguments.options(args, config),
        )
    except ReplayError as error:
        if not dry_run:
            last_run.save(config, error.exit_code, 0, [str(error)])
        raise
    if not dry_run:
        last_run.save(config, account.exit_code, account.sent, account.all_problems)
    silent = args.quiet and not (account.exit_code or account.in_doubt or account.newly_live)
    console.tell_intake(account.intake, silent)
    if not silent:
        print(console.as_json(account.summary()) if args.format == "json" else as_text(account))
    if args.with_content and account.already_there and not (account.sent or args.quiet):
        console.tell("Spans that were sent without content are not sent again with it.")
    if (
        dry_run
        and args.to == "futureagi"
        and not (args.destination or config.get("FI_PROJECT_NAME"))
    ):
        console.tell("FI_PROJECT_NAME is not set, so this counts as for a new project.")
    for problem in account.problems[-console.MAX_LISTED :]:
        console.complain(problem)
    return account.exit_code


def as_text(account: Account) -> str:
    intake = account.intake
    lines = [
        ("Destination", name(account.destination)),
        (
            "Files",
            f"{intake.files:,} ({intake.files_read:,} read, {intake.files_skipped:,} skipped)",
        ),
        ("Lines skipped", whole(intake.lines_skipped)),
        ("Sessions", whole(account.sessions)),
        ("Would send" if account.dry_run else "Sent", plural(account.sent, "span")),
        ("Already there", whole(account.already_there)),
        ("Held back", whole(account.held_back) + " (not final yet)" * bool(account.held_back)),
        ("Rejected", whole(account.rejected)),
    ]
    rarer = [
        ("Traced live", account.traced_live, "left out; --include-live sends them"),
        ("In doubt", account.in_doubt, "sent again, and may now be there twice"),
        ("Unchecked", account.unchecked, "their traces could not be read back first"),
        ("Changed", account.changed, "differ from what was sent, and are not sent again"),
        ("Set aside", account.rejected_earlier, "rejected in an earlier run"),
        ("Unsent", account.unsent, "left for the next run"),
        ("Excluded", account.excluded_sessions, "sessions that the config file keeps home"),
    ]
    lines += [(label, f"{count:,} ({meaning})") for label, count, meaning in rarer if count]
    if not account.fields:
        return pairs(lines)
    from replay.cli.inspect import fields_table

    return f"{pairs(lines)}\n\n{fields_table(account.fields)}"
