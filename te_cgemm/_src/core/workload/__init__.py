"""The terms in which an op describes itself to `check`, `bench` and `explain`."""
