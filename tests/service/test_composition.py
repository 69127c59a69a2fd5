"""Stored pipelines as steps of others, and pipelines that their resident tensors no longer fit."""

import json
import time
from contextlib import closing

import numpy as np
import pytest

import shunter
from shunter.serving.pipelines import StoredPipeline
from shunter.serving.preparing import Preparer
from shunter_service import warming
from shunter_service.store import Store

RANDOM = np.random.default_rng(0)
DOCS = RANDOM.standard_normal((20, 4), np.float32)
TOKENS = [[1, 2, 5], [0, 7, 7]]


def pipeline(inputs, steps, outputs, **more):
    inputs = {name: x if isinstance(x, dict) else {"shape": x} for name, x in inputs.items()}
    return {"version": 2, "inputs": inputs, "steps": steps, "outputs": outputs, **more}


def encoder(tmp_path, seed, width=4):
    """A saved file, and its table of embeddings."""
    table = np.random.default_rng(seed).standard_normal((30, width), np.float32)
    inputs = {"ids": {"dtype": "int64", "shape": ["batch", "length"]}}
    with shunter.Runtime() as rt:
        model = rt.compile(lambda ids: shunter.take(table, ids).sum(1) / ids.shape[1], inputs, ["vector"])
        model.save(tmp_path / "encoder.safetensors")
    return (tmp_path / "encoder.safetensors").read_bytes(), table


SEARCH = pipeline(
    {"x": {"dtype": "int32", "shape": [-1, -1]}},
    [
        {"pipeline": "encoder", "inputs": {"ids": "x"}, "out": ["q"]},
        {"op": "matmul", "a": "q", "b": {"ref": "docs"}, "transpose_b": True, "out": "scores"},
        {"op": "topk", "x": "scores", "k": "k", "out": ["best", "index"]},
        {"op": "take", "x": {"ref": "ids"}, "indices": "index", "out": "id"},
    ],
    ["id"],
    sizes={"k": 3},
)


def hits(table, docs=DOCS, k=3):
    scores = table.astype(np.float64)[TOKENS].mean(1) @ docs.T
    return (100 + np.argsort(-scores)[:, :k]).tolist()


def put(service, name, content):
    given = {"content": content} if isinstance(content, bytes) else {"json": content}
    return service.put(f"/pipelines/{name}", **given).raise_for_status()


def run(service, name, sizes=None, **inputs):
    return service.post(f"/pipelines/{name}/run", json={"inputs": inputs, "sizes": sizes})


def outputs(service, name, sizes=None, **inputs):
    answer = run(service, name, sizes, **inputs)
    assert answer.status_code == 200, answer.text
    return answer.json()["outputs"]


def put_search(service, tmp_path):
    file, table = encoder(tmp_path, 1)
    service.put("/tensors/docs", json=DOCS.tolist()).raise_for_status()
    service.put("/tensors/ids?input_dtype=int64", json=list(range(100, 120))).raise_for_status()
    put(service, "encoder", file)
    put(service, "search", SEARCH)
    return table


def states(service):
    return {x["name"]: x["state"] for x in service.get("/pipelines").json()["pipelines"]}


def test_an_encoder_feeds_a_live_table_and_can_be_replaced(module_service, tmp_path, refused):
    service = module_service
    table = put_search(service, tmp_path)
    assert outputs(service, "search", x=TOKENS)["id"] == hits(table)
    assert outputs(service, "search", {"k": 7}, x=TOKENS)["id"] == hits(table, k=7)
    listed = next(x for x in service.get("/pipelines").json()["pipelines"] if x["name"] == "search")
    assert (listed["pipelines"], listed["steps"], listed["bytes"]) == (["encoder"], 4, 0)
    assert listed["output_types"]["id"]["dtype"] == "int64"

    saved = {"Accept": "application/x-safetensors"}
    before = service.get("/pipelines/search", headers=saved)
    file, other = encoder(tmp_path, 2)
    assert "notes" not in put(service, "encoder", file).json()
    assert outputs(service, "search", x=TOKENS)["id"] == hits(other) != hits(table)
    after = service.get("/pipelines/search", headers=saved | {"If-None-Match": before.headers["etag"]})
    assert after.status_code == 200
    with shunter.Runtime() as rt:  # The saved file stands alone.
        assert rt.load_pipeline(after.content)(x=TOKENS)["id"].tolist() == hits(other)

    docs = np.concatenate([DOCS, 10 * other[[7]]])
    service.patch("/tensors", json={"docs": docs[-1:].tolist(), "ids": [120]}).raise_for_status()
    assert outputs(service, "search", x=TOKENS)["id"] == hits(other, docs)

    # An encoder of another width is taken, so that the table can follow it.
    file, wider = encoder(tmp_path, 3, width=6)
    assert "search" in put(service, "encoder", file).json()["notes"][0]
    refused(run(service, "search", x=TOKENS), 409, "misfit", "docs float32[21, 4]", "encoder")
    docs = RANDOM.standard_normal((21, 6), np.float32)
    service.put("/tensors/docs", json=docs.tolist()).raise_for_status()
    assert outputs(service, "search", x=TOKENS)["id"] == hits(wider, docs)


