"""What both stages of a batch read rows with: from maps, through decoders, or from a URL."""
