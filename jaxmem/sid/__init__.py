"""Semantic IDs (SIDs): the SID space, the codebook that assigns SIDs, and the trie that constrains decoding."""
