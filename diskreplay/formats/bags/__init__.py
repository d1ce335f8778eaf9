"""ROS 1 bags, ROS 2 bags and MCAP files. `reader.py` takes a bag through these stages.

1. `containers` gives its messages, still serialized, and `message_types` deserializes one when asked.
2. `topics` sets the mapped topics' messages aside in temporary files, so that the bag is read once, in any order.
3. `fields` finds what each `--map` names, with `values` and `images` for what is inside a message.
4. `timeline` chooses the ticks, and cuts the episode where a topic is stale.

With no `--map`, `listing` says what the bag holds.
"""
