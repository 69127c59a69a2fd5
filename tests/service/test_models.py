"""ONNX models in the service and on the command line."""

import json

import numpy as np
import onnx
import pytest
import tritonclient.http as triton

from shunter import ArgumentError, Client, Runtime
from tests.models.making import dense_layer, model_of, normal, peers_answers, renamed

X = normal(3, 96)
NAMES = {"x": "input:0", "y": "head/<b>é</b>"}
WANTED = peers_answers(dense_layer(), {"x": X})["y"]


def answer_of(service, name, given="x", wanted="y"):
    answer = service.post(f"/pipelines/{name}/run", json={"inputs": {given: X.tolist()}})
    assert answer.status_code == 200, answer.text
    return np.array(answer.json()["outputs"][wanted])


def test_a_model_is_served_from_the_flag_under_its_own_names_and_after_a_restart(start_service, tmp_path):
    onnx.save(renamed(dense_layer(), NAMES), tmp_path / "a.onnx")
    onnx.save(dense_layer(), tmp_path / "b.onnx", save_as_external_data=True)
    service = start_service("--model", f"first={tmp_path / 'a.onnx'}", "--model", f"second={tmp_path / 'b.onnx'}")
    np.testing.assert_allclose(answer_of(service, "second"), WANTED, atol=1e-4)
    with triton.InferenceServerClient(f"127.0.0.1:{service.port}") as client:
        assert client.get_model_metadata("first")["outputs"] == [
            {"name": NAMES["y"], "datatype": "FP32", "shape": [-1, 160]}
        ]
        given = triton.InferInput(NAMES["x"], X.shape, "FP32").set_data_from_numpy(X)
        np.testing.assert_allclose(client.infer("first", [given]).as_numpy(NAMES["y"]), WANTED, atol=1e-4)
    assert service.get("/pipelines/first", headers={"accept": "application/x-safetensors"}).status_code == 200
    service.process.terminate()
    service.process.wait(60)
    (tmp_path / "a.onnx").unlink()
    np.testing.assert_allclose(answer_of(start_service(), "first", *NAMES.values()), WANTED, atol=1e-4)


def test_put_takes_a_model_and_its_external_data_only_from_the_request(module_service, refused, tmp_path):
    service, path = module_service, tmp_path / "model.onnx"
    assert service.put("/pipelines/whole", content=dense_layer().SerializeToString()).json()["outputs"] == ["y"]
    onnx.save(dense_layer(), path, save_as_external_data=True, location="model.data")
    refused(
        service.put("/pipelines/apart", content=path.read_bytes()), 422, "format", "'model.data'", "send both files"
    )
    files = {"data": ("model.data", path.with_suffix(".data").read_bytes()), "model": ("model.onnx", path.read_bytes())}
    assert service.put("/pipelines/apart", files=files).status_code == 200
    for name in ("whole", "apart"):
        np.testing.assert_allclose(answer_of(service, name), WANTED, atol=1e-4)
    refused(service.put("/pipelines/cut", content=dense_layer().SerializeToString()[:900]), 400, "format", "cut short")
    refused(
        service.put("/pipelines/lfs", content=b"version https://git-lfs.github.com/spec/v1\n"), 400, "format", "LFS"
    )


@pytest.mark.parametrize("name", ["onnx::Gemm_0", "a/b c", 'é"; filename="x\\', "backend", "__metadata__", "a&b=%22"])
def test_the_client_takes_a_models_own_names(module_service, tmp_path, name):
    onnx.save(renamed(dense_layer(), {"x": name, "y": NAMES["y"]}), tmp_path / "model.onnx")
    with Client(f"http://127.0.0.1:{module_service.port}") as client:
        client.put_pipeline("named", tmp_path / "model.onnx")
        client.put("rows", X)
        for given in (X, X.tolist(), "rows"):
            np.testing.assert_allclose(client.run("named", {name: given})[NAMES["y"]], WANTED, atol=1e-4)


