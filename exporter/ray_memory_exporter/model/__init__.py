"""The types that flow from one part to the next."""
