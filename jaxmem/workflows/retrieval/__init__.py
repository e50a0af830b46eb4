"""The retrieval workflow: a bank, a model that generates its SIDs, and a search index."""
