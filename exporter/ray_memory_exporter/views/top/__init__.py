"""`top`: a live view of one node or many, in a terminal."""
