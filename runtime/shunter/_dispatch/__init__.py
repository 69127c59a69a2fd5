"""Choosing a backend for each call, and measuring what the choice rests on."""
