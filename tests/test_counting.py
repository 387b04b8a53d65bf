"""What counts as a call, and how many tokens it has."""

import pytest

from replay import api
from replay.model.tokens import TOKENS
from tests.support.sessions import DAY, HOUR, START, Session


def counts(machine, *sessions):
    """The report's total, once the backend is seen to have the same."""
    for session in sessions:
        session.write(machine.sessions)
    machine.send()
    total = api.rollup(by="agent", config=machine.config).drop("agent").sum().row(0, named=True)
    assert machine.backend.tokens == total["total_tokens"]
    return total


def kinds(total):
    return [total[kind] for kind in TOKENS]


USAGE = {
    "a total alone": ({"totalTokens": 500}, [500, 0, 0, 0]),
    "a total beyond the kinds": ({"input": 5, "output": 7, "totalTokens": 20}, [13, 0, 0, 7]),
    "a cost that is one number": ({"input": 5, "cost": 0.5}, [5, 0, 0, 0]),
    "a total of 0": ({"input": 5, "output": 7, "totalTokens": 0}, [5, 0, 0, 7]),
    "a total that shows nothing": ({"input": 50, "cacheRead": 9, "totalTokens": 55}, [50, 9, 0, 0]),
    "reads inside input": ({"input": 90, "cacheRead": 80, "totalTokens": 90}, [10, 80, 0, 0]),
    "all input read": ({"input": 80, "cacheRead": 80, "totalTokens": 80}, [0, 80, 0, 0]),
    "writes inside input too": (
        {"input": 90, "cacheRead": 60, "cacheWrite": 20, "output": 1, "totalTokens": 91},
        [10, 60, 20, 1],
    ),
    "more read than input": ({"input": 9, "cacheRead": 80, "totalTokens": 9}, [9, 80, 0, 0]),
    "orchestration": (
        {
            "input": 1,
            "totalTokens": 112,
            "orchestration": {"input": 1, "cacheRead": 10, "output": 100},
        },
        [2, 10, 0, 100],
    ),
    "orchestration with no total": ({"input": 1, "orchestration": {"output": 100}}, [1, 0, 0, 100]),
}


@pytest.mark.parametrize("case", USAGE)
def test_all_billed_tokens_count_wherever_usage_stands(machine, case):
    usage, expected = USAGE[case]
    session = Session().user().reply(tools=["read"], usage=usage).result(usage=usage)
    session.wait(9).entry("usage", kind="cache_warm", usage=usage)
    assert kinds(counts(machine, session)) == [3 * count for count in expected]


@pytest.mark.parametrize(("from_provider", "cost"), [(False, 0.29), (True, 1.09)])
def test_cache_inside_input_is_charged_once(machine, backend, from_provider, cost):
    prices = {"input": 1, "cacheRead": 0.08, "output": 0.01, "total": 1.09}
    usage = {"input": 1000, "cacheRead": 800, "output": 10, "totalTokens": 1010}
    usage["cost"] = prices | {"totalFromProvider": from_provider}
    assert counts(machine, Session().user().reply(usage=usage))["cost"] == pytest.approx(cost)
    [chat] = (span["attributes"] for span in backend.spans if span["name"] == "chat large")
    assert chat["gen_ai.cost.input"] == pytest.approx(0.2)


OPENAI = {"inputTokens": 900, "outputTokens": 9, "cachedInputTokens": 800}
COMPACTIONS = {
    "a summary": ({"method": "soft"}, [0, 0, 0, 0], 1),
    "snapcompact": ({"method": "snapcompact"}, [0, 0, 0, 0], 0),
    "shake": ({"method": "shake"}, [0, 0, 0, 0], 0),
    "OpenAI's": (
        {"preserveData": {"openaiRemoteCompaction": {"usage": OPENAI}}},
        [100, 800, 0, 9],
        0,
    ),
    "OpenAI's old": ({"preserveData": {"openaiRemoteCompaction": {}}}, [0, 0, 0, 0], 1),
    "Anthropic's": (
        {"preserveData": {"anthropicCompaction": {"usedTokens": 70}}},
        [70, 0, 0, 0],
        0,
    ),
}


