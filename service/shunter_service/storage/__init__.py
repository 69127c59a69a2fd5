"""The parts of the store: its files and catalogue, its snapshots, and its locks."""
