"""Small tools that know nothing of Ray or of memory."""
