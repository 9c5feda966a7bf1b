"""Examines a model before it is split: whether micro-batches give the same results, and which size fits in memory."""