def test_cycles_and_deletions_in_use_are_refused(module_service, refused):
    service = module_service

    def calling(name):
        return pipeline({"x": [-1]}, [{"pipeline": name, "inputs": {"x": "x"}, "out": "y"}], ["y"])

    put(service, "a", pipeline({"x": [-1]}, [{"op": "add", "a": "x", "b": 1, "out": "y"}], ["y"]))
    put(service, "b", calling("a"))
    put(service, "c", calling("b"))
    for name, inner in (("a", "c"), ("a", "a"), ("new", "new")):
        refused(service.put(f"/pipelines/{name}", json=calling(inner)), 422, "argument", "cycle")
    refused(service.put("/pipelines/d", json=calling("absent")), 404, "not_found", "absent")
    refused(service.delete("/pipelines/a"), 409, "in_use", ": b")
    assert outputs(service, "c", x=[1, 2])["y"] == [2, 3]

    last = "c"
    for depth in range(4, 17):
        put(service, f"level{depth}", calling(last))
        last = f"level{depth}"
    refused(service.put("/pipelines/deeper", json=calling(last)), 413, "limit", "16 deep")
    put(service, "leaf", pipeline({"x": [-1]}, [], ["x"]))
    refused(service.put("/pipelines/a", json=calling("leaf")), 413, "limit", "16 deep")
    assert outputs(service, last, x=[1, 2])["y"] == [2, 3]


def test_pipelines_that_double_at_each_level_meet_the_limit_on_steps(module_service, refused):
    steps = [{"op": "negative", "x": f"v{n}", "out": f"v{n + 1}"} for n in range(2600)]
    put(module_service, "long0", pipeline({"v0": [1]}, steps, ["v2600"]))

    def twice(name):
        steps = [{"pipeline": name, "inputs": {"v0": f"v{n}"}, "out": f"v{n + 1}"} for n in range(2)]
        return pipeline({"v0": [1]}, steps, ["v2"])

    put(module_service, "long1", twice("long0"))
    refused(module_service.put("/pipelines/long2", json=twice("long1")), 413, "limit", "10,000 steps")


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"inputs": {}}, '"inputs" lacks v'),
        ({"inputs": {"v": "x", "w": "x"}}, "'w' is not one of its inputs"),
        ({"inputs": {"v": "wide"}}, "it is float64, and the pipeline takes float32"),
        ({"inputs": {"v": [[1, 2, 3]]}}, "it is float32[1, 3], but the pipeline takes float32[-1, 2]"),
        ({"out": ["y"]}, "out must have 2 names"),
        ({"out": {"third": "y"}}, "'third' is not one of its outputs"),
        ({"out": ["y", "x"]}, "given to two tensors"),
        ({"sizes": {"m": 1}}, "'m' is not one of its sizes"),
        ({"sizes": {"n": -1}}, "the size n"),
        ({"input": {}}, "'input' is not one of its fields"),
    ],
)
def test_a_wrong_step_is_named(module_service, change, words):
    steps = [{"op": "multiply", "a": "v", "b": "n", "out": "first"}, {"op": "exp", "x": "v", "out": "second"}]
    put(module_service, "two", pipeline({"v": [-1, 2]}, steps, ["first", "second"], sizes={"n": 2}))
    step = {"pipeline": "two", "inputs": {"v": "x"}, "out": ["y", "z"]} | change
    inputs = {"x": [-1, 2], "wide": {"dtype": "float64", "shape": [-1, 2]}}
    answer = module_service.put("/pipelines/wrong", json=pipeline(inputs, [step], ["y"]))
    assert answer.status_code == 422
    assert answer.json()["error"].startswith("step 0")
    assert words in answer.json()["error"]


