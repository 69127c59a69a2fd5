"""The ops as functions. They run on the runtime of their first tensor, or else on the default one.

`generated` has those that follow from an op's definition. The others take more than their op does, or are no op.
"""
