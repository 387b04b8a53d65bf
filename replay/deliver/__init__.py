"""Takes spans off the machine: to a backend, or into a bundle.

`upload` picks sessions (`select`), clears up what earlier requests left open (`reconcile`), gives
each span a state from the `ledger` and the backend (`planner`), and sends what is due (`send`).
"""
