"""Opening a store, and appending to it."""

import json
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import numpy as np

from diskreplay.block import Block
from diskreplay.errors import InvalidInput, InvalidType, ReadOnly
from diskreplay.progress import Progress, silent
from diskreplay.storage import disk
from diskreplay.storage.backend import Backend
from diskreplay.storage.codecs.settings import apply_settings, as_codecs, needs_encoding
from diskreplay.storage.manifest import CodecSetting, Manifest
from diskreplay.storage.messages import AT_A_URL
from diskreplay.storage.opening import backend_to_read
from diskreplay.storage.tags import tag_names
from diskreplay.store import claims
from diskreplay.store.edit import compact, derive, episodes, fields, tagging, undo, update
from diskreplay.store.handle import AT_A_TAG, Handle
from diskreplay.store.read import versions
from diskreplay.store.read.episode_columns import DeletedEpisodes, EpisodeColumns
from diskreplay.store.selection import Selection
from diskreplay.store.stream import Stream
from diskreplay.store.take import Take, recording
from diskreplay.store.view import View, selection_of
from diskreplay.store.write import background, hardlink
from diskreplay.store.write.add_batch import add_batch
from diskreplay.store.write.add_block import add_block, add_episode
from diskreplay.store.write.add_step import add_step
from diskreplay.store.write.publishing import edit
from diskreplay.store.write.validate import as_dtypes, as_rows, as_segment, check_dtypes, leaves_of, with_done
from diskreplay.store.write.writer import Writer
from diskreplay.tree import Key


