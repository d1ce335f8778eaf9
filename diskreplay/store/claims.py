"""Taking parts and giving them back, with the ids that go with them. All of it changes a manifest under its lock."""

from dataclasses import replace

from diskreplay.errors import StorageError
from diskreplay.storage.backend import Backend
from diskreplay.storage.manifest import CodecSetting, Manifest, Part, Span

ID_BITS = 53
"""Step ids stay below 2**53: they survive a float64, and a mix of stores can number its stores above that."""
LEASE = 1 << 32
"""Ids are handed out before their steps are committed, so a writer takes this many ahead. A crash forfeits them."""


def take(backend: Backend, manifest: Manifest, expert: bool, codecs: CodecSetting = None) -> Part:
    """Claim a part to append to. An idle one is continued, so restarts do not multiply parts.

    It encodes rows with `codecs`, or else as the store is set to.
    """
    codecs = codecs or manifest.codecs
    for part in reversed(manifest.parts.values()):
        is_idle = not part.sealed and not part.writing
        suits = part.expert == expert and part.compress == manifest.compress and part.codecs == codecs
        if is_idle and suits and backend.claim(part.number):
            return lease_ids(manifest, replace(part, writing=True))
    return lease_ids(manifest, replace(create(backend, manifest, expert), codecs=codecs))


def create(backend: Backend, manifest: Manifest, expert: bool) -> Part:
    backend.sweep(manifest)
    number = claim_new_number(backend, manifest)
    manifest.parts[number] = manifest.new_part(number, expert)
    return manifest.parts[number]


def claim_new_number(backend: Backend, manifest: Manifest) -> int:
    """Claim a number for a part or a layer. `manifest` has never used it, and no unpublished edit holds it."""
    number = manifest.next_part
    while not backend.claim(number):
        number += 1
    manifest.next_part = number + 1
    return number


def lease_ids(manifest: Manifest, part: Part) -> Part:
    """Enter `part` in the manifest with plenty of ids for its next steps."""
    if not has_plenty_of_ids(part):
        first = reserve_ids(manifest, LEASE)
        new_span = Span(part.stop["steps"], part.stop["runs"], first)
        used_spans = [span for span in part.spans if span.step < new_span.step]
        part = replace(part, spans=(*used_spans, new_span), lease=first + LEASE)
    manifest.parts[part.number] = part
    return part


def has_plenty_of_ids(part: Part) -> bool:
    if not part.spans:
        return False
    span = part.spans[-1]
    return part.lease - (span.id + part.stop["steps"] - span.step) >= LEASE // 2


def reserve_ids(manifest: Manifest, count: int) -> int:
    if manifest.next_id + count > 1 << ID_BITS:
        raise StorageError("this store has used up its step ids. Copy it into a new one with `diskreplay convert`.")
    manifest.next_id += count
    return manifest.next_id - count


def give_back(backend: Backend, manifest: Manifest, number: int, keep_ids: bool) -> None:
    """Leave a claimed part as its last commit made it. Its episodes are cut."""
    part = manifest.parts[number]
    try:
        backend.tidy(part)
    finally:
        backend.release(number)
    manifest.parts[number] = replace(part, writing=False, open=(), lease=part.lease if keep_ids else 0)


def recover(backend: Backend, manifest: Manifest) -> None:
    """Give back the parts of writers that are gone."""
    for number, part in list(manifest.parts.items()):
        if backend.is_abandoned(part) and backend.claim(number):
            give_back(backend, manifest, number, keep_ids=False)
