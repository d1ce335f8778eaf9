"""Give a LeRobot v3 dataset of three episodes all that such a dataset can have beside its arrays."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

SIDE_FILES = {
    "README.md": b"---\nlicense: cc-by-4.0\n---\n",
    "meta/modality.json": b'{"state": {"arm": {"start": 0, "end": 2}}}',
    "notes/takes.txt": b"the second take slipped",
}


def message(content, style, **more):
    return {"role": "assistant", "content": content, "style": style, **more, "camera": None, "tool_calls": None}


def annotate(root):
    """Each episode reaches for two steps, grasps for two, and lifts. The middle one is not scored."""
    (file,) = root.glob("data/**/*.parquet")
    table = pq.read_table(file).replace_schema_metadata(None)
    episode = table["episode_index"].to_numpy()
    index = np.arange(len(episode))
    frame = index - np.searchsorted(episode, episode)
    subtask = np.minimum(frame // 2, 2)
    words = ["reach", "grasp", "lift"]
    persistent = [message(word, "subtask", timestamp=number / 5) for number, word in enumerate(words)]
    persistent.append(message("do it", "plan", timestamp=0.0))

    def language(rows, *time):
        texts = [(name, pa.string()) for name in ("role", "content", "style")]
        parts = [*texts, *time, ("camera", pa.string()), ("tool_calls", pa.list_(pa.string()))]
        return pa.array(rows, pa.list_(pa.struct(parts)))

    columns = {
        "action.gripper": ("int32", frame.astype(np.int32)),
        "next.done": ("bool", (frame >= 3) & (episode != 1)),
        "subtask_index": ("int64", subtask),
        "phase": ("string", [words[number] for number in subtask]),
        "operator": ("string", [f"arm {number}" for number in episode]),
        "language_persistent": ("language", language([persistent] * len(frame), ("timestamp", pa.float32()))),
        "language_events": ("language", language([[message("嗯", "interjection")] * int(n == 3) for n in frame])),
    }
    info = json.loads((root / "meta/info.json").read_text())
    for name, (dtype, values) in columns.items():
        table = table.append_column(name, pa.array(values))
        info["features"][name] = {"dtype": dtype, "shape": [1], "names": None}
    pq.write_table(table, file)
    info |= {"splits": {"train": "0:2", "val": "2:3"}, "tools": [{"type": "function", "function": {"name": "say"}}]}
    (root / "meta/info.json").write_text(json.dumps(info))

    (file,) = root.glob("meta/episodes/*/*.parquet")
    table = pq.read_table(file).replace_schema_metadata(None).append_column("success", pa.array([True, False, None]))
    pq.write_table(table.append_column("key_frames", pa.array([[1], [2, 3], [4]])), file)
    pq.write_table(pa.table({"subtask_index": [0, 1, 2], "subtask": words}), root / "meta/subtasks.parquet")
    for name, content in SIDE_FILES.items():
        (root / name).parent.mkdir(exist_ok=True)
        (root / name).write_bytes(content)

    dataset = {"repo_id": "any/name", "total_episodes": 3, "total_frames": len(index)}
    about = {"format": "lerobot.scores", "schema_version": "1", "dataset": json.dumps(dataset), "info": "{}"}
    scores = {"index": index, "episode_index": episode, "frame_index": frame, "progress": index.astype(float)}
    scores["remark"] = ["slow" if number else None for number in frame]
    table = pa.table(scores, metadata={f"lerobot.scores.{name}": value for name, value in about.items()})
    (root / "scores").mkdir()
    pq.write_table(table.filter(episode != 1), root / "scores/progress.parquet")
    return root
