"""What stores of format versions 1 and 2 need beyond the manifest's optional keys. They keep no history."""

from typing import Any

from diskreplay.storage import layers
from diskreplay.storage.layers import GroupReader
from diskreplay.storage.manifest import Manifest, array_name
from diskreplay.tree import name_of


def earlier_entries(reader: GroupReader, manifest: Manifest) -> list[dict[str, Any]]:
    """Entries for the edits whose traces a store has. Their times are unknown, and so is their order across kinds."""
    found: list[tuple[str, dict[str, Any]]] = []
    if layers.GAPS in manifest.layers:
        found.append(("compact", {}))
    if log := manifest.layers.get(layers.LOG):
        found += map(layers.described, layers.read_lines(reader, log)[0])
    for key in manifest.fields:
        array = manifest.array_of(key)
        if array != array_name(key):
            found.append(("rename", {"new": name_of(key)}))
        if layers.derived(array) in manifest.layers:
            found.append(("derive", {"field": name_of(key)}))
    usual_names = set(map(array_name, manifest.fields))
    dropped = sorted(manifest.renamed.keys() - usual_names - set(map(manifest.array_of, manifest.fields)))
    if dropped:
        found.append(("drop", {"fields": dropped}))
    return [
        {"number": number, "time": None, "action": action, "details": details, "previous": number - 1}
        for number, (action, details) in enumerate(found, start=1)
    ]
