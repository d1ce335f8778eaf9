"""ROS 1 bags, ROS 2 bags and MCAP files. `reader.py` takes a bag through these stages.

1. `bag_files` gives its messages, still serialized, and `message_types` deserializes one when asked.
2. `topics` sets the mapped topics' messages aside in temporary files, so that the bag is read once, in any order.
3. `mapped_topics` finds what each `--map` names, with `message_paths` and `image_messages` for a message's content.
4. `timeline` chooses the ticks, and cuts the episode where a topic is stale. `events` counts rewards and flags.

With no `--map`, `listing` says what the bag holds.
"""
