"""The four kinds of token, as events, spans and reports all name them. Input comes first."""

TOKENS = ("uncached_input_tokens", "cache_read_tokens", "cache_write_tokens", "output_tokens")
