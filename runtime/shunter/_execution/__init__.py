"""Running ops: operands in, a decision made once, a kernel launched, tensors out."""
