"""The versions of the rules. Whatever is derived names them, and is made again when they change.

`tests/test_rules.py` fails when the output changes and its version does not.
"""

#: From files to events. A new version has every file that still exists read again.
EVENT_RULES = 3
#: From events to spans and their sums. A new version voids report caches, and what a ledger takes
#: as complete.
SPAN_RULES = 3
#: What counts as a secret. A new version drops stored content.
REDACTION_RULES = 3

# Earlier versions that stored data may still be of.

#: The first `EVENT_RULES` that kept no free text as a tool's name.
EVENTS_WITH_CHECKED_TOOLS = 3
#: The `SPAN_RULES` that took no known call out of a summary.
SPANS_WITH_WHOLE_SUMMARIES = 1
#: The first `SPAN_RULES` that took no session's id from a file's name.
SPANS_WITH_OPAQUE_STAND_INS = 3