def halving(x, n):
    x = x[x > 0]
    x, turns = shunter.while_loop(lambda s: s[0].sum() > n, lambda s: (s[0][1:] / 2, s[1] + 1), (x, 0))
    return shunter.cond(turns > 1, lambda: x[:1], lambda: shunter.concat([x, x])) * x.shape[0], turns


def test_an_inner_pipeline_gives_what_it_gives_alone(module_service):
    """With its own sizes, cuts, branches and loops, twice in one pipeline, and inside a branch."""
    with shunter.Runtime() as rt:
        inner = rt.compile(halving, {"x": {"shape": [-1]}}, ["y", "turns"], sizes={"n": 4})
        put(module_service, "halving", json.loads(inner.to_json()))
    call = {"pipeline": "halving", "inputs": {"x": "x"}}
    branch = {"steps": [call | {"sizes": {"n": "m * 10"}, "out": {"y": "inside"}}], "outputs": ["inside"]}
    steps = [
        call | {"out": ["a", "turns"]},
        call | {"sizes": {"n": "m + 1"}, "out": {"y": "b"}},
        {
            "op": "cond",
            "condition": "turns",
            "if_true": branch,
            "if_false": {"steps": [], "outputs": ["x"]},
            "out": "c",
        },
    ]
    put(module_service, "thrice", pipeline({"x": [-1]}, steps, ["a", "b", "c"], sizes={"m": 20}))
    for x in ([9, -1, 8, 7, 6, 5], [30, 1, 2]):
        expected = [outputs(module_service, "halving", {"n": n}, x=x)["y"] for n in (4, 21, 200)]
        assert list(outputs(module_service, "thrice", x=x).values()) == expected


def test_its_results_are_new_tensors(module_service):
    put(module_service, "same", pipeline({"v": [3]}, [{"op": "slice", "x": "v", "start": 1, "out": "w"}], ["v", "w"]))
    steps = [
        {"op": "add", "a": "x", "b": 0, "out": "own"},
        {"pipeline": "same", "inputs": {"v": "own"}, "out": ["whole", "part"]},
        {"op": "assign", "x": "whole", "value": 0},
    ]
    put(module_service, "writer", pipeline({"x": [3]}, steps, ["own", "whole", "part"]))
    assert outputs(module_service, "writer", x=[1, 2, 3]) == {"own": [1, 2, 3], "whole": [0, 0, 0], "part": [2, 3]}


def test_sizes_that_come_from_a_resident_tensor_follow_it(module_service):
    service = module_service
    service.put("/tensors/grid", json=[[1.0, 0.0], [3.0, 4.0]]).raise_for_status()
    steps = [{"op": "sum", "x": "t", "axis": 0, "out": "total"}, {"op": "divide", "a": "total", "b": "n", "out": "m"}]
    put(service, "mean", pipeline({"t": ["n", -1]}, steps, ["m"]))
    put(service, "centre", pipeline({}, [{"pipeline": "mean", "inputs": {"t": {"ref": "grid"}}, "out": "m"}], ["m"]))
    put(service, "places", pipeline({}, [{"op": "nonzero", "x": {"ref": "grid"}, "out": "at"}], ["at"]))
    assert outputs(service, "centre")["m"] == [2, 2]
    before = outputs(service, "places")["at"]
    service.patch("/tensors/grid", json=[[5.0, 2.0]]).raise_for_status()
    assert outputs(service, "centre")["m"] == [3, 2]
    assert np.size(outputs(service, "places")["at"]) == np.size(before) + 4


