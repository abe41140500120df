"""`recompute_grad`: regions, what they read and do, and their dropout."""
