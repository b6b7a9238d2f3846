"""The `status` command, and the JSON that it shares with the status page."""