def test_a_start_that_fails_for_one_model_replaces_none(start_service, shunter, tmp_path):
    onnx.save(dense_layer(), tmp_path / "old.onnx")
    onnx.save(dense_layer(8, 8), tmp_path / "new.onnx")
    service = start_service("--data-dir", str(tmp_path / "kept"), "--model", f"a={tmp_path / 'old.onnx'}")
    service.process.terminate()
    service.process.wait(60)
    shunter("serve", "--port", "0", "--data-dir", "kept", "--model", "a=new.onnx", "--model", "b=none.onnx", status=1)
    np.testing.assert_allclose(answer_of(start_service("--data-dir", str(tmp_path / "kept")), "a"), WANTED, atol=1e-4)


def test_a_loop_obeys_the_timeout(start_service):
    text = """(float[1] x) => (float[1] y) {
        y = Loop("", yes, x) <body = b (int64 turn, bool holds, float[1] a) => (bool more, float[1] z) {
            more = Identity(holds) z = Neg(a)
        }>
    }"""
    service = start_service("--timeout", "3")
    assert service.put("/pipelines/endless", content=model_of(text, yes=True).SerializeToString()).status_code == 200
    assert service.post("/pipelines/endless/run", json={"inputs": {"x": [1]}}).status_code == 504
    assert service.post("/tensor/add", json={"a": 1, "b": 2}).status_code == 200


@pytest.fixture
def files(tmp_path):
    onnx.save(renamed(dense_layer(), {"x": NAMES["x"]}), tmp_path / "model.onnx")
    np.save(tmp_path / "x.npy", X)


def test_run_and_export(shunter, files, tmp_path):
    shunter("run", "model.onnx", "input:0=x.npy", "-o", "y.npy")
    np.testing.assert_allclose(np.load(tmp_path / "y.npy"), WANTED, atol=1e-4)
    shunter("export", "model.onnx", "--shape", "input:0=2,96", "--target", "c", "-o", "model.c")
    assert 'inputs[0] is "input:0": float32[2, 96]' in (tmp_path / "model.c").read_text()


def test_nothing_is_written_over_what_it_is_made_from(shunter, files, tmp_path):
    before = {path: path.read_bytes() for path in (tmp_path / "model.onnx", tmp_path / "x.npy")}
    for output in ("model.onnx", "./x.npy"):
        words = "export", "model.onnx", "input:0=x.npy", "--target", "c", "-o", output
        assert "would replace" in shunter(*words, status=2).stderr
    with Runtime() as rt:
        model = rt.load_pipeline(tmp_path / "model.onnx")
        for write in (model.save, lambda path: model.export(path, "c", shapes={NAMES["x"]: X.shape})):
            with pytest.raises(ArgumentError, match="would replace"):
                write(tmp_path / "model.onnx")
        model.save(tmp_path / "saved.onnx")
        np.testing.assert_allclose(rt.load_pipeline(tmp_path / "saved.onnx")(X)["y"].numpy(), WANTED, atol=1e-4)
    assert before == {path: path.read_bytes() for path in before}


def test_bench_shows_each_device_and_what_takes_the_time(shunter, files):
    report = json.loads(shunter("bench", "model.onnx", "--shape", "input:0=8,96", "--json").stdout)
    assert report["shapes"] == {"input:0": [8, 96]}
    on_the_cpu = report["results"][0]
    assert on_the_cpu["device"] == "cpu"
    assert 0 < sum(part["seconds"] for part in on_the_cpu["parts"]) < 50 * on_the_cpu["seconds"]
    assert {part["op"] for part in on_the_cpu["parts"]} == {"matmul+add+relu"}
    text = shunter("bench", "model.onnx", "x.npy", "--backend", "cpu")
    assert "input:0 [3, 96]" in text.stderr
    assert "What takes it on cpu" in text.stdout


def test_serve_does_not_start_without_its_model(shunter, tmp_path):
    (tmp_path / "model.onnx").write_bytes(model_of("(float[2, 2] x) => (float y) { y = Det(x) }").SerializeToString())
    flags = ("serve", "--port", "0", "--data-dir", "data", "--model")
    assert (
        "model.onnx: the model has operators that Shunter lacks: Det"
        in shunter(*flags, "m=model.onnx", status=1).stderr
    )
    assert "as in encoder=model.onnx" in shunter(*flags, "model.onnx", status=2).stderr
