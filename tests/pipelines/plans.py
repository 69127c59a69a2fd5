"""What a pipeline would run, as data."""

import numpy as np

from shunter._execution.plan_report import describe_plan


def whole(*shape, seed=0, dtype="float32"):
    """Small whole numbers, whose sums are exact in any order."""
    return np.random.default_rng(seed).integers(-3, 4, shape).astype(dtype)


def plan_of(pipeline, *inputs):
    linked, tensors = pipeline._prepare(inputs, {})
    return describe_plan(linked.plans, tensors + linked.refs)


def groups_of(pipeline, *inputs):
    return [action["group"] for action in plan_of(pipeline, *inputs)["actions"] if "group" in action]


def variants_of(pipeline, *inputs):
    """Of the kernels that run. A plan's text also names those that do not."""
    return " ".join(action["variant"] for action in plan_of(pipeline, *inputs)["actions"] if "group" in action)
