"""Samplers. The modules here hold what users name, and the folders hold the engine and its stages."""
