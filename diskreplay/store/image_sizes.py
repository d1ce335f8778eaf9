"""Which fields an `image_size` setting resizes, and to what."""

from collections.abc import Collection, Mapping
from typing import Any

from diskreplay.errors import InvalidInput
from diskreplay.storage.images import Size, as_size, is_picture, resized_shape
from diskreplay.storage.manifest import Field
from diskreplay.store.meaning import Meaning
from diskreplay.store.schema import keys_named
from diskreplay.tree import Key, name_of, spelled_out

ImageSize = Size | dict[str, Size] | None
"""One size for all images, or sizes by the name of a field or of a group of fields."""


def as_image_size(image_size: Any) -> ImageSize:
    """Check a user's argument."""
    if image_size is None:
        return None
    if not isinstance(image_size, Mapping):
        return as_size(image_size)
    sizes: dict[str, Size] = {}
    for name, size in image_size.items():
        if isinstance(size, Mapping):
            nested = {f"{spelled_out(name)}/{spelled_out(inner)}": value for inner, value in size.items()}
            sizes.update(as_image_size(nested))  # type: ignore[arg-type]
        else:
            sizes[spelled_out(name)] = as_size(size)
    return sizes


def resized_fields(stores: Collection[Meaning], image_size: ImageSize) -> list[dict[Key, Field]]:
    """For the fields of each store, return those that get another size, with their new rows.

    Raises:
        InvalidInput: The setting, or one of its names, stands for no image in any store.
        UnknownKey: A name is not a field.
    """
    rows = {key: row for store in stores for key, row in store.fields.items()}
    depth = {key for store in stores for key in store.depth_images()} if image_size else set()
    sizes = _sizes(rows, depth, image_size) if rows and image_size else {}
    resized = []
    for fields in (store.fields for store in stores):
        images = {key: row for key, row in fields.items() if key in sizes and len(row.shape) in (2, 3)}
        new_rows = {key: Field(row.dtype, resized_shape(row.shape, sizes[key])) for key, row in images.items()}
        resized.append({key: row for key, row in new_rows.items() if row != fields[key]})
    return resized


def _sizes(rows: dict[Key, Field], depth: set[Key], image_size: Size | dict[str, Size]) -> dict[Key, Size]:
    if not isinstance(image_size, dict):
        return dict.fromkeys(_pictures(rows, depth, [key for key in rows if key[0] != "action"]), image_size)
    sizes = {}
    for name, size in sorted(image_size.items()):  # so "observation/wrist" overrides "observation"
        keys = keys_named(rows, name)
        is_one_array = name_of(keys[0]) == name and len(rows[keys[0]].shape) in (2, 3)
        sizes.update(dict.fromkeys(keys if is_one_array else _pictures(rows, depth, keys), size))
    return sizes


def _pictures(rows: dict[Key, Field], depth: set[Key], keys: list[Key]) -> list[Key]:
    pictures = [key for key in keys if is_picture(rows[key]) or key in depth]
    if not pictures:
        found = ", ".join(f"{name_of(key)} is {rows[key].dtype} {rows[key].shape}" for key in keys)
        raise InvalidInput(
            f"image_size finds no image: {found}. Leave it out, or name a field of two or three axes, as in "
            '{"observation/depth": (224, 224)}.'
        )
    return pictures
