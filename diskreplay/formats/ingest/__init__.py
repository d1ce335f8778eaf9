"""The steps that turn any reader's tables into blocks. `pipeline.py` runs them in this order.

1. Choose the fields. `assignment` gives each array, or each `column_choice`, the field that `field_choices` picks by
   the names in `key_roles` and `producers`. `suggestions` words what it cannot settle. `image_files` loads images.
2. Order the axes. `spare_rows` drops rows of zeros, and `episode_axes` takes apart arrays that hold episodes or
   environments side by side. `axis_order` says which axis is time, and `agents` handles steps that agents share.
3. Align the rows. `row_timing` finds rows that hold only a final observation, and what is one row late.
4. Check the flags. `flag_checks` compares them with where the observations jump.
5. Find the ends. `row_alignment` sorts the arrays into fields, flags and episode info, and `end_signs` decides what
   ends an episode, by `resets` if nothing else does. `interleaving` regroups environments that took turns.
6. Make blocks. `encoded_rows` lets JPEG files and video packets pass undecoded, and `step_texts` keeps text that
   changes. `episode_ends` cuts the steps into blocks, and `conform` fits those to the store.

`field_attrs` collects what a format says about its fields, and `blame` puts the source's name into errors.
Readers call `ring_buffers` themselves, where their format needs it.
"""
