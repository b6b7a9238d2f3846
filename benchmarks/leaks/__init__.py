"""The leak benchmark. docs/leak-benchmark.md has the method and the figures."""
