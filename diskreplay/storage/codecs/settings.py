"""From a store's `compress` and `codecs` settings to the codec of each field."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from diskreplay.errors import InvalidInput, InvalidType
from diskreplay.storage.codecs.base import is_image
from diskreplay.storage.codecs.by_name import RAW, codec_named, is_lossy, lossless_codec
from diskreplay.storage.manifest import CodecSetting, Field, Manifest, Part
from diskreplay.tree import Key, flatten, name_of, spelled_out

ALL_FIELDS = "*"
"""In codecs by field, the name for every field that has no other."""
_LARGEST_LZ4_IMAGE = 128 << 10
"""`compress` gives larger images to zstd. They are mostly from cameras, whose noise LZ4 cannot shrink."""
_LEAST_LZ4_RATIO = 4
"""Images that LZ4 shrinks this much are hardly smaller with zstd, which takes 2 to 3 times as long to decode."""
_TRIAL_ROWS = 16


def as_codecs(codecs: Any) -> CodecSetting:
    """Check a user's `codecs` argument, and spell it as the manifest does.

    Raises:
        InvalidInput: It names an unknown codec or option.
        InvalidType: It is not None, a name, or a mapping from fields to names.
    """
    if codecs is None:
        return None
    if not isinstance(codecs, Mapping):
        return _checked_name(codecs)
    by_key = flatten({spelled_out(name): codec for name, codec in codecs.items()})
    return {name_of(key): _checked_name(codec) for key, codec in by_key.items()}


def needs_encoding(codecs: CodecSetting) -> bool:
    """Whether the setting names anything but raw rows, which is all that an HDF5 store can hold."""
    names = codecs.values() if isinstance(codecs, dict) else [codecs or RAW]
    return any(name != RAW for name in names)


def apply_settings(manifest: Manifest, compress: bool | None, codecs: CodecSetting) -> None:
    """Store the arguments of `open`. None leaves a setting as it is, but `compress=False` also drops the codecs."""
    if compress is not None:
        manifest.compress = bool(compress)
        if not compress:
            manifest.codecs = None
    if codecs is not None:
        changes_something = needs_encoding(codecs) or manifest.compress
        manifest.codecs = codecs if codecs and changes_something else None
        check_codecs(manifest.codecs, manifest.fields)
    as_codecs(manifest.codecs)  # a missing library is this call's error, and not that of a commit in the background


def check_codecs(codecs: CodecSetting, fields: Mapping[Key, Field]) -> None:
    """Raise `InvalidInput` if `codecs` gives a field a codec that cannot hold it, or names a field that cannot come."""
    if not isinstance(codecs, dict) or not fields:
        return
    rows = {name_of(key): row for key, row in fields.items()}
    for name, codec in codecs.items():
        if name in rows:
            refusal = None if codec == RAW else codec_named(codec).refusal(rows[name])
            if refusal:
                raise InvalidInput(f"codecs asks for {codec} in {name}, but {refusal}. Choose zstd or lz4 for it.")
            continue
        is_group = any(known.startswith(f"{name}/") for known in rows)
        may_come_later = name.split("/")[0] not in ("observation", "action")  # extras can
        if not is_group and not may_come_later:
            raise InvalidInput(f"codecs names {name}, which is not a field. Name one of: {', '.join(rows)}.")


def choose_codec(part: Part, key: Key, rows: np.ndarray) -> str:
    """Return the codec for a field's new array in `part`, given the first rows that it will hold."""
    row = Field(rows.dtype, rows.shape[1:])
    codec = _codec_by_settings(part, key, row)
    if codec is not None:
        return codec
    trial = np.ascontiguousarray(rows[:: -(-len(rows) // _TRIAL_ROWS)])
    lz4_bytes = sum(map(len, lossless_codec("lz4").encode(trial)))
    return "lz4" if lz4_bytes * _LEAST_LZ4_RATIO <= trial.nbytes else "zstd"


def recodes(codecs: CodecSetting, key: Key, row: Field, codec: str) -> bool:
    """Whether a user's `codecs` ask for something else than the lossy `codec` that a field's rows already have.

    A name with no option, such as "jpeg", is content with any quality.
    """
    named = named_codec(codecs, key, row)
    return named is not None and named not in (codec, codec.partition(":")[0])


def with_fields(codecs: CodecSetting, by_field: dict[str, str]) -> dict[str, str]:
    """A setting that gives these fields these codecs, and leaves the others as `codecs` has them."""
    others = {ALL_FIELDS: codecs} if isinstance(codecs, str) else codecs or {}
    return others | by_field


def suits_settings(manifest: Manifest, other: Manifest, part: Part) -> bool:
    """Whether a part of the `other` store can join this one as it is. A lossy array can, if no other codec is named."""
    for key, row in other.fields.items():
        array = part.arrays.get(other.array_of(key))
        if array is None:
            continue
        if is_lossy(array.codec):
            suits = not recodes(manifest.codecs, key, row, array.codec)
        else:
            wanted = _codec_by_settings(manifest, key, row)
            suits = array.codec == wanted or (wanted is None and array.codec != RAW)
        if not suits:
            return False
    return True


def codecs_in_use(manifest: Manifest) -> dict[Key, str]:
    """The codec of each field in the newest part that has it, or else the one that it is likely to get."""
    codecs = {}
    for key, row in manifest.fields.items():
        name = manifest.array_of(key)
        holders = [part for part in manifest.parts.values() if name in part.arrays]
        if holders:
            codecs[key] = max(holders, key=lambda part: part.number).arrays[name].codec
        else:
            codecs[key] = _codec_by_settings(manifest, key, row) or "lz4"
    return codecs


def _codec_by_settings(settings: Manifest | Part, key: Key, row: Field) -> str | None:
    """None if it is left to a trial of LZ4."""
    named = named_codec(settings.codecs, key, row)
    if named is not None:
        return named
    if not settings.compress or not is_image(row):
        return RAW
    if row.nbytes <= _LARGEST_LZ4_IMAGE:
        return None
    return "zstd"


def named_codec(codecs: CodecSetting, key: Key, row: Field) -> str | None:
    """A codec for the field itself holds if it can. One for several fields takes those that it is meant for."""
    if codecs is None:
        return None
    if isinstance(codecs, str):
        candidates = [codecs]
    elif name_of(key) in codecs:
        name = codecs[name_of(key)]
        return name if name == RAW or codec_named(name).refusal(row) is None else None
    else:
        groups = [name_of(key[:depth]) for depth in range(len(key) - 1, 0, -1)]
        candidates = [codecs[group] for group in (*groups, ALL_FIELDS) if group in codecs]
    for name in candidates:
        if name == RAW or codec_named(name).is_meant_for(row):
            return name
    return None


def _checked_name(name: Any) -> str:
    if not isinstance(name, str):
        raise InvalidType(
            f'codecs has {name!r} where a codec\'s name belongs. Give a name, as in codecs="lz4", or names by field, '
            'as in codecs={"observation/depth": "zstd"}.'
        )
    name = name.strip().lower()
    if name == RAW:
        return name
    codec = codec_named(name)
    codec.require_library()
    return codec.name
