"""The RAM in which new steps wait for their commit. `write` fills it, and `read` reads it as it reads a part."""