@pytest.mark.parametrize("case", COMPACTIONS)
def test_omps_compactions(machine, case):
    fields, tokens, unmetered = COMPACTIONS[case]
    total = counts(machine, Session(agent="omp").user().reply(0).entry("compaction", **fields))
    assert (kinds(total), total["unmetered_calls"]) == (tokens, unmetered)


@pytest.mark.parametrize(
    "usage",
    [
        {"input_tokens": 30, "output_tokens": 400, "total_tokens": 430},
        {"promptTokenCount": 30, "candidatesTokenCount": 400, "totalTokenCount": 430},
    ],
)
def test_an_image_is_a_call_of_its_own_model(machine, usage):
    details = {"provider": "acme", "model": "painter", "usage": usage}
    session = Session(agent="omp").user().reply(1, ["generate_image"])
    counts(machine, session.result(toolName="generate_image", details=details))
    rows = api.rollup(by="model", config=machine.config)
    assert dict(rows.select("model", "total_tokens").rows()) == {"large": 1, "painter": 430}


def test_a_failed_side_call_is_an_error_span(machine, backend):
    session = Session(agent="omp").user().reply()
    session.wait(9).entry("model_usage", purpose="title", stopReason="error", usage={"input": 3})
    assert counts(machine, session)["provider_errors"] == 0
    assert [s["attributes"]["replay.call.purpose"] for s in backend.spans if s["status"] == 2] == [
        "title"
    ]


def imported():
    session = Session(agent="omp").wait(-DAY).prompt(5000).entry("compaction")
    return session.wait(DAY).entry("custom", customType="foreign_session_import")


@pytest.mark.parametrize("parent_is_known", [False, True])
def test_imported_entries_are_not_ours_in_a_fork_either(machine, backend, parent_is_known):
    parent = imported().prompt(1)
    total = counts(machine, parent.fork(2).prompt(10), *[parent] * parent_is_known)
    found = [total[key] for key in ("total_tokens", "prompts", "tool_calls", "unmetered_calls")]
    assert found == [22, 2, 2, 0]
    assert min(span["start"] for span in backend.spans) >= START - HOUR


def test_a_branch_from_among_imported_entries_knows_them_by_their_ids(machine):
    branch = imported().fork(2)
    del branch.entries[-1]
    for number, entry in enumerate(branch.entries[2:]):
        entry["id"] = f"codex-{number}"
    assert counts(machine, branch.prompt(1))["total_tokens"] == 2


def test_a_session_that_was_only_imported_is_none(machine):
    assert counts(machine, imported(), Session(2, agent="omp").prompt())["sessions"] == 1


@pytest.mark.parametrize("model", ["delivery-mirror", "gateway-injected"])
def test_a_delivery_note_is_no_call_and_no_model(machine, backend, model):
    session = Session().user().reply(1).reply(0, provider="openclaw", model=model)
    total = counts(machine, session.wait(9).entry("compaction", usage={"input": 10}))
    assert (total["model_calls"], total["total_tokens"]) == (1, 11)
    assert not any(model in span["name"] for span in backend.spans)


@pytest.mark.parametrize(
    ("responses", "calls"), [("ab", 2), ("aa", 1), (["a", None], 1), (["a", None, "b"], 2)]
)
@pytest.mark.slow
def test_only_different_responses_tell_look_alikes_apart(machine, backend, responses, calls):
    sessions = [
        Session(number).user().reply(50, responseId=response)
        for number, response in enumerate(responses, 1)
    ]
    for session in sessions:
        machine.send(session.write(machine.home / "one by one"))
    assert counts(machine, *sessions)["model_calls"] == calls


