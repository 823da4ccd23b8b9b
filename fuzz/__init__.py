"""Coverage-guided fuzzing of every parser that we wrote. Run `python -m fuzz --help`."""
