"""Keeps a job alive, where the user has asked for that. docs/guard.md describes it."""