@pytest.mark.parametrize("lagging", ["norms", "names"])
def test_a_partial_append_is_a_conflict_until_the_rest_follows(module_service, refused, lagging):
    service, rows = module_service, {"rows": [[0.0, 9.0]], "norms": [9.0], "names": [12]}
    for name, values in {"rows": [[1.0, 0.0], [1.0, 1.0]], "norms": [1.0, 1.5], "names": [10, 11]}.items():
        service.put(f"/tensors/{name}", json=values).raise_for_status()
    steps = [
        {"op": "matmul", "a": "q", "b": {"ref": "rows"}, "transpose_b": True, "out": "scores"},
        {"op": "divide", "a": "scores", "b": {"ref": "norms"}, "out": "cosine"},
        {"op": "topk", "x": "cosine", "k": 1, "out": ["best", "index"]},
        {"op": "take", "x": {"ref": "names"}, "indices": "index", "out": "id"},
    ]
    put(service, "cosine", pipeline({"q": [-1, 2]}, steps, ["id"]))
    put(service, "outer", pipeline({"q": [-1, 2]}, [{"pipeline": "cosine", "inputs": {"q": "q"}, "out": "id"}], ["id"]))
    service.patch("/tensors", json={name: x for name, x in rows.items() if name != lagging}).raise_for_status()
    for name in ("cosine", "outer"):
        refused(run(service, name, q=[[1, 0]]), 409, "misfit", "rows float32[3, 2]", f"{lagging} ")
        assert service.get(f"/v2/models/{name}/ready").status_code != 200
        assert states(service)[name] == "unavailable"
    index = {x["name"]: x for x in service.post("/v2/repository/index").json()}
    assert (index["cosine"]["state"], lagging in index["cosine"]["reason"]) == ("UNAVAILABLE", True)
    assert service.get("/ready").status_code == 200  # or the rest could not be sent

    service.patch(f"/tensors/{lagging}", json=rows[lagging]).raise_for_status()
    assert outputs(service, "outer", q=[[0, 1]])["id"] == [[12]]
    assert service.get("/v2/models/outer/ready").status_code == 200
    refused(run(service, "outer", q=[[1, 0, 0]]), 422, "shape")


def test_a_restart_keeps_the_steps_live(start_service, tmp_path, refused):
    service = start_service()
    table = put_search(service, tmp_path)
    service.patch("/tensors/docs", json=DOCS[:1].tolist()).raise_for_status()
    service.process.terminate()
    service.process.wait(60)

    service = start_service()
    assert service.get("/pipelines/search").json() == SEARCH
    refused(run(service, "search", x=TOKENS), 409, "misfit", "ids")
    refused(service.delete("/pipelines/encoder"), 409, "in_use", "search")
    service.put("/tensors/docs", json=DOCS.tolist()).raise_for_status()
    assert outputs(service, "search", x=TOKENS)["id"] == hits(table)
    file, other = encoder(tmp_path, 2)
    put(service, "encoder", file)
    assert outputs(service, "search", x=TOKENS)["id"] == hits(other)


def test_stored_pipelines_are_warm_before_ready(start_service, tmp_path):
    service = start_service()
    put_search(service, tmp_path)
    service.process.terminate()
    service.process.wait(60)
    (tmp_path / "inner.json").write_text(
        json.dumps(pipeline({"x": [-1]}, [{"op": "cos", "x": "x", "out": "y"}], ["y"]))
    )
    outer = pipeline({"x": [-1]}, [{"pipeline": "inner", "inputs": {"x": "x"}, "out": "y"}], ["y"])
    (tmp_path / "outer.json").write_text(json.dumps(outer))

    service = start_service(*(f"--model={name}={tmp_path / name}.json" for name in ("inner", "outer")))
    while service.get("/ready").status_code != 200:
        time.sleep(0.01)
    assert {"cos", "matmul+topk"} <= {row["op"] for row in service.get("/profile").json()["ops"]}
    kernels = service.get("/pipelines/search/plan").json()["actions"]
    assert [(x["steps"], x["group"]) for x in kernels[-2:]] == [([1, 2], "matmul+topk"), ([3], "take")]
    assert outputs(service, "outer", x=[0])["y"] == [1]


