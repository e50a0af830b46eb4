"""Hybrid search: dense and lexical indexes, fused with the SIDs that a model generates."""
