"""The plain FastAPI and NumPy service. Each route is there as `def`, on FastAPI's threads, and as `async def`."""

import io
import socket
import sys
from typing import Annotated

import numpy as np
import uvicorn
from fastapi import Body, FastAPI, Response
from pydantic import BaseModel

app = FastAPI()
Bytes = Annotated[bytes, Body(media_type="application/octet-stream")]


class Operands(BaseModel):
    a: list[list[float]]
    b: list[list[float]]


class Product(BaseModel):
    result: list[list[float]]


class Query(BaseModel):
    q: list[float]


class Found(BaseModel):
    best: list[float]
    index: list[int]


@app.post("/def/json")
def from_json(body: Operands) -> Product:
    return Product(result=(np.array(body.a, np.float32) @ np.array(body.b, np.float32)).tolist())


@app.post("/def/npz")
def from_npz(body: Bytes) -> Response:
    arrays, file = np.load(io.BytesIO(body)), io.BytesIO()
    np.savez(file, result=arrays["a"] @ arrays["b"])
    return Response(file.getvalue())


@app.post("/def/search")
def search(body: Query) -> Found:
    scores = app.state.docs @ np.array(body.q, np.float32)
    index = np.argpartition(scores, -10)[-10:]
    index = index[np.argsort(-scores[index])]
    return Found(best=scores[index].tolist(), index=index.tolist())


@app.post("/async/json")
async def from_json_on_the_loop(body: Operands) -> Product:
    return from_json(body)


@app.post("/async/npz")
async def from_npz_on_the_loop(body: Bytes) -> Response:
    return from_npz(body)


@app.post("/async/search")
async def search_on_the_loop(body: Query) -> Found:
    return search(body)


if __name__ == "__main__":
    app.state.docs = np.load(sys.argv[1])
    listener = socket.create_server(("127.0.0.1", 0))
    print(f"Serving on http://127.0.0.1:{listener.getsockname()[1]} (plain)", file=sys.stderr, flush=True)
    uvicorn.Server(uvicorn.Config(app, log_level="warning", access_log=False, timeout_keep_alive=600)).run([listener])