def open(
    path: str | os.PathLike[str],
    mode: str = "r",
    *,
    at: str | None = None,
    capacity: int | None = None,
    compress: bool | None = None,
    codecs: str | Mapping[str, Any] | None = None,
    dtypes: Mapping[str, Any] | None = None,
    evict: bool = False,
    continuity: str = "observations",
    cache: str | os.PathLike[str] | None = None,
    cache_size: float | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> "Store":
    """Open a store. No step data is read.

    `capacity`, `compress`, `codecs` and `dtypes` are stored, and hold when a later call leaves them out.

    Args:
        path: One HDF5 file if it ends in .h5 or .hdf5, else a Zarr folder. It may also be a URL (s3://, gs://,
            hf://, https://), which only reads.
        mode: "r" reads. "a" also appends, and makes the store if it is not there. No mode erases.
        at: A tag. The store then only reads, and stays as it was when it was tagged.
        capacity: Keep only the newest so many online steps. Expert steps are never evicted. A capacity can be raised
            or lowered later, but not removed.
        compress: Compress each image that is added from now on, losslessly, with LZ4 or zstd as suits it. False also
            drops the store's `codecs`.
        codecs: How the images that are added from now on are stored: "raw", "zstd", "lz4", or the lossy
            "jpeg[:QUALITY]", "h264[:CRF]" and "av1[:CRF]", which take only colour images. A dict gives codecs by field,
            as in {"observation/wrist": "h264:23", "observation/depth": "zstd"}, and there "*" stands for the rest.
        dtypes: Fix dtypes before the first write does, as in {"observation": "float32", "observation/rgb": "uint8"}.
        evict: Allow a `capacity` that is below the number of online steps, whose oldest are then evicted at once.
        continuity: What tells this handle's adds that a step goes on with its episode. With "observations", it must
            start on the last step's next observation, bit for bit. With "flags", only a flag, `cut` and closing end an
            episode. That is for observations that are rescaled between steps. A step's next observation may then be
            read back as the observation of the step after it.
        cache: For a URL: the folder that keeps what was fetched, for all processes and later runs. The default is
            $DISKREPLAY_CACHE, or else "diskreplay" in the user's cache folder.
        cache_size: The most bytes in that folder, or 0 for no cache. The default is $DISKREPLAY_CACHE_SIZE, or 10e9.
        storage_options: For a URL: settings for its service, such as {"endpoint_url": ..., "anon": True}, and
            "timeout" in seconds and "attempts" for each request.

    Returns:
        The store. Close it, or use it in a `with` block.

    Raises:
        NotFound: In mode "r", there is no store at `path`.
        InvalidInput: `path` holds something else, or a setting cannot be used.
        UnknownKey: It has no tag `at`.
        StorageError: The file system refused, or an HDF5 store already has a writer.

    Example:
        ```python
        with dr.open("walker.zarr", "a", capacity=1_000_000) as store:
            store.add(observation, action, reward, next_observation, terminated, truncated)
        ```
    """
    backend = backend_to_read(path, cache, cache_size, storage_options)
    if backend.is_remote:
        path = backend.path  # messages must not show credentials
        if mode == "a":
            raise ReadOnly(f"{path} {AT_A_URL}")
    if at is not None and mode == "a":
        raise ReadOnly(f"{path} at {at!r} {AT_A_TAG}")
    backend.tag = at
    if mode not in ("r", "a"):
        raise InvalidInput(f'mode {mode!r} is not one of "r" (read) and "a" (append). To start afresh, use a new path.')
    if mode == "r" and (capacity, compress, codecs, dtypes) != (None, None, None, None):
        raise ReadOnly(
            f'capacity, compress, codecs and dtypes change {path}. Leave them out, or open it with mode "a".'
        )
    if capacity is not None and not _is_positive_whole(capacity):
        raise InvalidInput(f"capacity is {capacity!r}. Give a positive whole number of steps, or leave it out.")
    if continuity not in ("observations", "flags"):
        raise InvalidInput(f'continuity is {continuity!r}. Give "observations" or "flags".')
    if capacity and not backend.evicts:
        raise _not_on_offer(backend, "capacity")
    if compress and not backend.has_codecs:
        raise _not_on_offer(backend, "compress")
    spelled_codecs = as_codecs(codecs)
    if needs_encoding(spelled_codecs) and not backend.has_codecs:
        raise _not_on_offer(backend, "codecs")
    spelled_dtypes = as_dtypes({} if dtypes is None else dtypes)
    try:
        if mode == "a":
            background.uninterrupted(
                lambda: _prepare_to_write(backend, capacity, evict, compress, spelled_codecs, spelled_dtypes)
            )
        handle = Handle(backend, writes=mode == "a", by_flags=continuity == "flags")
        return Store(Selection(handle, frozenset({False, True})))
    except BaseException:
        backend.close()
        raise


class Store(View):
    """A view of everything, which in mode "a" also appends. Get one from `open`.

    Added steps wait in bounded RAM and are committed about once a second, at `flush` and at `close`. After a crash
    the store opens as it was at a commit, no earlier than the last `flush`. A refused add changes nothing.

    Threads may share a store. A forked or unpickled copy only reads. Every method that writes raises `ReadOnly` on a
    store that only reads or is closed, and `StorageError` if the disk refuses it or has refused the last commit.
    """

    def __enter__(self) -> "Store":
        return self

    def __exit__(self, *error: object) -> None:
        self._handle.close(whatever_happens=True)

    @property
    def writable(self) -> bool:
        """Whether it appends: it was opened in this process with mode "a", and is not closed."""
        return self._handle.writer is not None

    def add(
        self,
        observation: Any,
        action: Any,
        reward: Any = None,
        next_observation: Any = None,
        terminated: Any = None,
        truncated: Any = False,
        *,
        done: Any = None,
        expert: bool = False,
        info: Mapping[str, Any] | None = None,
        **extras: Any,
    ) -> int:
        """Append one step. The values are copied.

        The step continues the episode of the last `add` to its segment if that is open and `observation` is, bit for
        bit, that step's `next_observation`. Otherwise that episode is cut, and a new one starts. See `continuity`.

        The first write of an array fixes its shape and dtype. Later values are cast only within their kind: float64
        into float32, an integer that fits, an integer into a float. bfloat16 is widened to float32.

        Args:
            observation: A number, a host array of any array library, or dicts and tuples of those.
            action: The same.
            reward: A number, or an array with one for each agent or objective. Where it is left out it
                reads as zero.
            next_observation: Nested like `observation`. It is required.
            terminated: The episode ends here, and its value must not be bootstrapped. It wins over `truncated`.
            truncated: The episode ends here, at a time limit.
            done: The episode ends here either way, as older libraries say it. Beside `truncated` it is terminated
                unless that is set, and beside `terminated` it is truncated unless that is set.
            expert: Add to the demonstrations, which are never evicted.
            info: Strings and numbers that are merged into the info of the step's episode.
            **extras: Further fields, such as `log_prob`. One may first appear at any time, and reads as zeros where
                absent. It cannot have a name that samplers produce, such as `discount`, `mask` or `weight`. Nor can
                a new one be named much like a flag, such as `terminal`, since it would end no episode. An extra may be
                text, which reads as "" where absent.

        Returns:
            The step's id, which is never used again in this store.

        Raises:
            InvalidInput: A value does not fit its field.

        Example:
            ```python
            store.add(observation, action, reward, next_observation, terminated, truncated, log_prob=-0.7)
            ```
        """
        leaves = leaves_of(observation, action, reward, extras)
        segment = expert is not False and as_segment(expert)
        if done is not None:
            terminated, truncated = self._handle.write(with_done, leaves, terminated, truncated, done)
        return self._handle.write(add_step, leaves, next_observation, terminated, truncated, segment, info)

    def add_batch(
        self,
        observation: Any,
        action: Any,
        reward: Any = None,
        next_observation: Any = None,
        terminated: Any = None,
        truncated: Any = False,
        *,
        done: Any = None,
        mask: Any = None,
        expert: bool = False,
        info: Mapping[str, Any] | Sequence[Mapping[str, Any] | None] | None = None,
        **extras: Any,
    ) -> np.ndarray:
        """Append one step for each env, as `add` would. Row i is always env i.

        A process's first call loads a compiled loop, which takes about a second. Rows that look like consecutive
        steps of one env give a warning, and a mask that looks like `1 - done` is refused.

        Args:
            observation: As for `add`, with a row for each env in every array.
            action: The same.
            reward: One number for each env.
            next_observation: Nested like `observation`. For an env that has reset, the episode's final observation.
            terminated: A flag for each env, or one for all.
            truncated: The same.
            done: The same.
            mask: False for the rows to skip, such as envs that are resetting. They may hold anything.
            expert: One flag for the whole call.
            info: One dict for all envs, or a dict or None for each.
            **extras: As for `add`, with a row for each env.

        Returns:
            The id of each row's step, and -1 where it was skipped.

        Raises:
            InvalidInput: A value does not fit its field, or the numbers of rows differ.
        """
        leaves = leaves_of(observation, action, reward, extras)
        if done is not None:
            terminated, truncated = self._handle.write(with_done, leaves, terminated, truncated, done)
        flags = False if terminated is None else terminated, truncated, True if mask is None else mask
        segment = expert is not False and as_segment(expert)
        return self._handle.write(add_batch, leaves, next_observation, flags, segment, info)

    def add_episode(
        self,
        observation: Any,
        action: Any,
        reward: Any = None,
        terminated: Any = None,
        truncated: Any = False,
        *,
        done: Any = None,
        expert: bool = False,
        info: Mapping[str, Any] | None = None,
        **extras: Any,
    ) -> np.ndarray:
        """Append a whole episode of T steps, which a crash keeps whole or not at all.

        With T observations, the final one is recorded as unknown. If the episode is terminated, its last step is then
        sampled with its own observation as `next_observation`. Otherwise only samplers that do not return
        `next_observation` draw that step.

        Args:
            observation: T + 1 rows, or T if the final observation is unknown.
            action: T rows.
            reward: T numbers.
            terminated: One flag, or T of them. An inner one stops bootstrapping, n-step sums and returns without
                ending the episode.
            truncated: One flag. With neither this nor `terminated`, the episode is cut.
            done: As for `add`, but the episode can end only at its last step.
            expert: Add to the demonstrations, which are never evicted.
            info: The episode's strings and numbers.
            **extras: As for `add`, with T rows.

        Returns:
            The T ids.

        Raises:
            InvalidInput: A value does not fit its field, or the numbers of rows do not agree.

        Example:
            ```python
            store.add_episode(observations, actions, rewards, terminated=True, expert=True, info={"task": "lift"})
            ```
        """
        leaves = leaves_of(observation, action, reward, extras)
        if done is not None:
            terminated, truncated = self._handle.write(with_done, leaves, terminated, truncated, done, True)
        terminated = False if terminated is None else terminated
        return self._handle.write(add_episode, leaves, terminated, truncated, as_segment(expert), info)

    def add_block(self, block: Block) -> None:
        """Append many episodes at once, as `View.blocks` yields them. A crash keeps the block whole or not at all.

        Raises:
            InvalidInput: The block's arrays do not agree with each other, or with the store's fields.

        Example:
            ```python
            for block in other.blocks():
                store.add_block(block)
            ```
        """
        self._handle.write(add_block, block)

    def add_by_linking(self, other: View, *, expert: bool = False) -> bool:
        """Append another Zarr store without copying it, by hard-linking its full chunks. The two stay independent.

        That is done only for whole, large segments that suit this store's fields and settings, and not for a ring.

        Args:
            other: A store, or one of its segments.
            expert: Mark all of it as demonstrations.

        Returns:
            Whether it was appended. If not, nothing was changed, and its blocks can be added instead.
        """
        return self._handle.write(hardlink.link, selection_of(other), expert)

    def record(self, *, info: Mapping[str, Any] | None = None, expert: bool = False) -> AbstractContextManager[Take]:
        """Record one episode step by step, with no next observations. It is durable once the `with` block is left.

        The episode ends as truncated, or as terminated if its last `add` says so. If an exception leaves the block, it
        is cut. Its final observation is unknown. Several takes can be open at once, beside the other ways to add.

        The newest step waits in the take for its next observation, so `flush` and a crash miss that one. Closing the
        store cuts the take, and saves all of it. An HDF5 store records a take in a transaction: other threads wait
        for it, and a crash loses it whole.

        Args:
            info: The episode's strings and numbers.
            expert: Add to the demonstrations, which are never evicted.

        Returns:
            A context manager that gives a `Take`, which has `add` and `discard`.

        Example:
            ```python
            with store.record(info={"task": "fold"}, expert=True) as take:
                take.add(observation, action, subtask="grasp")
            ```
        """
        return recording(self, self.transaction, as_segment(expert), info)

    def stream(self, envs: int | None = None, *, expert: bool = False) -> Stream:
        """Return a way to add for one of several recorders that share this store.

        `add` and `add_batch` each follow one source, so two envs that took turns at them would cut each other's
        episodes. Streams keep them apart, from one another and from those two methods.

        Args:
            envs: How many envs a vector env has. Leave it out for a lone env.
            expert: Add to the demonstrations.

        Returns:
            An object with `add` for a lone env or `add_batch` for a vector env, and `cut`.

        Example:
            ```python
            left, right = store.stream(), store.stream()
            left.add(observation, action, reward, next_observation)
            ```
        """
        if envs is not None and not _is_positive_whole(envs):
            raise InvalidInput(f"envs is {envs!r}. Give the number of envs, or leave it out for a lone one.")
        return Stream(self._handle, as_segment(expert), None if envs is None else int(envs))

    def cut(self, envs: Any = None) -> None:
        """End open episodes as cut.

        Call it when an environment is reset early. It is only needed if the new episode could start on the very
        observation that the old one left off at. Between two episodes it marks a gap in the recording, which
        `Windows(across=True)` does not cross.

        Args:
            envs: Rows of `add_batch`, as a list or a mask. By default, every open episode of this handle.
        """

        def cut(writer: Writer) -> None:
            writer.require_open()
            for streams in writer.streams.values():
                if envs is None:
                    streams.cut()
                else:
                    streams.cut_rows(None, as_rows(envs))

        self._handle.write(cut)

    def update_attrs(self, attrs: Mapping[str, Any]) -> None:
        """Durably merge JSON values into the store's attributes. None deletes one. Keep them small.

        Raises:
            InvalidType: A value is not plain JSON.
        """
        try:
            plain = json.loads(json.dumps(dict(attrs), allow_nan=False))
        except (TypeError, ValueError, RecursionError) as error:
            raise InvalidType(f"attributes must be plain JSON ({error}). Convert them.") from error
        self._handle.write(Writer.declare, {}, {}, plain)

    # Edits in place. Each is atomic, and all but `update` can be undone. An HDF5 store refuses them.

    def set_info(self, which: Any, /, **info: Any) -> None:
        """Durably merge strings and numbers into the info of episodes.

        Args:
            which: Positions, a slice or a mask, as for `select`; or a view of this store.
            **info: The new values. None removes a key. They win over what a recorder gives later for the same keys.

        Raises:
            InvalidInput: A value is of another type than its key has, or a field has that name.

        Example:
            ```python
            store.set_info([0, 3], success=True, note=None)
            ```
        """
        episodes.set_info(self, which, info)

    def delete(self, which: Any) -> None:
        """Durably hide episodes. `restore` works until `compact` is called.

        Later episodes move up to fill their positions. In a ring, their steps take up room until they are evicted.
        An episode that this handle is recording is cut first, and one that another is recording is refused.

        Args:
            which: Positions, a slice or a mask, as for `select`; or a view of this store.

        Example:
            ```python
            store.delete(store.episodes["length"] < 10)
            ```
        """
        episodes.delete(self, which)

    @property
    def deleted(self) -> EpisodeColumns:
        """The deleted episodes that can be restored, with the same columns as `episodes`."""
        return DeletedEpisodes(self._selection)

    def restore(self, episode_ids: Any) -> None:
        """Durably bring deleted episodes back.

        Args:
            episode_ids: One id or a list of them, as in `store.deleted["id"]`.

        Raises:
            UnknownKey: An episode was compacted away or evicted.
        """
        episodes.restore(self._handle, episode_ids)

    def trim(self, position: int, start: int | None = None, stop: int | None = None) -> None:
        """Durably keep just the steps `start:stop` of an episode.

        The steps keep their ids, and are numbered from 0 again. An episode that loses its tail ends as truncated.

        Args:
            position: The episode's position.
            start: The first step to keep, as in a slice: a negative number counts from the end.
            stop: The step after the last one to keep.

        Raises:
            InvalidInput: No step would be left.

        Example:
            ```python
            store.trim(0, 15, -30)  # without its first 15 steps and its last 30
            ```
        """
        episodes.trim(self, position, start, stop)

    def mark_expert(self, which: Any) -> np.ndarray:
        """Durably move online episodes to the demonstrations. They are copied, and get new episode and step ids.

        Of an episode that is still being recorded, the steps so far are moved.

        Args:
            which: Positions, a slice or a mask, as for `select`; or a view of this store.

        Returns:
            The new ids of the episodes that were not expert already, in the order that those began.
        """
        return episodes.mark_expert(self, which)

    def derive(
        self,
        name: Key | str,
        function: Callable[[dict[str, Any]], Any],
        fields: Iterable[Key | str] | None = None,
        *,
        batch_size: int | None = None,
        progress: Progress = silent,
    ) -> None:
        """Durably add or replace one field, with a value that a function works out for every step.

        Only `fields` are read, and only the new values are written, in bounded memory. Others may record and sample
        meanwhile, and see the change all at once. Steps that are added later keep what they are given, or else zeros.
        If the function raises, the store is as it was.

        Args:
            name: The reward, the action or an extra. An extra may be text, whose distinct strings are held in memory.
            function: Takes a batch of single steps, in no promised order, and returns an array with a row for each.
                It also gets the steps of deleted episodes, since those may be restored. If it looks at
                "next_observation", a last step that has none and is not terminated keeps the value that it has.
            fields: What the batch holds. By default: the stored fields, "next_observation", "terminated",
                "truncated", "id", "episode", "step" and "expert". Keys of episode info can be named too.
            batch_size: The most steps in a batch. By default, as many as take about 16 MiB.
            progress: Called with the steps done and their total.

        Raises:
            InvalidInput: The function's result has the wrong shape, or a transaction is open. Or the function goes
                through the whole batch, `fields` is not given, and some step lacks its next observation.
            InvalidType: It is text and the field holds numbers, or the reverse.
            StorageError: It would undo what was written meanwhile: another `derive` or very many updates of the
                field or, if the field's dtype changes, any step. The store is as it was.

        Example:
            ```python
            store.derive("reward", lambda batch: -abs(batch["action"]).sum(1), fields=["action"])
            ```
        """
        derive.derive(self._handle, name, function, fields, batch_size, progress)

    def update(self, ids: Any, /, **values: Any) -> None:
        """Change the reward or extras of some steps. It is quick enough to follow every batch.

        This handle reads the new values at once. They are committed as added steps are: about once a second, and at
        `flush`. However often a field is updated, that takes at most about three times its size on the disk.

        Args:
            ids: Step ids, in an array of any shape. Evicted ones and -1 are skipped. Of repeats, the last counts.
            **values: For each field, an array with a value for each id. A new extra reads as zeros elsewhere,
                or as "" if it is text. Each distinct string also takes room, until `compact`.

        Raises:
            InvalidInput: A value does not fit its field.
            InvalidType: It is text and the field holds numbers, or the reverse.

        Example:
            ```python
            store.update(batch["id"], latent=latents)
            ```
        """
        update.update(self._handle, ids, values)

    def rename(self, old: Key | str, new: Key | str) -> None:
        """Durably rename a field, or a group of them. No step is read or written.

        Renaming within the observation or the action cuts this handle's open episodes.

        Raises:
            UnknownKey: There is no field `old`.
            InvalidInput: `new` is taken, or just one of the two is under "observation".
            StorageError: It is part of the observation or the action, and another writer is recording.

        Example:
            ```python
            store.rename("observation/cam0", "observation/wrist")
            ```
        """
        fields.rename(self._handle, old, new)

    def drop(self, *names: Key | str) -> None:
        """Durably remove fields, or groups of them. `compact` returns their space.

        Dropping part of the observation or the action cuts this handle's open episodes.

        Raises:
            UnknownKey: There is no such field.
            InvalidInput: No observation or no action would be left.
            StorageError: It is part of the observation or the action, and another writer is recording.

        Example:
            ```python
            store.drop("observation/depth")
            ```
        """
        fields.drop(self._handle, names)

    def compact(self, *, progress: Progress = silent) -> list[str]:
        """Return the space of deleted and trimmed steps and of dropped fields, and fold small runs and parts together.

        Earlier edits can no longer be undone, and this handle's open episodes are cut. Everything else reads as before,
        under the same ids, and JPEG and video keep their bytes. Others may sample and record meanwhile. What another
        writer is still recording into is left for a later call, and what a tag shows stays.

        The parts that change are written anew before the old ones go, so the disk needs room for both.
        They are read twice.

        Args:
            progress: Called with the steps done and their total.

        Returns:
            The tags that still hold steps or values which the store itself no longer has.

        Raises:
            CorruptStore: Some steps fail their checksum. Nothing was changed.
            StorageError: There is no room, or another writer has restored or evicted steps meanwhile.
        """
        return compact.compact(self._handle, progress)

    # Versions. An HDF5 store has a history of its imports, and refuses the rest.

    @property
    def tags(self) -> list[str]:
        """The names of the tags, oldest first."""
        handle = self._handle
        return handle.read(lambda: tag_names(handle.backend, handle.rows.manifest), refresh=True)

    def tag(self, name: str) -> None:
        """Durably keep the store as it is now, for `open(path, at=name)`. It takes one commit, and copies no step.

        What a tag shows outlasts edits, eviction, `clear` and `compact`, and so keeps its room on the disk.

        Raises:
            AlreadyExists: There is a tag of that name.
            InvalidInput: The name is empty, very long, or has control characters.

        Example:
            ```python
            store.tag("paper-v1")
            ```
        """
        tagging.tag(self._handle, name)

    def untag(self, name: str) -> None:
        """Remove a tag for good, and free the files that only it held.

        Raises:
            UnknownKey: There is no such tag.
        """
        tagging.untag(self._handle, name)

    def history(self) -> list[dict[str, Any]]:
        """Return an entry for each import and each edit but `update`, oldest first. A ring keeps only its newest.

        Returns:
            Dicts with "number", "time" (ISO 8601, or None if unknown), "action", "details", "undone", and "undoable":
            whether calls of `undo` would get to it.
        """
        handle = self._handle
        return handle.read(lambda: versions.history(handle.backend, handle.rows.manifest), refresh=True)

    def undo(self, *, number: int | None = None) -> dict[str, Any]:
        """Durably take back the latest edit or import that is not undone yet. Steps that were added since stay.

        It reaches back to the last `compact` or `clear`, and through the last two `derive`s of a field. Bringing back a
        field or a reverted state cuts this handle's open episodes, and is refused while another records.

        It is also refused, and changes nothing, for:

        - An entry from before a repair, or from before format version 3.
        - In a ring, whose disk has to stay flat, an entry older than the last 200, and than as many as the ring has
          runs.
        - A `drop`, a `revert`, a change to the observation's or the action's fields, or a `derive` that changed a
          dtype, if later steps do not fit the earlier fields and would lose values.
        - A `mark_expert` whose originals a ring has evicted, since the copies are all that is left.

        Args:
            number: Refuse unless the entry has this "number", as where others edit too.

        Returns:
            Its entry, as `history` gives it.

        Raises:
            InvalidInput: There is nothing to undo, or it cannot be undone. The message says why.
        """
        return undo.undo(self._handle, number)

    def revert(self, name: str) -> None:
        """Durably make the whole store what it was at a tag. `undo` takes that back, until `compact`.

        Later steps go from view, and their ids are not used again. This handle's open episodes are cut.

        Raises:
            UnknownKey: There is no such tag.
            StorageError: Another writer is recording.
        """
        tagging.revert(self._handle, name)

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """Make the writes inside all or nothing, whatever their size, and durable on leaving.

        What was added before is flushed first. Other threads wait for the handle meanwhile. If the writes are undone,
        the handle's open episodes are cut, and the ids that the writes were given stay unused.

        Raises:
            StorageError: The store was closed inside the transaction, which undoes it.

        Example:
            ```python
            with store.transaction():
                store.add_episode(observations, actions, expert=True)
                store.update_attrs({"operator": "left arm"})
            ```
        """
        with self._handle.lock:
            yield from self._handle.write(Writer.transaction)

    def clear(self) -> None:
        """Empty the online segment and free its disk space. Ids are not used again.

        Online steps that are still staged are dropped unwritten, so this is a way out of a full disk.

        Raises:
            InvalidInput: This is an HDF5 store, or a transaction is open.
        """
        backend = self._handle.writing().backend
        if not backend.evicts:
            raise _not_on_offer(backend, "clear")
        self._handle.write(Writer.clear)

    def flush(self) -> None:
        """Return once every add that has returned is durable, and other processes can see it.

        A signal handler may call this, wherever it lands. The writes of an open transaction stay all or nothing.

        Raises:
            StorageError: The disk refused. The steps stay staged, and another `flush` works once there is room.
        """
        self._handle.flush()

    def close(self) -> None:
        """Flush, cut the open episodes, and let go of all files. Reading afterwards opens them again.

        A signal handler may call this, wherever it lands. An add that it interrupts is either saved too, or raises
        `ReadOnly`. An open transaction is undone.

        Raises:
            StorageError: The disk refused. The store stays open, so that it can be closed once there is room.
        """
        self._handle.close()


def _prepare_to_write(
    backend: Backend,
    capacity: int | None,
    evict: bool,
    compress: bool | None,
    codecs: CodecSetting,
    dtypes: dict[str, str],
) -> None:
    """Make the store if need be, store the settings, and clean up after writers that are gone."""
    with disk.blaming(backend.path, "Check the path, its permissions and the free space."):
        backend.prepare(Manifest())

    def change(manifest: Manifest) -> None:
        manifest.dtypes.update(dtypes)
        check_dtypes(manifest)
        if capacity is not None:
            held = sum(part.visible for part in manifest.parts.values() if not part.expert)
            if held > capacity and not evict:
                raise InvalidInput(
                    f"{backend.path} holds {held:,} online steps, so a capacity of {capacity:,.0f} would delete the "
                    f"oldest {held - capacity:,.0f} at once. Give a larger one, keep them with mark_expert, or give "
                    "evict=True."
                )
            manifest.capacity = int(capacity)
        apply_settings(manifest, compress, codecs)
        # This raises for a missing or short chunk, so that nothing is changed in a damaged store.
        for part in manifest.groups():
            for name, array in part.arrays.items():
                backend.extents(part, name, part.rows(array))
        claims.recover(backend, manifest)
        for layer in manifest.layers.values():
            if not layer.sealed:
                backend.tidy(layer)
        backend.sweep(manifest)

    edit(backend, change)


def _is_positive_whole(number: Any) -> bool:
    is_number = isinstance(number, int | float | np.integer) and not isinstance(number, bool)
    return is_number and number % 1 == 0 and number >= 1


def _not_on_offer(backend: Backend, feature: str) -> InvalidInput:
    return InvalidInput(
        f"{backend.path}: an HDF5 store has no {feature}. Use a Zarr store: any path not ending in .h5 or .hdf5. "
        "`diskreplay convert` makes one from an HDF5 store."
    )
