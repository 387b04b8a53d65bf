"""Takes spans off the machine: to a backend, or into a bundle.

`upload` picks sessions (`select`), gives each span a state (`plan`) from the `ledger` and from what
the backend says it has (`reconcile`), and sends those that are due (`send`).
"""
