"""A pipeline as source, or as a program that runs without Python. `files.export` is the way in."""
