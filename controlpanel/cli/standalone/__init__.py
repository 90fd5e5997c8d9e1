"""The commands that need no panel."""
