"""The bundle format: a zip of span Parquet and a manifest."""

import hashlib
import io
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from datetime import UTC, date, datetime
from typing import IO, Annotated

import msgspec
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

from replay.agents import AGENTS
from replay.errors import Unreadable
from replay.formats.bundle_columns import COLUMNS, conformed, misfits
from replay.formats.session import MAX_TIME
from replay.keys import LABEL_NAME, MAX_LABEL, MAX_LABELS
from replay.model import spans as table

FORMAT = 2
MANIFEST = "manifest.json"
PART_SPANS = 25_000
MAX_MEMBER_BYTES = 1 << 30
MAX_MANIFEST_BYTES = 16 << 20


class Part(msgspec.Struct):
    name: str
    spans: int
    sha256: str


class Versioned(msgspec.Struct):
    format: str
    version: int


class Export(msgspec.Struct):
    """Who made a bundle, when, and for which days. They are days of the exporter's time zone."""

    user: str | None
    day: date
    #: None is from the start.
    first_day: date | None
    last_day: date
    #: Of replay.
    version: str


class Manifest(Versioned):
    #: None before replay 0.3.
    export: Export | None = None
    sessions: int = 0
    spans: int = 0
    start: datetime | None = None
    end: datetime | None = None
    content: bool = False
    parts: list[Part] = []


def describe(parts: Iterable[pl.DataFrame], manifest: Manifest) -> Iterator[pl.DataFrame]:
    """Passes the parts through, and counts them into the manifest."""
    for spans in parts:
        start, end = (
            datetime.fromtimestamp(time / 1000, UTC)
            for time in spans.select(pl.min("start"), pl.max("end")).row(0)
        )
        manifest.start = min(start, manifest.start or start)
        manifest.end = max(end, manifest.end or end)
        manifest.sessions += spans.select(table.is_root.sum()).item()
        manifest.spans += spans.height
        manifest.content |= any(spans[name].count() for name in table.CONTENT_COLUMNS)
        yield spans


def new_manifest() -> Manifest:
    return Manifest("replay-bundle", FORMAT)


def write_bundle(file: IO[bytes], parts: Iterable[pl.DataFrame], export: Export) -> Manifest:
    """Writes the spans and their manifest as a zip, and returns the manifest.

    Nothing else of the machine or the moment goes in, so equal spans give equal bytes.
    """
    manifest = new_manifest()
    manifest.export = export
    with zipfile.ZipFile(file, "w") as archive:
        for spans in describe(parts, manifest):
            buffer = io.BytesIO()
            spans.select(*COLUMNS).rechunk().write_parquet(buffer, statistics=False)
            name, data = f"spans/{len(manifest.parts):05}.parquet", buffer.getvalue()
            archive.writestr(_member(name), data)
            manifest.parts.append(Part(name, spans.height, hashlib.sha256(data).hexdigest()))
        archive.writestr(_member(MANIFEST), msgspec.json.format(msgspec.json.encode(manifest)))
    return manifest


def _member(name: str) -> zipfile.ZipInfo:
    member = zipfile.ZipInfo(name)
    member.create_system, member.external_attr = 3, 0o100644 << 16
    return member


