"""One module for each format that imports, and the stages they share.

A reader turns a path into `Table`s of named arrays. `naming` says which array is which, `unfolding` takes apart
tables that hold one array an episode, `aligning` checks the row counts, and `cutting` finds the episode ends.
"""
