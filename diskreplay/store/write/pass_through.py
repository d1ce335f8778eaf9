"""Where the steps of blocks with `Encoded` fields go.

Their images cannot wait in the arena, which holds pixels for readers to copy. So each portion is written at once, from
a buffer that no reader sees. It goes to a part of its own, whose `codecs` name those of the block. Pixels that are
added later never go there, and so are never made lossy by a codec that nobody chose for them.
"""

from dataclasses import replace

from diskreplay.storage.codecs.by_name import RAW, is_lossy
from diskreplay.storage.codecs.encoded import Encoded
from diskreplay.storage.codecs.settings import named_codec, with_fields
from diskreplay.storage.manifest import CodecSetting, Manifest, Part
from diskreplay.store import claims
from diskreplay.store.staging.arena import Arena
from diskreplay.store.staging.buffer import Buffer
from diskreplay.store.write.writer import Writer
from diskreplay.tree import Key, name_of


def next_buffer(writer: Writer, expert: bool, encoded: dict[Key, Encoded]) -> Buffer:
    """Return an empty buffer for a block that has these encoded fields. Call it inside a transaction."""
    manifest = writer.manifest
    streams = writer.streams[expert]
    codecs = with_fields(manifest.codecs, {name_of(key): rows.codec for key, rows in encoded.items()})
    others = {key: row for key, row in manifest.fields.items() if key not in encoded}

    last = streams.encoded_buffer
    if last is not None and not _suits(writer, writer.draft.parts.get(last.part), expert, codecs):
        last = None
        streams.encoded.step = 0  # an episode cannot go on in another part
    part = _part_for(writer, expert, codecs) if last is None else writer.draft.parts[last.part]
    if last is not None and last.arena.fields == others and last.arena.has_names_of(manifest):
        arena = last.arena
    else:
        arena = Arena(manifest, 1, writer.by_flags, without=encoded)
    buffer = Buffer.first(arena, part)
    if last is not None:
        buffer.carry_on_from(last, streams.encoded.open_episodes())
    return buffer


def _suits(writer: Writer, part: Part | None, expert: bool, codecs: CodecSetting) -> bool:
    """Whether one of the writer's own parts can take such rows."""
    if part is None or part.sealed or any(buffer.part == part.number for buffer in writer.active.values()):
        return False
    for key, row in writer.manifest.fields.items():  # a field's name may have passed to another array
        array = part.arrays.get(writer.manifest.array_of(key))
        wanted = named_codec(codecs, key, row) or RAW
        if array and array.codec != wanted and (is_lossy(array.codec) or is_lossy(wanted)):
            return False
    return part.expert == expert and part.codecs == codecs and claims.has_plenty_of_ids(part)


def _part_for(writer: Writer, expert: bool, codecs: CodecSetting) -> Part:
    """Return a part that the writer has for these codecs, or take one. It keeps them all until it closes."""

    def own_part() -> Part | None:
        return next((part for part in writer.draft.parts.values() if _suits(writer, part, expert, codecs)), None)

    def take(manifest: Manifest) -> None:
        part = claims.take(writer.backend, manifest, expert, codecs)
        writer.draft = replace(writer.draft, parts={**writer.draft.parts, part.number: part})

    while (part := own_part()) is None:
        writer.edit(take)
    return part
