"""Import from and export to the dataset layouts of other tools."""
