"""RLDS datasets as TensorFlow Datasets stores them: a folder of TFRecord shards, with a record for each episode."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from diskreplay.errors import InvalidInput
from diskreplay.formats.arrays.lazy import Array, is_text
from diskreplay.formats.arrays.whole_files import read_json, refuse_lfs_pointer
from diskreplay.formats.ingest.key_roles import map_option, named_role
from diskreplay.formats.ingest.row_timing import DISCOUNT
from diskreplay.formats.ingest.table import Job, Table
from diskreplay.formats.readers import tfds_features, tfrecord
from diskreplay.formats.readers.tfds_features import TfdsFeature

_STEPS = "steps/"
_INFO_FILE = "dataset_info.json"
_FEATURES_FILE = "features.json"


@dataclass
class Shard:
    file: Path
    split: str
    episodes: int


def recognises(path: Path, head: bytes) -> bool:
    if path.is_dir():
        return (path / _INFO_FILE).is_file() and (path / _FEATURES_FILE).is_file()
    return ".tfrecord" in path.name


def read(path: Path, job: Job) -> Iterator[Table]:
    folder = path if path.is_dir() else path.parent
    if not recognises(folder, b""):
        raise InvalidInput(
            f"a TFRecord file does not say what shapes its values have. Put the dataset's {_FEATURES_FILE} and "
            f"{_INFO_FILE} beside it."
        )
    features = _features(folder, job)
    for shard in _shards_to_read(path, _listed_shards(folder), job):
        refuse_lfs_pointer(shard.file)
        count = 0
        for example in tfrecord.examples(shard.file):
            yield _episode(example, features, shard.split, f"episode {count} of {shard.file.name}")
            count += 1
        if count != shard.episodes:
            raise ValueError(f"{shard.file.name} has {count:,} episodes, and {_INFO_FILE} lists {shard.episodes:,}")


def _features(folder: Path, job: Job) -> dict[str, TfdsFeature]:
    """Return the features to decode, by their names in an example."""
    description = read_json(folder / _FEATURES_FILE)
    if "featuresDict" not in description:
        raise InvalidInput(
            f"its {_FEATURES_FILE} is in an old form of TensorFlow Datasets. Load it with a newer one, and write that "
            "file again with builder.info.features.save_config(folder)."
        )
    features = tfds_features.leaves(description)
    if not any(name.startswith(_STEPS) for name in features):
        raise InvalidInput("it is a TensorFlow dataset without steps, so it is not RLDS. Name a dataset of episodes.")
    wanted = {}
    for name, feature in features.items():
        key = name.removeprefix(_STEPS)
        role = named_role(key, job)
        if role == "skip":
            job.skip(f"{key}: not wanted")
        elif tfds_features.is_supported(feature) and (name != key or not feature.shape):
            wanted[name] = feature
        elif role in ("action", "reward") and name != key:
            raise InvalidInput(f"{key} has no fixed shape. Leave it out with {map_option('skip', key)}.")
        else:
            job.skip(f"{key}: {'not numbers or text of a fixed shape' if name != key else 'not a single value'}")
    return wanted


def _listed_shards(folder: Path) -> list[Shard]:
    info = read_json(folder / _INFO_FILE)
    file_format = info.get("fileFormat", "tfrecord")
    if file_format != "tfrecord":
        raise InvalidInput(f"its shards are {file_format} files. Prepare it with --file_format=tfrecord.")
    shards = []
    for split in info.get("splits", []):
        lengths = split.get("shardLengths", [])
        for number, length in enumerate(lengths):
            template = split.get("filepathTemplate", "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_X_OF_Y}")
            parts = {
                "DATASET": info["name"],
                "SPLIT": split["name"],
                "FILEFORMAT": file_format,
                "SHARD_X_OF_Y": f"{number:05}-of-{len(lengths):05}",
                "SHARD_INDEX": f"{number:05}",
                "NUM_SHARDS": f"{len(lengths):05}",
            }
            for variable, part in parts.items():
                template = template.replace(f"{{{variable}}}", part)
            if Path(template).is_absolute() or ".." in Path(template).parts:
                raise InvalidInput(f"its {_INFO_FILE} names a shard outside the folder: {template}. Correct that.")
            shards.append(Shard(folder / template, split["name"], int(length)))
    return shards


def _shards_to_read(path: Path, listed: list[Shard], job: Job) -> list[Shard]:
    if not path.is_dir():
        named = [shard for shard in listed if shard.file == path]
        if not named:
            raise InvalidInput(f"the {_INFO_FILE} beside it does not list it. Give it back its original name.")
        return named
    missing = [shard.file.name for shard in listed if not shard.file.is_file()]
    if missing:
        what = f"{len(missing):,} of its {len(listed):,} shards, such as {missing[0]}"
        if not job.partial:
            raise InvalidInput(f"it lacks {what}. Finish the download, or pass --partial to import the rest.")
        job.skip(f"{what}: not there")
    return [shard for shard in listed if shard.file.is_file()]


def _episode(example: dict[str, tfrecord.Values], features: dict[str, TfdsFeature], split: str, name: str) -> Table:
    steps: dict[str, Array] = {}
    info: dict[str, object] = {"split": split}
    for key, feature in features.items():
        values = tfds_features.decode(key, feature, example[key])
        if key.startswith(_STEPS):
            steps[key.removeprefix(_STEPS)] = values
        elif values.shape == (1,):
            info_name = key.removeprefix("episode_metadata/")
            info["source_split" if info_name == "split" else info_name] = np.asarray(values).item()
    roles = {"discount": DISCOUNT}
    # Any later episode's instruction may change midway, so every episode has it for each step.
    instructions = [key for key, values in steps.items() if "instruction" in key and is_text(values)]
    return Table("RLDS", steps, roles, episode=name, info=info, alignment="aligned", step_text=instructions)
