"""SmolLM2-135M-Instruct as examples/generate.py runs it, beside llama.cpp."""
