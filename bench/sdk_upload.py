"""The peer for uploads: the OpenTelemetry SDK and its HTTP exporter, sending the same spans.

`prepare SESSIONS FILE` pickles them as plain values, so that `send FILE` times the SDK alone.
"""

import pickle
import sys


def prepare(sessions, file):
    from replay import api
    from replay.otlp.attributes import told

    with open(file, "wb") as out:
        for some in api.spans(sessions).iter_slices(2048):
            rows = [
                (own, {key: value for key, value in attributes.items() if value is not None})
                for _, fields, values in told(some, {})
                for own, attributes in zip(fields.to_dicts(), values.to_dicts(), strict=True)
            ]
            pickle.dump(rows, out)


def send(file):
    from opentelemetry import trace
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor
    from opentelemetry.sdk.trace.id_generator import IdGenerator

    class GivenIds(IdGenerator):
        def generate_trace_id(self):
            return int(own["trace_id"], 16)

        def generate_span_id(self):
            return int(own["span_id"], 16)

    provider = TracerProvider(id_generator=GivenIds())
    provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
    tracer, sampled = provider.get_tracer("bench"), trace.TraceFlags(1)
    with open(file, "rb") as source:
        while source.peek(1):
            for own, attributes in pickle.load(source):
                ids = int(own["trace_id"], 16), int(own["parent_span_id"] or "0", 16)
                parent = trace.NonRecordingSpan(trace.SpanContext(*ids, False, sampled))
                context = trace.set_span_in_context(parent)
                span = tracer.start_span(
                    own["name"], context, attributes=attributes, start_time=own["start"]
                )
                span.set_status(trace.StatusCode(own["status"]), own["message"])
                span.end(own["end"])
            provider.force_flush()  # its queue holds 2,048, and drops the rest
    provider.shutdown()


if __name__ == "__main__":
    {"prepare": prepare, "send": send}[sys.argv[1]](*sys.argv[2:])
