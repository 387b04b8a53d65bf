"""The kinds of token and of cost, as events, spans and reports all name them."""

#: Input comes first.
TOKENS = ("uncached_input_tokens", "cache_read_tokens", "cache_write_tokens", "output_tokens")
COSTS = ("cost", "cost_input", "cost_output", "cost_cache_read", "cost_cache_write")
