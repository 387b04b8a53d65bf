"""The tables that join the stages, and the ids in them."""
