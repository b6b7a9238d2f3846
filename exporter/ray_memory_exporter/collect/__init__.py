"""Runs the sources behind their deadlines, and gathers what they saw into Readings."""
