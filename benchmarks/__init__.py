"""Task suites, one module each."""
