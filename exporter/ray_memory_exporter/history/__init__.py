"""Floors and peaks of everything that can fill, and their store on disk."""
