"""How often `why` is right, on leaks in real Ray actors."""
