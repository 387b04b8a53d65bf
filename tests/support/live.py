"""Pairs our spans with those that Future AGI's live extensions made of the same run."""

import gzip

from tests.support.backend import from_json, spans_in


def live_spans(folder):
    return spans_in(from_json(gzip.decompress((folder / "live.json.gz").read_bytes())))


def keyed(spans):
    """Span ids differ, so each span is named by its session and the start of its (last) chat."""
    below, by_id = {}, {span["id"]: span for span in spans}
    for span in spans:
        below.setdefault(span["parent"], []).append(span)

    def chat_start(span):
        if span["name"].startswith("chat"):
            return span["start"]
        if span["name"].startswith("execute_tool"):
            return span["parent"] in by_id and chat_start(by_id[span["parent"]])
        starts = (chat_start(s) for s in below.get(span["id"], []) if "execute" not in s["name"])
        return max(filter(None, starts), default=None)

    def key(span):
        attributes = span["attributes"]
        when = span["parent"] and chat_start(span)
        return attributes["session.id"], span["name"], when, attributes.get("gen_ai.tool.call.id")

    return {key(span): span for span in spans}


def pairs(ours, live):
    ours = keyed(ours)
    return [(ours[key], span) for key, span in keyed(live).items() if key in ours]
