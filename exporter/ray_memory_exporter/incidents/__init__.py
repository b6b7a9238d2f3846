"""The flight recorder: keeps the evidence that a death would take with it."""