def test_a_loop_that_never_ends_does_not_keep_the_service_from_being_ready(tmp_path, monkeypatch):
    monkeypatch.setattr(warming, "_MOST_SECONDS", 1.0)
    with shunter.Runtime() as rt, closing(Store(rt, tmp_path / "data")) as store:
        endless = rt.compile(lambda x: shunter.while_loop(lambda s: s > 0, lambda s: s * 1, x), {"x": {"shape": []}})
        (tmp_path / "endless.json").write_text(endless.to_json().replace("float32", "int32"))
        store.loaded.wait()
        store.put_pipeline("endless", StoredPipeline.from_path(rt, tmp_path / "endless.json", store.snapshot.find))
        with closing(warming.Warmer(rt, store, Preparer(rt))) as warmer:
            warmer.start()
            assert warmer.done.wait(60)
        assert sum(row["calls"] for row in rt.profile()["ops"]) > 10


def test_a_long_encoder_is_planned_apart_from_its_table(module_service, refused):
    service = module_service
    steps = [{"op": "roll", "x": f"v{n}", "shift": 1, "axis": 1, "out": f"v{n + 1}"} for n in range(69)]
    steps.append({"op": "add", "a": "v69", "b": "n", "out": "q"})
    put(service, "model", pipeline({"v0": ["n", 4]}, steps, ["q"]))
    service.put("/tensors/table", json=DOCS.tolist()).raise_for_status()

    def scoring(source):
        first = {"pipeline": "model", "inputs": {"v0": source}, "out": "q"}
        product = {"op": "matmul", "a": "q", "b": {"ref": "table"}, "transpose_b": True, "out": "scores"}
        return pipeline({"x": [-1, 4]}, [first, product], ["scores", "q"])

    put(service, "of_input", scoring("x"))
    put(service, "of_table", scoring({"ref": "table"}))  # whose length the model's steps then hold
    table, x = DOCS.astype(np.float64), np.array([[1.0, 2, 3, 4], [0, 1, 0, 1]])
    for row in RANDOM.standard_normal((3, 1, 4), np.float32):
        for name, source in (("of_input", x), ("of_table", table)):
            found, q = outputs(service, name, x=x.tolist()), np.roll(source, 1, 1) + len(source)
            np.testing.assert_allclose(found["q"], q, rtol=1e-6)
            np.testing.assert_allclose(found["scores"], q @ table.T, atol=1e-4)
        service.patch("/tensors/table", json=row.tolist()).raise_for_status()
        table = np.concatenate([table, row])
    plan = service.get("/pipelines/of_input/plan").json()
    assert [each["part"] for each in plan["candidates"]] == ["query", "search"]
    assert (plan["steps"], plan["actions"][-1]["shape"]) == (2, [2, 23])  # as in its latest run
    service.put("/tensors/table", json=[[1, 2, 3]]).raise_for_status()
    refused(run(service, "of_input", x=x.tolist()), 409, "misfit", "table float32[1, 3]")


def test_a_plan_says_why_a_search_is_slow_and_norms_follow_a_patch(start_service):
    service, table = start_service(), RANDOM.standard_normal((5000, 64), np.float32)
    service.put("/tensors/docs", json=table[:-1].tolist()).raise_for_status()
    service.patch("/tensors/docs", json=table[-1:].tolist()).raise_for_status()  # which gives it room to grow
    steps = [
        {"op": "norm", "x": {"ref": "docs"}, "axis": 1, "out": "norms"},
        {"op": "matmul", "a": "q", "b": {"ref": "docs"}, "transpose_b": True, "out": "scores"},
        {"op": "divide", "a": "scores", "b": "norms", "out": "cosine"},
        {"op": "topk", "x": "cosine", "k": 1, "out": ["best", "index"]},
    ]
    put(service, "all", pipeline({"q": [-1, 64]}, steps, ["index", "cosine"]))
    notes = service.get("/pipelines/all/plan").json()["notes"]
    assert any("not fused" in note and "are an output too" in note for note in notes), notes

    put(service, "search", pipeline({"q": [-1, 64]}, steps, ["best", "index"]))
    for _ in range(3):
        assert outputs(service, "search", q=table[[7]].tolist())["index"] == [[7]]
    service.delete("/profile")
    row = np.full((1, 64), 0.125)
    for place in ("?row=9", ""):
        service.patch(f"/tensors/docs{place}", json=row.tolist()).raise_for_status()
        found = outputs(service, "search", q=row.tolist())
        assert (found["index"], found["best"]) == ([[9]], [[pytest.approx(1)]])
    norms = [x["shapes"] for x in service.get("/profile").json()["ops"] if x["op"] == "norm"]
    assert norms
    assert "500" not in str(norms)  # Only the rows that were written.


