"""What tests and benchmarks share: the sandbox, real programs inside it, and stand-ins."""
