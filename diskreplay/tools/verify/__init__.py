"""Find damage in a store, and keep what is intact.

The unit of damage is the *run*: consecutive steps of one episode, with one checksum over all their rows.
storage/checking/ reads runs through a tolerant commit, trusting no index, and compares them with their checksums.

    stored_edits.py checks the layers that edits have made, and applies them to runs
    non_finite.py   finds NaN and infinite values
    damage.py       works out which episodes the bad runs belong to, and which runs to keep
    tagged.py       checks the history, and what each tag shows
    verdict.py      `verify`, which does all that for a whole store
    kept_blocks.py  turns the runs to keep into blocks
    repair.py       `repair`, which writes those into a new store and swaps it in
"""
