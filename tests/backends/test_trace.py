"""A trace of a pipeline that runs on a real driver and on the CPU."""

import json
import time

import numpy as np

import shunter


def test_two_devices_are_busy_at_once(device):
    with shunter.Runtime(backend="cpu", threads=1, tuning="off") as rt:
        small, large = rt.ones((192, 192)), rt.ones((1024, 1024))

        def branches():
            on_host = (large @ large).max()
            with rt.use(device["id"]):
                on_device = small @ small
            return on_device + on_host

        def overlap():
            rt.reset_profile()
            np.testing.assert_array_equal(pipeline().numpy(), np.full((192, 192), 192 + 1024))
            rt.synchronize()
            events = json.loads(json.dumps(rt.profile("trace")))["traceEvents"]
            tracks = {event["tid"]: event["args"]["name"] for event in events if event["name"] == "thread_name"}
            matmuls = {tracks[event["tid"]]: event for event in events if event["name"] == "matmul"}
            both = matmuls["cpu"], matmuls[device["id"]]
            return min(each["ts"] + each["dur"] for each in both) - max(each["ts"] for each in both)

        pipeline = rt.compile(branches)
        # On a busy machine, a software device can take the core from the caller until it is done.
        assert any(overlap() > 0 for _ in range(30))


def test_a_device_works_without_being_waited_for(device):
    """A trace takes that for granted, when it puts a device's work on the host's clock."""
    with shunter.Runtime(backend=device["id"], tuning="off") as rt:
        x = rt.tensor(np.ones((192, 192), np.float32))
        product = x @ x
        for _ in range(6000):
            if any(row["calls"] for row in rt.profile()["ops"]):  # which never waits
                break
            time.sleep(0.01)
        assert [(row["op"], row["calls"]) for row in rt.profile()["ops"]] == [("matmul", 1)]
        assert product.location == {device["id"]}
