"""The calibrated clock, and the record of what ran."""
