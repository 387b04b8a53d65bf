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
