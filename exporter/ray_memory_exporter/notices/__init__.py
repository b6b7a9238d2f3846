"""What is worth saying, and its wording. Pure: no clock, no file, no network."""
