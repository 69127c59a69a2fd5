"""Ops that are one function over other ops, with a module for each family.

They have NumPy's names, so in these modules a name such as `sum` may be an op and not Python's function.
"""
