"""The HTTP service. Only this folder imports FastAPI, pydantic and uvicorn."""
