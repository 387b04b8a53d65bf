"""Plants a marker and a secret in every field that can bear content, and looks for them."""

import io
import re
import zipfile

import polars as pl

SECRET = "sk-planted0123456789"
#: Fields that are sent, or that decide how a line is read.
STRUCTURE = {
    *("type", "role", "id", "timestamp", "provider", "model", "modelId", "api", "stopReason"),
    *("toolCallId", "parentToolCallId", "toolName", "responseId", "responseModel", "targetId"),
    *("thinkingLevel", "customType", "kind", "purpose", "status", "startedAt", "agent", "cwd"),
    *("parentSession", "branchedFrom", "reason"),
}
EXPORTED = {"text", "content", "arguments", "args", "errorMessage", "error", "intent", "name"}


def planted(value, key="", inside=""):
    """Each marker names the outermost field that must never leave, or else its own."""
    if isinstance(value, list):
        return [planted(item, key, inside) for item in value]
    if isinstance(value, dict):
        if (
            value.get("role") in ("system", "bashExecution", "custom")
            or value.get("type") == "custom_message"
        ):
            inside = "system"
        is_call = "arguments" in value or "argumentsBytes" in value
        free_form = key if key in ("arguments", "args") else ""
        return {
            name: item if is_call and name == "name" else planted(item, name, inside or free_form)
            for name, item in value.items()
        }
    if isinstance(value, str) and key not in STRUCTURE:
        return f"MARK_{inside or key} {SECRET}"
    return value


def readable(data):
    """The bytes, and whatever is packed in them."""
    if data.startswith(b"PK"):
        archive = zipfile.ZipFile(io.BytesIO(data))
        return data + b"".join(readable(archive.read(name)) for name in archive.namelist())
    if data.startswith(b"PAR1"):
        return data + pl.read_parquet(data).write_ndjson().encode()
    return data


def everything_in(folder):
    return b"".join(readable(file.read_bytes()) for file in folder.rglob("*") if file.is_file())


def markers(data):
    return {name.decode() for name in re.findall(rb"MARK_([a-zA-Z]+)", data)}