class Bundle:
    """Reads and checks a bundle. `manifest` is None for a zip file that is not ours."""

    def __init__(self, file: IO[bytes]) -> None:
        self.manifest: Manifest | None = None
        try:
            self._archive = zipfile.ZipFile(file)
        except (zipfile.BadZipFile, NotImplementedError, ValueError):
            raise Unreadable("a damaged bundle, or none: it is not a whole zip file") from None
        members = {name for name in self._archive.namelist() if not name.endswith("/")}
        has_spans = any(name.startswith("spans/") for name in members)
        if not has_spans and (
            MANIFEST not in members or b"replay-bundle" not in self._read(MANIFEST)
        ):
            return
        try:
            version = msgspec.json.decode(self._read(MANIFEST), type=Versioned).version
            if version > FORMAT:
                raise Unreadable(
                    f"bundle format {version} is newer than this replay reads. Upgrade it"
                )
            self.manifest = msgspec.json.decode(self._read(MANIFEST), type=Manifest)
        except ValueError as error:
            raise _damaged(f"{MANIFEST}: {error}") from None
        if unlisted := members - {MANIFEST, *(part.name for part in self.manifest.parts)}:
            raise _damaged(f"{min(unlisted)} is not in the manifest")

    def parts(self) -> Iterator[pl.DataFrame]:
        """Yields the spans of each part, and checks them against the manifest.

        Damage may be raised as late as after the last part, so use none before that.
        """
        if self.manifest:
            found = new_manifest()
            yield from describe(map(self._spans, self.manifest.parts), found)
            found.version, found.parts = self.manifest.version, self.manifest.parts
            found.export = self.manifest.export
            if found != self.manifest:
                raise _damaged("the manifest does not describe its spans")

    def _spans(self, part: Part) -> pl.DataFrame:
        data = self._read(part.name)
        if hashlib.sha256(data).hexdigest() != part.sha256:
            raise _damaged(f"{part.name} does not match its checksum")
        try:
            if _inflated_size(data) > MAX_MEMBER_BYTES:
                raise _damaged(f"{part.name} inflates to over {MAX_MEMBER_BYTES >> 20:,} MiB")
            spans = pl.scan_parquet(data).head(PART_SPANS + 1).collect()
        except (pl.exceptions.PolarsError, pa.ArrowException, OSError):
            raise _damaged(f"{part.name} is not Parquet") from None
        if wrong := misfits(spans.schema):
            raise _damaged(f"{part.name} lacks the column {wrong[0]}, or has it in another type")
        spans = conformed(spans)
        fits = 0 < spans.height == part.spans <= PART_SPANS
        fits = fits and all(map(_is_labels, spans["labels"].drop_nulls().unique()))
        if not (fits and spans.select(_well_formed.all(ignore_nulls=False)).item()):
            raise _damaged(f"{part.name} does not hold the spans that the format asks for")
        return spans

    def _read(self, name: str) -> bytes:
        limit = MAX_MANIFEST_BYTES if name == MANIFEST else MAX_MEMBER_BYTES
        try:
            if self._archive.getinfo(name).file_size > limit:
                raise _damaged(f"{name} inflates to over {limit >> 20:,} MiB")
            return self._archive.read(name)
        except KeyError:
            raise _damaged(f"{name} is missing") from None
        except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError):
            raise _damaged(f"{name} does not match its checksum") from None


def _inflated_size(parquet: bytes) -> int:
    metadata = pq.read_metadata(pa.BufferReader(parquet))
    return sum(metadata.row_group(n).total_byte_size for n in range(metadata.num_row_groups))


def _is_labels(text: str) -> bool:
    name = Annotated[str, msgspec.Meta(pattern=rf"\A{LABEL_NAME}\Z")]
    value = Annotated[str, msgspec.Meta(max_length=MAX_LABEL)]
    try:
        return len(msgspec.json.decode(text, type=dict[name, value])) <= MAX_LABELS
    except ValueError:
        return False


def _hex(text: pl.Expr, digits: int) -> pl.Expr:
    return text.str.contains(f"^[0-9a-f]{{{digits}}}$")


_well_formed = pl.all_horizontal(
    _hex(pl.col("trace_id"), 32),
    _hex(pl.col("span_id"), 16),
    _hex(pl.col("parent_span_id"), 16).fill_null(True),
    _hex(pl.col("linked_trace_id"), 32).fill_null(True),
    _hex(pl.col("linked_span_id"), 16).fill_null(True),
    _hex(pl.col("pool"), 32).fill_null(True),
    pl.col("stands_for")
    .list.eval(_hex(pl.element(), 32).fill_null(False))
    .list.all()
    .fill_null(True),
    pl.col("kind").is_in(table.KINDS),
    pl.col("agent").is_in(list(AGENTS)),
    pl.col("session_id").is_not_null(),
    pl.col("start").is_between(0, pl.col("end")),
    pl.col("end") < 2 * MAX_TIME,
)


def _damaged(why: str) -> Unreadable:
    return Unreadable(f"damaged bundle: {why}")
