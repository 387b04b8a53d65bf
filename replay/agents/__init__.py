"""How Pi and omp differ, as data. Their span attributes are in `otlp/attributes.py`."""

from typing import NamedTuple


class Agent(NamedTuple):
    name: str
    service: str
    #: Where the recorder goes, below the agent's own folder or below `project_folder`.
    recorder_folder: str
    #: Every folder there that the agent loads extensions from.
    extension_folders: tuple[str, ...]
    project_folder: str
    #: It loads nothing from there until the user has trusted the project.
    asks_for_trust: bool
    #: A key that the agent adds to tool arguments, and that no tool receives.
    intent_argument: str | None
    #: A subagent's file is named by an id that means something to the user.
    names_subagents: bool
    #: A tool whose call ends the agent's work.
    closing_tool: str | None
    #: A user message that finds the agent at work joins the open prompt.
    input_joins_busy_prompt: bool
    #: A reply that nothing asked for opens a prompt, unless it is a retry.
    bare_reply_opens_prompt: bool
    #: User entries are written so late that the message's own time is the better start.
    writes_input_late: bool
    #: Future AGI's live extension derives its trace ids as we do, so reading back finds its spans.
    shares_live_trace_ids: bool


PI = Agent(
    name="pi",
    service="pi",
    recorder_folder="extensions",
    extension_folders=("extensions", "hooks"),
    project_folder=".pi",
    asks_for_trust=True,
    intent_argument=None,
    names_subagents=False,
    closing_tool=None,
    input_joins_busy_prompt=False,
    bare_reply_opens_prompt=False,
    writes_input_late=False,
    shares_live_trace_ids=True,
)
OMP = Agent(
    name="omp",
    service="oh-my-pi",
    # Not `extensions`: PI_CODING_AGENT_DIR can give both agents one folder, and Pi loads that.
    recorder_folder="hooks/post",
    extension_folders=("extensions", "hooks/pre", "hooks/post"),
    project_folder=".omp",
    asks_for_trust=False,
    intent_argument="i",
    names_subagents=True,
    closing_tool="yield",
    input_joins_busy_prompt=True,
    bare_reply_opens_prompt=True,
    writes_input_late=True,
    shares_live_trace_ids=False,
)
AGENTS = {agent.name: agent for agent in (PI, OMP)}
