"""A local web page on which to watch and label a store's episodes. `server.serve` is the entry point.

The page is in static/, as plain files with no build step. It asks `app` for JSON and for pictures, and
static/main.js lists its modules.
"""
