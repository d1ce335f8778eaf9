"""The diskreplay command."""
