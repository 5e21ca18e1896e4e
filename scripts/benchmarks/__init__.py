"""The suites behind `scripts/benchmark`."""
