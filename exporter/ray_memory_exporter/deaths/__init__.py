"""Records each death as it happens, decides what caused it, and says so."""
