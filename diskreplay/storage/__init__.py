"""Where bytes live: files, chunks and the manifest. Nothing here knows how rows are sampled."""
