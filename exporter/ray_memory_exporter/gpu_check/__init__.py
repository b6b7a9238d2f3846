"""`check-gpu`: plants failures and leaks on a card, and compares what is measured."""
