"""Log messages: the one catalogue of them, and finding them in files as they grow."""
