"""Results, the resumable journal, and other programs' formats."""
