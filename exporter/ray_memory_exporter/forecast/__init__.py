"""History in, Outlook out: what grows, how fast, and how long is left. Nothing here does I/O."""
