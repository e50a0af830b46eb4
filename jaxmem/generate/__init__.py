"""Generation: the continuous-batching sampler, its KV cache, and beam search over SIDs."""
