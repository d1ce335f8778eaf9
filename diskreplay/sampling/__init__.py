"""Samplers. The modules here hold what users name; `draw` chooses a batch's items, and `fill` reads them."""
