"""Reading a store at a URL.

From the network up: a client (see `clients`) makes one request, and `source` tries it again.
`cached_source` decides what to request and keeps it in the `disk_cache`, and `backend` offers all that to a handle like
any other store.
"""