@pytest.mark.slow
def test_look_alikes_in_one_copy_are_distinct_and_in_its_export_the_same(machine):
    session = Session().user().reply(0, ["ask", "ask"])
    session.result(0, usage={"input": 7}).wait(-100).result(1, usage={"input": 7})
    export = session.fork(2)
    del export.entries[0]["parentSession"]
    machine.send(export.write(machine.home / "first"))
    assert counts(machine, session, export)["total_tokens"] == 14


@pytest.mark.parametrize("misread", [lambda ms: ms // 1000, lambda ms: 1, lambda ms: ms * 2])
def test_a_message_time_that_is_years_off_gives_way(machine, backend, misread):
    sessions = [Session(n, START + n * HOUR).prompt(1).prompt(1) for n in (1, 2)]
    for session in sessions:
        for message in (entry["message"] for entry in session.entries[1:]):
            message |= {"timestamp": misread(message["timestamp"]), "durationMs": 20}
    total = counts(machine, *sessions)
    assert (total["prompts"], total["model_calls"], total["tool_calls"]) == (4, 8, 4)
    assert all(START < s["start"] <= s["end"] < START + 3 * HOUR for s in backend.spans)


@pytest.mark.parametrize("agent", ["pi", "omp"])
@pytest.mark.parametrize("stop", ["stop", "length"])
def test_a_prompt_goes_on_after_any_reply_with_tool_calls(machine, agent, stop):
    session = Session(agent=agent).user().reply(1, ["read"], stopReason=stop).result()
    session.entry("custom_message", customType="reminder").reply()
    assert counts(machine, session.user().reply())["prompts"] == 2


ERRORS = {
    "rate_limit": [
        '429 {"type":"rate_limit_error"}',
        "429 Resource has been exhausted (e.g. check quota).",
        "429 Quota exceeded for metric: requests per minute",
        "429 Rate limit reached on tokens per min (TPM). Upgrade at example.com/billing",
    ],
    "quota": [
        "429 You exceeded your current quota, please check your plan and billing details",
        "You have hit your ChatGPT usage limit (plus plan). Try again in ~140 min.",
        '400 {"type":"invalid_request_error","message":"Your credit balance is too low"}',
        "401 Insufficient balance. Manage your account here",
        "429 insufficient_credits",
        "402 This request requires more funds",
        "429 Rate limit exceeded: free-models-per-day",
        "429 Weekly limit reached for this plan",
        "400 You're out of extra usage.",
    ],
    "content_filter": [
        "Provider finish_reason: content_filter",
        '400 {"type":"invalid_request_error","message":"Blocked by content filtering policy"}',
        "400 Invalid prompt: your prompt was flagged as potentially violating our usage policy",
        "Unhandled stop reason: refusal",
    ],
    "invalid_request": [
        "400: Unsupported parameter: safety_identifier",
        "400 messages.402.content.0: Invalid signature",
        "400 Invalid schema for function 'create_payment'",
        "404 The model `large` does not exist",
        "422 status code (no body)",
    ],
    "overload": ['529 {"type":"overloaded"}', "503 the load balancer has no healthy upstream"],
    "auth": ["401: Incorrect API key provided", "400 API key not valid"],
    "context_overflow": ["400 prompt is too long: 240000 tokens > 200000 maximum"],
    "network": ["Stream ended without finish_reason", "getaddrinfo ENOTFOUND api.example"],
    "other": ["An unknown error occurred"],
    None: ["This operation was aborted"],
}


def test_error_kinds(machine):
    session = Session()
    for texts in ERRORS.values():
        for text in texts:
            session.user().failure(text)
    session.write(machine.sessions)
    chats = api.spans(config=machine.config).filter(kind="chat")
    expected = {text: kind for kind, texts in ERRORS.items() for text in texts}
    assert dict(zip(expected, chats["error_kind"], strict=True)) == expected
    assert chats["aborted"].sum() == 1
