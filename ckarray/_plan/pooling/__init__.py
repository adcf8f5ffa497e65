"""The families of pooling and of its gradient."""
