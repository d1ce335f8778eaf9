"""The loops of episode_table.py, compiled, and those of its functions that other kernels call."""

from functools import partial

from diskreplay.compiling import allow_in_kernels, bound, in_place
from diskreplay.store.read import episode_table as plain

allow_in_kernels(
    plain.trimmed, plain.last_step, plain.entry_of, plain.run_stop, plain.note_change, plain.show, plain.move_list
)
allow_in_kernels(plain.take_runs, plain.evict_steps, plain.count_changed, plain.changed_place)
last_step = plain.last_step
entry_of = plain.entry_of
run_stop = plain.run_stop
note_change = plain.note_change
count_changed = plain.count_changed
changed_place = plain.changed_place

take_runs = in_place(plain.take_runs)
follower_of_adds = partial(bound, in_place(plain.take_adds))
evict_steps = in_place(plain.evict_steps)
evict_runs = in_place(plain.evict_runs)
set_trims = in_place(plain.set_trims)
split_at_runs = in_place(plain.split_at_runs)
