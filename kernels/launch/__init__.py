"""One call of a kernel: checking it, finding its plan and its outputs, and submitting it."""
