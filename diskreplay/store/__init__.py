"""Steps and episodes: staging, commits, the index and views."""