@pytest.mark.parametrize("rows_when_stored", [0, 1])
@pytest.mark.parametrize("partial", [("vectors", "keys"), ("keys",), ("vectors", "tenants")])
def test_a_partial_append_gives_no_other_tenants_row_or_id(module_service, refused, rows_when_stored, partial):
    """One row of tenants would be broadcast, and ids that are too many would name later rows wrongly."""
    service, first = module_service, {"vectors": [[1.0, 0.0]], "keys": [11.0], "tenants": [1.0]}
    for name, values in first.items():
        rows = np.float32(values)[:rows_when_stored]
        service.put(f"/tensors/{name}", json={"shape": rows.shape, "data": rows.ravel().tolist()}).raise_for_status()
    steps = [
        {"op": "matmul", "a": "q", "b": {"ref": "vectors"}, "transpose_b": True, "out": "scores"},
        {"op": "equal", "a": {"ref": "tenants"}, "b": "tenant", "out": "own"},
        {"op": "topk", "x": "scores", "k": "k", "mask": "own", "out": ["best", "index"]},
        {"op": "maximum", "a": "index", "b": 0, "out": "place"},
        {"op": "take", "x": {"ref": "keys"}, "indices": "place", "out": "id"},
    ]
    put(service, "own", pipeline({"q": [-1, 2], "tenant": []}, steps, ["id"], sizes={"k": 1}))
    if not rows_when_stored:
        service.patch("/tensors", json=first).raise_for_status()
    assert outputs(service, "own", q=[[0, 1]], tenant=1)["id"] == [[11]]

    second = {"vectors": [[0.0, 1.0]], "keys": [21.0], "tenants": [2.0]}
    service.patch("/tensors", json={name: second.pop(name) for name in partial}).raise_for_status()
    refused(run(service, "own", q=[[0, 1]], tenant=1), 409, "misfit", *first)
    service.patch("/tensors", json=second).raise_for_status()
    assert [outputs(service, "own", q=[[0, 1]], tenant=tenant)["id"] for tenant in (1, 2)] == [[[11]], [[21]]]


def test_one_row_that_is_meant_for_all_still_is(module_service):
    service = module_service
    for name, values in {"tall": [[1.0], [2.0]], "one": [[10.0]], "apart": [[5.0]]}.items():
        service.put(f"/tensors/{name}", json=values).raise_for_status()
    steps = [
        {"op": "add", "a": {"ref": "tall"}, "b": {"ref": "one"}, "out": "y"},
        {"op": "sum", "x": {"ref": "apart"}, "out": "total"},
    ]
    put(service, "shifted", pipeline({}, steps, ["y", "total"]))
    service.patch("/tensors", json={"tall": [[3.0]], "apart": [[6.0], [7.0]]}).raise_for_status()
    assert outputs(service, "shifted") == {"y": [[11], [12], [13]], "total": 18}


def test_a_put_names_each_pipeline_that_it_breaks_and_a_run_the_one_that_fails(module_service, refused):
    def calling(name, *more):
        return pipeline({"x": [-1]}, [{"pipeline": name, "inputs": {"x": "x"}, "out": "y"}, *more], ["y"])

    steps = [{"op": "add", "a": "x", "b": [1, 2], "out": "sum"}, {"op": "exp", "x": "sum", "out": "y"}]
    put(module_service, "bottom", pipeline({"x": [-1]}, steps, ["y"]))
    put(module_service, "middle", calling("bottom"))
    put(module_service, "top", calling("middle", {"op": "add", "a": "y", "b": [1, 2], "out": "z"}))
    refused(run(module_service, "top", x=[1, 2, 3]), 422, "shape", "step 0 (add to bottom/")
    assert module_service.get("/pipelines/top/plan", headers={"If-Match": '"9"'}).status_code == 412
    steps[0]["b"] = [1, 2, 3]
    (note,) = put(module_service, "bottom", pipeline({"x": [-1]}, steps, ["y"])).json()["notes"]
    assert note.startswith("top cannot run")
