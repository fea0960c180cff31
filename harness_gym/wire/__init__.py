"""Pure functions between wire formats and messages."""
