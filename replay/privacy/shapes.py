"""What names and ids look like, and what stands in for one that does not."""

INVALID_TOOL = "invalid_tool_name"
INVALID_MODEL = "invalid_model_name"
INVALID_NAME = "invalid_name"


def _shape(first: str, others: str, longest: int) -> str:
    """Builds the regex of a name: word characters, and the given first and other characters.

    The mark of an earlier redaction counts as one letter.
    """
    mark, letter = r"\[REDACTED\]", "A-Za-z0-9_"
    return rf"^(?:{mark}|[{letter}{first}])(?:{mark}|[{letter}{others}]){{0,{longest - 1}}}$"


NAME = _shape("", r".:@+-", 128)
MODEL = _shape("@~", r".:@+/\[\]=-", 128)
ID = r"^[A-Za-z0-9_][A-Za-z0-9_.:|/+=@#-]*$"
MAX_ID = 1024
